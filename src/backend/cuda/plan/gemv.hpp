// When the GEMV kernels take the place of the GEMM, and their tilings.
#pragma once

#include <optional>

#include "backend/common/layer.hpp"
#include "backend/cuda/plan/problem.hpp"

namespace turnout::plan {

/// For dense rows and packed weights.
[[nodiscard]] std::optional<GemmPlan> plan_gemv(const GemmProblem& problem,
                                                const Hardware& hardware);

struct ExpertGemvs {
  GemmPlan first;
  GemmPlan down;
};

[[nodiscard]] std::optional<ExpertGemvs> plan_expert_gemvs(const backend::ExpertsOp& op, i64 tokens,
                                                           const Numerics& numerics,
                                                           const Hardware& hardware);

}  // namespace turnout::plan
