// Cuts each expert's rows into tiles, and lists the largest first. The blocks of a GEMM then get
// tiles of one size in each wave, and end together however uneven the routing is.
#pragma once

#include "backend/cuda/kernels/moe/params.cuh"
#include "base/integers.hpp"

namespace turnout::kernels {

/// The sum of `value` over the warp's lanes, up to and with this one.
__device__ __forceinline__ int inclusive_warp_sum(int value) {
#pragma unroll
  for (int distance = 1; distance < kWarpThreads; distance *= 2) {
    const int earlier = __shfl_up_sync(~0U, value, distance);
    if (threadIdx.x % kWarpThreads >= distance) value += earlier;
  }
  return value;
}

/// A counting sort of the experts by the size of their tiles. The whole block takes the four steps
/// in order, with a barrier between them. The first block lists the first cut, and the last block
/// any second one.
class TileLists {
 public:
  __device__ TileLists(const SortParams& params, TileCursors& cursors)
      : params_(params),
        cursors_(cursors),
        begin_(blockIdx.x == 0 ? 0 : 1),
        end_(params.second.tokens > 0 && blockIdx.x == gridDim.x - 1 ? 2 : 1) {}

  __device__ void clear() const {
    if (threadIdx.x < 2 * kTileSizes)
      cursors_[threadIdx.x / kTileSizes][threadIdx.x % kTileSizes] = 0;
  }

  __device__ void count(int rows) const {
    take_places(rows, [](const TileCut& /*cut*/, int /*tiles*/, int /*place*/) {});
  }

  __device__ void find_starts() const {
    const int list = threadIdx.x / kWarpThreads;
    if (list < begin_ || list >= end_) return;
    int& cursor = cursors_[list][threadIdx.x % kWarpThreads];
    const int sum = inclusive_warp_sum(cursor);
    cursor = sum - cursor;
    if (threadIdx.x % kWarpThreads == kWarpThreads - 1) *cut(list).count = sum;
  }

  /// Equal tiles, since a small last one would still cost a whole pass over the weights. They stay
  /// side by side, so that they share those weights in L2.
  __device__ void write(const TokenTile& whole) const {
    take_places(whole.tokens, [&](const TileCut& cut, int tiles, int place) {
      const int tile_n = round_up(ceil_div(whole.tokens, tiles), cut.token_step);
#pragma unroll 1
      for (int i = 0; i < tiles; ++i) {
        cut.tiles[place + i] = {whole.expert, whole.first + i * tile_n,
                                min(tile_n, whole.tokens - i * tile_n)};
      }
    });
  }

 private:
  static_assert(kTileSizes == kWarpThreads);

  __device__ TileCut cut(int list) const {
    if (list == 1) return params_.second;
    return {params_.tile_tokens, params_.token_step, params_.sorted.tile_count,
            params_.sorted.tiles};
  }

  template <class Visit>
  __device__ void take_places(int rows, const Visit& visit) const {
    if (rows == 0) return;
#pragma unroll 1
    for (int list = begin_; list < end_; ++list) {
      const TileCut own = cut(list);
      const int tiles = ceil_div(rows, own.tokens);
      const int fragments = ceil_div(rows, tiles * kFragmentTokens);
      visit(own, tiles, atomicAdd(&cursors_[list][max(0, kTileSizes - fragments)], tiles));
    }
  }

  const SortParams& params_;
  TileCursors& cursors_;
  int begin_;
  int end_;
};

}  // namespace turnout::kernels
