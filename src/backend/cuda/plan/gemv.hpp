// When the GEMV kernels take the place of the GEMM, and their tilings.
#pragma once

#include <optional>

#include "backend/cuda/plan/problem.hpp"

namespace turnout::plan {

inline constexpr int kFewGemvWarps = 8;
inline constexpr int kManyGemvWarps = 16;

/// For packed weights, if the GEMV can take the problem with this many warps.
[[nodiscard]] std::optional<GemmPlan> gemv_with(int warps, const GemmProblem& problem,
                                                const Hardware& hardware);

/// Nothing, where the GEMM is faster.
[[nodiscard]] std::optional<GemmPlan> plan_gemv(const GemmProblem& problem,
                                                const Hardware& hardware);

}  // namespace turnout::plan
