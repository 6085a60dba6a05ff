// The kernel for the logits of few tokens. A router and a layer both take it, so that they
// choose alike.
#pragma once

#include <cstddef>
#include <optional>
#include <span>

#include "backend/common/layer.hpp"
#include "backend/cuda/kernel_store.hpp"

namespace turnout::gpu {

struct LogitsKernel {
  DType dtype;
  int pairs = 1;  ///< Of tokens, for a block.

  [[nodiscard]] cuda::KernelSource source() const;
  bool operator==(const LogitsKernel&) const = default;
};

/// None if they take a GEMM.
[[nodiscard]] std::optional<LogitsKernel> logits_kernel(const KernelStore& store,
                                                        const backend::LogitWeights& weights,
                                                        DType dtype, i64 tokens);

struct LogitsOperands {
  const backend::LogitWeights* weights;  ///< Null if it only clears.
  Rows x;
  Rows logits;
  std::span<std::byte> cleared = {};  ///< For a fused layer: whole 16-byte pieces.
};

void launch(const cuda::Kernel& kernel, const LogitsKernel& config, const LogitsOperands& operands,
            Stream stream);

}  // namespace turnout::gpu
