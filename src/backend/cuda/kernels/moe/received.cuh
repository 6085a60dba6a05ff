// The sort, for rows that other ranks have sent, once they are out of the window.
#pragma once

#include "backend/cuda/kernels/moe/params.cuh"
#include "backend/cuda/kernels/moe/sort.cuh"
#include "backend/cuda/kernels/ptx/barrier.cuh"

namespace turnout::kernels {

template <int kMaxExperts>
__device__ __forceinline__ void sort_received(const ReceivedSortParams& params) {
  ptx::wait_for_predecessor();
  SortParams own = params.sort;
  own.slots = *params.rows * own.token_slots;
  own.block_slots = ceil_div(own.slots, gridDim.x);
  sort_slots<kMaxExperts>(own, RoutedSlots{own});
}

}  // namespace turnout::kernels
