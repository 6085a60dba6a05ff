// When the GEMV kernels take the place of the GEMM, and their tilings.
#pragma once

#include <optional>

#include "backend/cuda/plan/problem.hpp"

namespace turnout::plan {

/// For dense rows and packed weights.
[[nodiscard]] std::optional<GemmPlan> plan_gemv(const GemmProblem& problem,
                                                const Hardware& hardware);

}  // namespace turnout::plan
