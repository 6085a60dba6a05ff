// A warp's best few keys, sooner than by taking them one at a time.
#pragma once

#include "backend/cuda/kernels/moe/params.cuh"
#include "base/integers.hpp"

namespace turnout::kernels {

/// The `count`-th largest of the lanes' best keys is a bound on the `count`-th of all, and few
/// others pass it. Lane l has the ids l, l + 32 and so on, and a tie goes to the lower one. Each
/// rank below `count` then goes to one lane, with its id. It returns false instead if ties let too
/// many pass. At least `count` keys are not 0.
template <int kPerLane>
__device__ __forceinline__ bool rank_best(const u32 (&keys)[kPerLane], u32 count, u32 lane,
                                          Shortlist& list, u32& id, u32& rank) {
  u32 best = 0;
#pragma unroll
  for (const u32 key : keys) best = max(best, key);
  list.lane_bests[lane] = best;
  list.entries[lane] = 0;
  if (lane == 0) list.length = 0;
  __syncwarp();
  u32 above[4] = {};
#pragma unroll
  for (int i = 0; i < 32; ++i) above[i % 4] += list.lane_bests[i] > best ? 1 : 0;
  const u32 bound = max(
      1U, __reduce_min_sync(~0U, above[0] + above[1] + above[2] + above[3] < count ? best : ~0U));

  u32 passed = 0;
#pragma unroll
  for (const u32 key : keys) passed += key >= bound ? 1 : 0;
  const u32 length = __reduce_add_sync(~0U, passed);
  if (length > 32) return false;
  u32 place = passed > 0 ? atomicAdd(&list.length, passed) : 0;
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) {
    if (keys[i] >= bound) list.entries[place++] = u64{keys[i]} << 32 | ~(i * 32 + lane);
  }
  __syncwarp();

  const u64 own = list.entries[lane];
  constexpr u32 kAtOnce = 8;
  rank = 0;
#pragma unroll 1
  for (u32 first = 0; first < length; first += kAtOnce) {
#pragma unroll
    for (u32 i = 0; i < kAtOnce; ++i) rank += list.entries[first + i] > own ? 1 : 0;
  }
  id = ~static_cast<u32>(own);
  return true;
}

}  // namespace turnout::kernels
