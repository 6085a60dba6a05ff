// Sorts the rows of a gathered product by the matrix that they multiply.
#pragma once

#include "backend/cuda/kernels/gather/params.cuh"
#include "backend/cuda/kernels/moe/sort.cuh"
#include "backend/cuda/kernels/ptx/barrier.cuh"
#include "base/integers.hpp"

namespace turnout::kernels {

/// With `kPlain`, the matrices are listed as an MoE layer's experts are, which is far quicker to
/// read.
template <bool kPlain>
struct GatheredSlots {
  static constexpr int kInFlight = kPlain ? RoutedSlots::kInFlight : 8;

  const GatherSortParams& params;

  __device__ u64 id(int slot) const {
    if constexpr (kPlain) return RoutedSlots{params.sort}.id(slot);
    return i64{params.gathering.matrix_of(slot)} - params.first_matrix;
  }

  __device__ void place(int slot, int position) const {
    if (position >= 0) {
      params.sort.sorted.sources[position] =
          static_cast<int>(params.sources.offset(params.gathering.row_of(slot)));
      params.sort.sorted.slots[position] = slot;
    } else if (params.first_matrix == 0 &&
               params.gathering.matrix_of(slot) == Indices::kOutOfRange) {
      u8* row = params.out + slot * params.out_stride_bytes;
      if ((reinterpret_cast<u64>(row) | params.out_row_bytes) % sizeof(uint4) == 0) {
        clear<uint4>(row);
      } else {
        clear<u16>(row);
      }
    }
  }

  template <class Unit>
  __device__ void clear(u8* row) const {
#pragma unroll 1
    for (i64 at = 0; at < params.out_row_bytes; at += sizeof(Unit))
      *reinterpret_cast<Unit*>(row + at) = {};
  }
};

/// Ids that are out of range count as the highest.
__device__ __forceinline__ void vote_on_order(const GatherSortParams& params) {
  const RoutedSlots slots = {params.sort};
  const i64 begin = i64{blockIdx.x} * params.sort.block_slots;
  const i64 end = min(begin + params.sort.block_slots, i64{params.sort.slots - 1});
  bool falls = false;
#pragma unroll 2
  for (i64 slot = begin + threadIdx.x; slot < end; slot += kSortThreads)
    falls |= slots.id(slot) > slots.id(slot + 1);
  const bool any = __ballot_sync(~0U, falls) != 0;
  const int thread = blockIdx.x * kSortThreads + threadIdx.x;
  if (thread % kWarpThreads == 0) params.votes[thread / kWarpThreads] = !any;
}

/// For a whole warp.
__device__ __forceinline__ bool is_in_order(const int* votes) {
  bool falls = false;
#pragma unroll 16
  for (u32 warp = threadIdx.x % kWarpThreads; warp < gridDim.x * kSortThreads / kWarpThreads;
       warp += kWarpThreads) {
    falls |= __ldcg(votes + warp) == 0;
  }
  return __ballot_sync(~0U, falls) == 0;
}

/// Any second tiles are for a GEMM that takes the rows as they lie. Only one of the two gets work.
template <int kMaxMatrices, bool kPlain>
__device__ __forceinline__ void sort_gathered(const GatherSortParams& params) {
  ptx::wait_for_predecessor();
  sort_slots<kMaxMatrices>(params.sort, GatheredSlots<kPlain>{params});
  if (!kPlain || params.votes == nullptr) return;
  if (!params.sort.blocks.ready) return vote_on_order(params);
  if (threadIdx.x < kSortThreads - kWarpThreads) return;
  const bool ordered = is_in_order(params.votes);
  if (threadIdx.x != kSortThreads - 1) return;
  // The block that wrote a count takes it back.
  const SortedSlots& sorted = params.sort.sorted;
  if (ordered && blockIdx.x == 0) *sorted.tile_count = *sorted.row_count = 0;
  if (!ordered && blockIdx.x == gridDim.x - 1) *params.sort.second.count = 0;
}

}  // namespace turnout::kernels
