// Copies rows of 16-bit activations with their columns in the order of their expert's weight.
#pragma once

#include "backend/cuda/kernels/ptx/barrier.cuh"
#include "backend/cuda/kernels/reorder/params.cuh"
#include "base/integers.hpp"

namespace turnout::kernels {

__device__ __forceinline__ void reorder(const ReorderParams& params) {
  const SortedSlots& sorted = params.sorted;
  const int column_blocks = ceil_div(params.out_width, kReorderColumns);
  const i64 tile_items = i64{column_blocks} * params.tile_blocks;
  ptx::wait_for_predecessor();
  const i64 items = tile_items * (sorted.tiles != nullptr ? *sorted.tile_count : 1);
#pragma unroll 1
  for (i64 item = blockIdx.x; item < items; item += gridDim.x) {
    const TokenTile tile =
        sorted.tiles != nullptr ? sorted.tiles[item / tile_items] : TokenTile{0, 0, params.rows};
    const auto within = static_cast<int>(item % tile_items);
    const int column = within % column_blocks * kReorderColumns + 2 * static_cast<int>(threadIdx.x);
    if (column >= params.out_width) continue;
    const u32* const order = tile.expert < params.experts
                                 ? params.orders + i64{tile.expert} * params.columns
                                 : params.shared_order;
    const bool present = column < params.columns;
    const auto last = static_cast<u32>(params.columns - 1);
    const u32 low = present ? min(order[column], last) : 0;
    const u32 high = present ? min(order[column + 1], last) : 0;
#pragma unroll 4
    for (int token = within / column_blocks; token < tile.tokens; token += params.tile_blocks) {
      const int row = tile.first + token;
      const u16* const x =
          params.x + (sorted.sources != nullptr ? sorted.sources[row] : row) * params.x_stride;
      *reinterpret_cast<u32*>(params.out + i64{row} * params.out_width + column) =
          present ? x[low] | u32{x[high]} << 16 : 0;
      if (column == 0) params.own_rows[row] = row;
    }
  }
}

}  // namespace turnout::kernels
