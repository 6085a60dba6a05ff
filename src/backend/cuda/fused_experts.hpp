// Experts for very few tokens, in two launches: the logits, and all the rest.
#pragma once

#include <cstddef>

#include "backend/common/backend.hpp"
#include "backend/cuda/logits.hpp"
#include "backend/cuda/plan/fused.hpp"

namespace turnout::gpu {

/// Enough for any plan, and for any fewer tokens.
[[nodiscard]] std::size_t fused_scratch_bytes(const backend::ExpertsOp& op, i64 tokens,
                                              const Numerics& numerics);

class FusedExperts {
 public:
  FusedExperts(const backend::ExpertsOp& op, DType out_dtype, const plan::FusedPlan& plan,
               const LogitsKernel& logits, const KernelOf& kernel_of);

  /// `shared_results` are those of a shared expert that is unlike the others.
  void run(const backend::ExpertsOp& op, const backend::ExpertsOperands& operands,
           const Rows& shared_results, backend::Call call) const;

 private:
  plan::FusedPlan plan_;
  LogitsKernel logits_config_;
  const cuda::Kernel* logits_;
  const cuda::Kernel* layer_;
};

}  // namespace turnout::gpu
