// What the host passes to the kernel that puts activations in a weight's column order.
#pragma once

#include "backend/cuda/kernels/gemm/params.cuh"
#include "base/integers.hpp"

namespace turnout::kernels {

inline constexpr int kReorderThreads = 256;
/// Each thread has a pair of them.
inline constexpr int kReorderColumns = 2 * kReorderThreads;

struct ReorderParams {
  const u16* x = nullptr;
  i64 x_stride = 0;
  int columns = 0;  ///< It is even.
  int rows = 0;
  /// Without tiles, all the rows are one tile of expert 0. With sources, each is read from that row
  /// of x.
  SortedSlots sorted = {};
  int tile_blocks = 1;  ///< The blocks that share the same columns of a tile's rows.

  const u32* orders = nullptr;  ///< [experts, columns].
  int experts = 0;
  const u32* shared_order = nullptr;  ///< That of the expert after those.

  u16* out = nullptr;
  int out_width = 0;        ///< Rows are padded to it with zeros.
  int* own_rows = nullptr;  ///< Each row's number, as the sources of a GEMM that gathers.
};

}  // namespace turnout::kernels
