#pragma once

#include <vector>

#include "backend/cuda/plan/problem.hpp"

namespace turnout::plan {

/// Every tiling that suits the problem's encoding, row map and epilogue, and fits the hardware's
/// registers and shared memory.
[[nodiscard]] std::vector<kernels::Tiling> tilings(const GemmProblem& problem,
                                                   const Hardware& hardware);

/// Those tilings, with each way to split K over a cluster. Never empty.
[[nodiscard]] std::vector<GemmPlan> candidates(const GemmProblem& problem,
                                               const Hardware& hardware);

/// Whether the problem could take the 8-bit operand.
[[nodiscard]] bool has_fp8_tilings(const GemmProblem& problem, const Hardware& hardware);

}  // namespace turnout::plan
