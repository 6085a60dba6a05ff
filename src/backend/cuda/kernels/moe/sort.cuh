// A counting sort of slots by expert, which also cuts each expert's rows into tiles.
//
// Every block counts all the slots and places only its own. This way blocks share nothing, so one
// launch does and no memory needs clearing. Only very many slots are counted in a launch before.
// The order of an expert's rows, and of tiles of one size, may vary from run to run: a row's result
// does not depend on its place.
#pragma once

#include "backend/cuda/kernels/moe/params.cuh"
#include "backend/cuda/kernels/moe/tile_lists.cuh"
#include "backend/cuda/kernels/ptx/shared.cuh"
#include "base/integers.hpp"

namespace turnout::kernels {

/// The slots of an MoE batch. Other kinds have the same members.
struct RoutedSlots {
  /// The ids that a thread loads at once: counting is bound by L2 latency.
  static constexpr int kInFlight = 24;

  const SortParams& params;

  __device__ u64 id(int slot) const {
    return params.wide_ids ? static_cast<const u64*>(params.ids)[slot]
                           : static_cast<const u32*>(params.ids)[slot];
  }

  /// `position` is -1 for a slot that is skipped.
  __device__ void place(int slot, int position) const {
    const int token = slot / params.token_slots;
    params.positions[slot] =
        position < 0 && params.spare_row >= 0 ? params.spare_row + token : position;
    if (position < 0) return;
    params.sorted.sources[position] = token;
    if (params.factored_slots == 0) return;
    const bool factored = slot - token * params.token_slots < params.factored_slots;
    params.sorted.factors[position] = factored ? params.weights[slot] : 1;
  }
};

/// Calls `visit(slot, expert)` over [begin, end), with -1 for an id that names no expert.
template <int kInFlight, class Slots, class Visit>
__device__ __forceinline__ void for_each_slot(const SortParams& params, const Slots& slots,
                                              int begin, int end, const Visit& visit) {
#pragma unroll 1
  for (int first = begin + threadIdx.x; first < end; first += kInFlight * kSortThreads) {
    u64 ids[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      ids[i] = slots.id(min(first + i * kSortThreads, end - 1));
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int slot = first + i * kSortThreads;
      if (slot < end) visit(slot, ids[i] < params.experts ? static_cast<int>(ids[i]) : -1);
    }
  }
}

/// Adds the counts of the blocks before this one to `earlier`, and the others to `rest`.
__device__ __forceinline__ void add_block_counts(const SortParams& params, int* earlier,
                                                 int* rest) {
  constexpr int kRun = 16;
  const int runs = ceil_div(gridDim.x, kRun);
#pragma unroll 1
  for (int item = threadIdx.x; item < runs * params.experts; item += kSortThreads) {
    const int expert = item % params.experts;
    int before = 0;
    int all = 0;
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      const u32 block = item / params.experts * kRun + i;
      const int count =
          block < gridDim.x ? __ldcg(params.blocks.counts + block * params.experts + expert) : 0;
      before += block < blockIdx.x ? count : 0;
      all += count;
    }
    atomicAdd(earlier + expert, before);
    atomicAdd(rest + expert, all - before);
  }
}

/// The sum of `value` over the block's earlier threads.
__device__ __forceinline__ int exclusive_sum(int value, int* warp_totals) {
  int sum = inclusive_warp_sum(value);
  if (threadIdx.x % 32 == 31) warp_totals[threadIdx.x / 32] = sum;
  __syncthreads();
#pragma unroll
  for (int warp = 0; warp < kSortThreads / 32; ++warp) {
    if (warp < threadIdx.x / 32) sum += warp_totals[warp];
  }
  return sum - value;
}

/// For `kFew` slots the code is kept short: it runs once, and fetching it takes most of the time.
template <int kMaxExperts, bool kFew = false, class Slots>
__device__ __forceinline__ void sort_slots(const SortParams& params, const Slots& slots) {
  constexpr int kPerThread = ceil_div(kMaxExperts, kSortThreads);
  auto& shared = ptx::shared_memory<SortShared<kMaxExperts>>();
  static_assert(sizeof(shared) == sort_shared_bytes(kMaxExperts));
  const int begin = min(i64{blockIdx.x} * params.block_slots, i64{params.slots});
  const int end = begin + min(params.block_slots, params.slots - begin);
  const int first_expert = min(threadIdx.x * kPerThread, params.experts);
  const int end_expert = min(first_expert + kPerThread, params.experts);
  const TileLists lists(params, shared.tile_cursors);

  lists.clear();
#pragma unroll 1
  for (int e = first_expert; e < end_expert; ++e) shared.counts[e] = shared.cursors[e] = 0;
  __syncthreads();
  const auto count = [&](int slot, int expert) {
    if (expert >= 0) atomicAdd(slot < begin ? &shared.cursors[expert] : &shared.counts[expert], 1);
  };
  if (kFew || params.blocks.counts == nullptr) {
    for_each_slot<kFew ? 4 : Slots::kInFlight>(params, slots, 0, params.slots, count);
  } else if (params.blocks.ready) {
    add_block_counts(params, shared.cursors, shared.counts);
  } else {
    for_each_slot<2>(params, slots, begin, end, count);
    __syncthreads();
#pragma unroll 1
    for (int e = first_expert; e < end_expert; ++e)
      params.blocks.counts[blockIdx.x * params.experts + e] = shared.counts[e];
    return;
  }
  __syncthreads();

  int own = 0;
#pragma unroll 1
  for (int e = first_expert; e < end_expert; ++e) {
    own += shared.counts[e] += shared.cursors[e];
    lists.count(shared.counts[e]);
  }
  const int first_row = exclusive_sum(own, shared.warp_totals);
  lists.find_starts();
  int row = first_row;
#pragma unroll 1
  for (int e = first_expert; e < end_expert; row += shared.counts[e++]) {
    if (params.totals != nullptr && blockIdx.x == 0)
      atomicAdd(reinterpret_cast<unsigned long long*>(params.totals) + e,
                0ULL + shared.counts[e]);  // It awaits no load.
    shared.cursors[e] += row;
  }
  if (blockIdx.x == 0 && threadIdx.x == kSortThreads - 1) *params.sorted.row_count = row;
  __syncthreads();

  for_each_slot<1>(params, slots, begin, end, [&](int slot, int expert) {
    slots.place(slot, expert < 0 ? -1 : atomicAdd(&shared.cursors[expert], 1));
  });
  row = first_row;
#pragma unroll 1
  for (int e = first_expert; e < end_expert; row += shared.counts[e++])
    lists.write({e, row, shared.counts[e]});
}

}  // namespace turnout::kernels
