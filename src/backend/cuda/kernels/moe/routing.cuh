// The three routing kernels.
#pragma once

#include "backend/cuda/kernels/moe/params.cuh"
#include "backend/cuda/kernels/moe/select.cuh"
#include "backend/cuda/kernels/moe/sort.cuh"
#include "backend/cuda/kernels/ptx/barrier.cuh"
#include "backend/cuda/kernels/ptx/cluster.cuh"

namespace turnout::kernels {

template <int kMaxExperts, backend::Scoring kScoring>
__device__ __forceinline__ void select(const SelectParams& params) {
  ptx::wait_for_predecessor();
  select_experts<kMaxExperts, kScoring>(params);
}

template <int kMaxSorted>
__device__ __forceinline__ void sort(const SortParams& params) {
  ptx::wait_for_predecessor();
  sort_slots<kMaxSorted>(params, RoutedSlots{params});
}

/// One token's experts all differ, so each slot is a tile of its own, in any order.
__device__ __forceinline__ void tile_each_slot(const SortParams& params) {
  const RoutedSlots slots = {params};
  __syncthreads();
  const int slot = threadIdx.x;
  if (slot >= params.slots) return;
  // Only the last can be skipped: a shared expert with GEMMs of its own.
  const int expert = static_cast<int>(slots.id(slot));
  const bool sorted = expert < params.experts;
  slots.place(slot, sorted ? slot : -1);
  if (sorted) params.sorted.tiles[slot] = {expert, slot, 1};
  if (slot + 1 == params.slots)
    *params.sorted.tile_count = *params.sorted.row_count = sorted ? slot + 1 : slot;
}

/// For few tokens one cluster does both, and saves a launch. Within one block, the sort's first
/// barrier orders the two.
template <int kMaxExperts, backend::Scoring kScoring, int kMaxSorted>
__device__ __forceinline__ void select_and_sort(const SelectAndSortParams& params) {
  SelectAndSortParams own = params;
  if (gridDim.x == 1 && params.sort.slots <= kSortThreads) {
    // It saves three trips to L2.
    own.sort.ids = own.select.ids = ptx::shared_memory<SortShared<kMaxSorted>>().ids;
  }
  select<kMaxExperts, kScoring>(own.select);
  if (own.select.tokens == 1 && own.sort.second.tokens == 0) return tile_each_slot(own.sort);
  if constexpr (ptx::kHasClusters) {
    if (gridDim.x > 1) ptx::sync_cluster();
  }
  sort_slots<kMaxSorted, true>(own.sort, RoutedSlots{own.sort});
}

}  // namespace turnout::kernels
