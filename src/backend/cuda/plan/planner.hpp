// From a problem and a description of the hardware to kernel configurations. Pure functions.
#pragma once

#include <vector>

#include "backend/common/layer.hpp"
#include "backend/cuda/plan/problem.hpp"

namespace turnout::plan {

/// The token count that stands for `tokens` in planning: the next one with at most four significant
/// bits. So there are few plans, and all of them can be prepared.
[[nodiscard]] i64 bucket(i64 tokens);

/// The buckets of every count from 1 to `max_tokens`.
[[nodiscard]] std::vector<i64> buckets(i64 max_tokens);

/// It follows a bucket, so a count and its bucket are on the same side of it.
inline constexpr i64 kFewestQuantizedRows = 65;

/// Whether a GEMM of so many rows may be planned in 8 bits, so that it needs scratch for them.
[[nodiscard]] constexpr bool may_quantize(const Numerics& numerics, i64 rows) {
  return numerics.activation_bits == 8 && !numerics.batch_invariant && rows >= kFewestQuantizedRows;
}

/// Whether a dense GEMM may decode its weight ahead, so that it needs scratch for the copy. The
/// bound follows a bucket too.
[[nodiscard]] constexpr bool may_predecode(const Numerics& numerics,
                                           const quant::Encoding& encoding, i64 rows) {
  constexpr i64 kFewestRows = 2049;
  return may_quantize(numerics, rows) && rows >= kFewestRows &&
         kernels::has_fp8_operand(encoding) && !kernels::is_fp8_operand(encoding);
}

/// The candidate with the lowest estimate.
[[nodiscard]] GemmPlan plan_gemm(const GemmProblem& problem, const Hardware& hardware);

/// Whether gathered rows are so many that it pays to look if they are in order already, and to
/// launch a second GEMM for that case.
[[nodiscard]] bool looks_for_order(const GemmProblem& problem, const GemmPlan& plan,
                                   const Hardware& hardware);

struct ExpertProblems {
  GemmProblem first;
  GemmProblem down;
};

[[nodiscard]] ExpertProblems expert_problems(const backend::ExpertsOp& op, i64 tokens,
                                             const Numerics& numerics = {});

/// If the two differ in tile N, the sort cuts the rows twice.
struct ExpertPlans {
  GemmPlan first;
  GemmPlan down;
  /// Whether the rows are first permuted into sorted order, so that TMA can load them.
  bool permutes = false;
};

[[nodiscard]] ExpertPlans plan_experts(const ExpertProblems& problems, const Hardware& hardware);

}  // namespace turnout::plan
