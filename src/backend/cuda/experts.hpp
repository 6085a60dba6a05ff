// Experts on the GPU: logits and selection if asked for, sort, first GEMM, down GEMM, combine.
#pragma once

#include <cstddef>
#include <optional>
#include <vector>

#include "backend/common/backend.hpp"
#include "backend/cuda/fused_experts.hpp"
#include "backend/cuda/kernel_store.hpp"

namespace turnout::gpu {

[[nodiscard]] std::size_t experts_scratch_bytes(const backend::ExpertsOp& op, i64 tokens,
                                                const Numerics& numerics);

/// The types and the bucket of token counts that a set of kernels is for.
struct BatchKind {
  DType dtype;
  DType out_dtype;
  i64 tokens;

  bool operator==(const BatchKind&) const = default;
};

/// Equal for the calls that take the same kernels.
struct ExpertsKey {
  ExpertsKey(const backend::ExpertsOp& op, const BatchKind& batch);

  BatchKind batch;
  WeightKey first;
  WeightKey down;
  WeightKey shared_first = {};
  WeightKey shared_down = {};
  WeightKey logits = {};
  std::optional<backend::Scoring> scoring = std::nullopt;
  Epilogue activation;
  backend::RowSource source;
  int top_k;
  i64 global_experts;
  bool with_shared;
  bool weights_on_input;
  bool first_bias;
  bool down_bias;

  [[nodiscard]] std::size_t hash() const { return first.hash(batch.tokens); }
  bool operator==(const ExpertsKey&) const = default;
};

/// The plans and kernels for one ExpertsKey.
class ExpertKernels {
 public:
  [[nodiscard]] static ExpertKernels load(const KernelStore& store, const backend::ExpertsOp& op,
                                          const BatchKind& batch);
  [[nodiscard]] static std::vector<cuda::KernelSource> sources(const KernelStore& store,
                                                               const backend::ExpertsOp& op,
                                                               const BatchKind& batch);

  void run(const backend::ExpertsOp& op, const backend::ExpertsOperands& operands,
           backend::Call call) const;

 private:
  class Run;

  ExpertKernels(const KernelStore& store, const backend::ExpertsOp& op, const BatchKind& batch,
                const KernelOf& kernel_of);

  plan::Hardware hardware_;
  plan::Hardware gemm_hardware_;            ///< What sizes the GEMMs' grids.
  std::optional<FusedExperts> fused_;       ///< With it, only the shared GEMMs are left.
  std::optional<LogitsKernel> few_logits_;  ///< If that is the kernel of `logits_`.
  Gemm logits_;
  Gemm first_;
  Gemm down_;
  // For a shared expert that is unlike the others.
  Gemm shared_first_;
  Gemm shared_down_;
  // Each is null where the call has no such launch.
  const cuda::Kernel* select_ = nullptr;
  const cuda::Kernel* sort_ = nullptr;
  const cuda::Kernel* select_and_sort_ = nullptr;
  const cuda::Kernel* permute_ = nullptr;
  const cuda::Kernel* combine_ = nullptr;
};

}  // namespace turnout::gpu
