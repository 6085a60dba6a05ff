// 8-bit operands: their memory, and the kernels that make them.
#pragma once

#include "backend/cuda/kernels/quantize/params.cuh"
#include "backend/cuda/plan/problem.hpp"
#include "base/rows.hpp"
#include "runtime/kernel.hpp"

namespace turnout::gpu {

[[nodiscard]] kernels::Fp8Rows take_fp8_rows(Arena& arena, i64 rows, i64 width);

/// A record is a row's codes and then its scale, as it travels to another rank.
[[nodiscard]] i64 fp8_record_bytes(i64 width);
[[nodiscard]] kernels::Fp8Rows fp8_records(const Rows& bytes);

struct QuantizeKernel {
  /// For rows of `width` columns. Those of uint8 are records, which it only moves.
  QuantizeKernel(DType dtype, i64 width);

  DType dtype;
  int row_warps;
  int held_steps;

  [[nodiscard]] cuda::KernelSource source() const;
  bool operator==(const QuantizeKernel&) const = default;
};

/// Where rows come from and go to, as in QuantizeParams. By default they stay in order.
struct RowOrder {
  kernels::SortedSlots sorted = {};
  const int* positions = nullptr;
  int token_slots = 1;
};

/// Quantizes the first `width` columns of up to `x.count` rows.
void launch_quantize(const cuda::Kernel& kernel, const Rows& x, i64 width, const RowOrder& order,
                     const kernels::Fp8Rows& out, Stream stream);

/// That of a matrix once it is decoded to E4M3.
[[nodiscard]] quant::Layout predecoded(const quant::Layout& weight);
[[nodiscard]] cuda::KernelSource predecode_source(const quant::Encoding& encoding);
/// It takes the result's memory from `scratch`.
[[nodiscard]] quant::PackedWeight launch_predecode(const cuda::Kernel& kernel,
                                                   const quant::PackedWeight& weight,
                                                   Arena& scratch, Stream stream);

}  // namespace turnout::gpu
