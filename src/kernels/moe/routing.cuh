// The three routing kernels.
#pragma once

#include "kernels/moe/params.cuh"
#include "kernels/moe/select.cuh"
#include "kernels/moe/sort.cuh"
#include "kernels/ptx/barrier.cuh"
#include "kernels/ptx/cluster.cuh"

namespace turnout::kernels {

template <int kMaxExperts, format::Scoring kScoring>
__device__ __forceinline__ void select(const SelectParams& params) {
  ptx::wait_for_predecessor();
  select_experts<kMaxExperts, kScoring>(params);
}

template <int kMaxSorted>
__device__ __forceinline__ void sort(const SortParams& params) {
  ptx::wait_for_predecessor();
  sort_slots<kMaxSorted>(params, RoutedSlots{params});
}

/// For few tokens one cluster does both, and saves a launch. Within one block, the sort's first
/// barrier orders the two.
template <int kMaxExperts, format::Scoring kScoring, int kMaxSorted>
__device__ __forceinline__ void select_and_sort(const SelectAndSortParams& params) {
  select<kMaxExperts, kScoring>(params.select);
  if constexpr (ptx::kHasClusters) {
    if (gridDim.x > 1) ptx::sync_cluster();
  }
  sort_slots<kMaxSorted>(params.sort, RoutedSlots{params.sort});
}

}  // namespace turnout::kernels
