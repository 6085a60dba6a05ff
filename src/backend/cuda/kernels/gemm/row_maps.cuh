// Row maps: which tiles of tokens there are, and which row of x each token of a tile reads.
#pragma once

#include "backend/cuda/kernels/gemm/params.cuh"
#include "backend/cuda/kernels/ptx/cluster.cuh"
#include "backend/cuda/kernels/tiling.hpp"
#include "base/integers.hpp"

namespace turnout::kernels {

/// Every row of x, in order, against one matrix.
struct DenseRows {
  /// Whether the tiles are known before the previous kernel ends, so weights can load early.
  static constexpr bool kKnownEarly = true;
  /// Whether the previous kernel can be the caller's.
  static constexpr bool kMayBeFirst = true;
  static constexpr bool kGathered = false;
  static constexpr bool kScattered = false;
  static constexpr bool kUneven = false;

  __device__ static int tile_count(const GemmParams& params) { return params.cut.tiles; }
  __device__ static TokenTile tile(const GemmParams& params, int index) {
    const DenseCut& cut = params.cut;
    const int first = index * cut.tile_n + min(index, cut.larger_tiles) * cut.step;
    const int tile_n = cut.tile_n + (index < cut.larger_tiles ? cut.step : 0);
    return {0, first, min(tile_n, params.tokens - first)};
  }
};

/// Rows that are already sorted by expert. The sort ran at least two kernels earlier, so under PDL
/// it has finished.
struct GroupedRows {
  static constexpr bool kKnownEarly = true;
  static constexpr bool kMayBeFirst = false;
  static constexpr bool kGathered = false;
  static constexpr bool kScattered = false;
  static constexpr bool kUneven = true;

  // These bypass L1, which may hold an older batch's table until the PDL wait.
  __device__ static int tile_count(const GemmParams& params) {
    return __ldcg(params.sorted.tile_count);
  }
  __device__ static TokenTile tile(const GemmParams& params, int index) {
    const int4 fields = __ldcg(reinterpret_cast<const int4*>(params.sorted.tiles + index));
    return {fields.x, fields.y, fields.z};
  }
};

/// Rows that are gathered in sorted order as they load. The sort is the previous kernel.
struct GatheredRows : GroupedRows {
  static constexpr bool kKnownEarly = false;
  static constexpr bool kGathered = true;
};

/// The same, and each result goes back to the row of its slot.
struct ScatteredRows : GatheredRows {
  static constexpr bool kScattered = true;
};

/// Grouped rows whose results go wherever their slots say, such as to another rank.
struct ReturnedRows : GroupedRows {
  static constexpr bool kScattered = true;
};

/// One block's output: a tile of tokens by a block of weight rows.
struct WorkTile {
  TokenTile tile;
  int row_block;
};

/// Gives a persistent block its work tiles. Every warp can compute the same sequence by itself, so
/// producers and consumers need no synchronization beyond the ring's barriers.
template <class RowMap, Tiling kTiling>
class TileScheduler {
 public:
  __device__ explicit TileScheduler(const GemmParams& params)
      : params_(params), tiles_(RowMap::tile_count(params)), index_(ptx::cluster_index()) {
    if (open()) fetch();
  }

  __device__ bool open() const { return index_ < tiles_ * params_.row_blocks; }
  __device__ WorkTile work() const { return work_; }

  /// It may load from global memory, so call it well before the next `work()`.
  __device__ void advance() {
    skip();
    if (open()) fetch();
  }
  /// The same for a role that is told its work.
  __device__ void skip() { index_ += params_.tile_stride; }

 private:
  static constexpr u32 kBandTiles = kTiling.band_tiles();
  /// Smaller tiles differ too little in time to gain by it.
  static constexpr bool kDealsBackwards = kTiling.tokens >= 96;

  /// Uneven tiles get smaller through a wave, so every second wave is dealt backwards. That
  /// includes the last whole one, since its first blocks also get what is left over.
  __device__ u32 dealt_index() const {
    const u32 blocks = params_.tile_stride;
    const u32 waves = tiles_ * params_.row_blocks / blocks;
    const u32 wave = index_ / blocks;
    return (waves - wave) % 2 == 0 ? index_ : (2 * wave + 1) * blocks - 1 - index_;
  }

  __device__ void fetch() {
    if (RowMap::kUneven && params_.without_bands) {
      const u32 index = kDealsBackwards ? dealt_index() : index_;
      const u32 tile = index / params_.row_blocks;
      work_ = {RowMap::tile(params_, tile), static_cast<int>(index - tile * params_.row_blocks)};
      return;
    }
    const u32 band = index_ / (kBandTiles * params_.row_blocks);
    const u32 band_start = band * kBandTiles;
    const u32 band_tiles = min(kBandTiles, tiles_ - band_start);
    const u32 within = index_ - band_start * params_.row_blocks;
    const u32 row_block = within / band_tiles;
    // The rotation spreads the experts' short last tiles over all blocks. Without it, a block would
    // get all or none of them, and drift from the blocks with which it shares operands in L2.
    const u32 turn = RowMap::kUneven ? band + row_block : 0;
    work_ = {RowMap::tile(params_, band_start + (within + turn) % band_tiles),
             static_cast<int>(row_block)};
  }

  const GemmParams& params_;
  u32 tiles_;
  u32 index_;
  WorkTile work_;
};

}  // namespace turnout::kernels
