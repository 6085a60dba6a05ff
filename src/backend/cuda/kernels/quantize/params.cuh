// What the host passes to the kernels that make 8-bit operands.
#pragma once

#include "backend/cuda/kernels/gemm/params.cuh"
#include "base/integers.hpp"

namespace turnout::kernels {

inline constexpr int kQuantizeThreads = 256;

/// Rows of E4M3 codes, with a scale for each that makes its largest magnitude 448.
struct Fp8Rows {
  u8* codes = nullptr;
  i64 stride = 0;
  int width = 0;            ///< A multiple of 128, to which rows are padded with zeros.
  float* scales = nullptr;  ///< Each is exact in bfloat16.
  i64 scale_stride = 1;
};

struct QuantizeParams {
  const u8* x = nullptr;
  i64 x_stride_bytes = 0;
  int steps = 0;  ///< The width, which is whole steps.
  int rows = 0;
  Fp8Rows out;

  /// With a count of rows, only those are taken. With sources, each is read from that row of
  /// x. Any factors go into the scales.
  SortedSlots sorted = {};
  /// If it is not null, each row of x goes to the sorted row of each of its token's slots.
  const int* positions = nullptr;
  int token_slots = 1;
};

/// The chunks that one block decodes ahead of a GEMM.
inline constexpr int kPredecodedChunks = 4;

struct PredecodeParams {
  const u8* weight = nullptr;
  const float* row_scales = nullptr;
  i64 chunks = 0;  ///< Of all the panels.
  i64 rows = 0;
  u8* out = nullptr;
  float* out_scales = nullptr;
};

}  // namespace turnout::kernels
