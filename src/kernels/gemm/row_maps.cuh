// Row maps: which tiles of tokens there are, and which row of x each token of a tile reads.
#pragma once

#include "base/integers.hpp"
#include "kernels/gemm/params.cuh"

namespace turnout::kernels {

/// Every row of x, in order, against one matrix.
struct DenseRows {
  /// Whether the tiles are known before the previous kernel ends, so weights can load early.
  static constexpr bool kKnownEarly = true;
  static constexpr bool kGathered = false;

  __device__ static int tile_count(const GemmParams& params, int height) {
    return ceil_div(params.tokens, height);
  }
  __device__ static TokenTile tile(const GemmParams& params, int height, int index) {
    return {0, index * height, min(height, params.tokens - index * height)};
  }
};

/// Rows that are already in order of expert. The sort is at least two kernels back.
struct GroupedRows {
  static constexpr bool kKnownEarly = true;
  static constexpr bool kGathered = false;

  // These read past L1, which may hold an older batch's table until the predecessor is awaited.
  __device__ static int tile_count(const GemmParams& params, int /*height*/) {
    return __ldcg(params.sorted.tile_count);
  }
  __device__ static TokenTile tile(const GemmParams& params, int /*height*/, int index) {
    const int4 fields = __ldcg(reinterpret_cast<const int4*>(params.sorted.tiles + index));
    return {fields.x, fields.y, fields.z};
  }
};

/// Rows put in order of expert as they load. The sort is the previous kernel.
struct GatheredRows : GroupedRows {
  static constexpr bool kKnownEarly = false;
  static constexpr bool kGathered = true;
};

/// One block's output: a tile of tokens by a block of weight rows.
struct Work {
  TokenTile tile;
  int row_block;
};

/// Calls `visit(work)` for this cluster's share. Every warp of a block walks the same sequence by
/// itself, so the roles need no messages beyond the ring's barriers.
template <class RowMap, int kHeight, class Visit>
__device__ __forceinline__ void for_each_work(const GemmParams& params, int first, int stride,
                                              const Visit& visit) {
  // Blocks that run together cover a band of token tiles, so both operands are reused from L2.
  constexpr u32 kBandTiles = 8;
  const u32 tiles = RowMap::tile_count(params, kHeight);
  const u32 count = tiles * params.row_blocks;
  const auto fetch = [&](u32 index) -> Work {
    const u32 band_start = index / (kBandTiles * params.row_blocks) * kBandTiles;
    const u32 band_tiles = min(kBandTiles, tiles - band_start);
    const u32 within = index - band_start * params.row_blocks;
    return {RowMap::tile(params, kHeight, band_start + within % band_tiles),
            static_cast<int>(within / band_tiles)};
  };

  if (first >= count) return;
  Work next = fetch(first);
  for (u32 index = first; index < count; index += stride) {
    const Work work = next;
    if (index + stride < count) next = fetch(index + stride);  // Its latency hides behind `visit`.
    visit(work);
  }
}

}  // namespace turnout::kernels
