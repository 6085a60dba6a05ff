// What the host passes to the kernels of gathered products.
#pragma once

#include "backend/common/gather.hpp"
#include "backend/cuda/kernels/moe/params.cuh"
#include "base/axes.hpp"
#include "base/integers.hpp"

namespace turnout::kernels {

struct GatherSortParams {
  SortParams sort;
  backend::Gathering gathering;
  /// One sort takes the `sort.experts` matrices from this one on.
  int first_matrix = 0;
  /// Maps a row of the first operand to the index that the GEMM multiplies by its row stride.
  Axes sources;

  // The output, in which the first sort clears the slots that are out of range.
  u8* out = nullptr;
  i64 out_stride_bytes = 0;
  i64 out_row_bytes = 0;

  /// With second tiles, where each warp says whether its slots are in order, as they are counted.
  int* votes = nullptr;
};

inline constexpr int kProductThreads = 128;
inline constexpr int kProductRows = 64;
inline constexpr int kProductColumns = 128;

struct ProductParams {
  backend::StridedProduct product;
  /// If it has no data, tiles are in the entries' order, and no two entries share a read of a
  /// matrix.
  SortedSlots sorted;
  int first_matrix = 0;
  void* out = nullptr;
  i64 out_stride = 0;
};

struct alignas(1024) ProductShared {
  /// Two stages, each of one square of a and two of b.
  u8 squares[2][3][64 * 128];
  /// The tile's rows of a, and then its columns of b.
  i64 offsets[kProductRows + kProductColumns];
  int slots[kProductRows];
};

}  // namespace turnout::kernels
