// The step before a GEMM whose weight is reordered: its activations take the same column order.
#pragma once

#include <cstddef>

#include "backend/cuda/gemm.hpp"

namespace turnout::gpu {

[[nodiscard]] cuda::KernelSource reorder_source();

/// 0 unless the weight is reordered.
[[nodiscard]] std::size_t reorder_scratch_bytes(const quant::Layout& weight, i64 rows);

/// Queues the copy, which it takes from the call's scratch, and gives the operands that read it.
[[nodiscard]] GemmOperands reordered(const Gemm& gemm, const GemmOperands& operands,
                                     backend::Call& call);

}  // namespace turnout::gpu
