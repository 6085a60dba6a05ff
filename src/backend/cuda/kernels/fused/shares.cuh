// Which shares of a fused layer a block does. There is one for each block, and they wait for each
// other's results. But another stream's kernel may keep some blocks from starting until these end.
// So a block claims its share as it starts, and before it waits for anything it takes over those
// that are still unclaimed. A block whose share was taken over just ends. Results do not depend on
// who does a share.
#pragma once

#include "backend/cuda/kernels/fused/params.cuh"
#include "backend/cuda/kernels/ptx/barrier.cuh"
#include "backend/cuda/kernels/ptx/exchange.cuh"

namespace turnout::kernels {

/// It is in shared memory.
class Shares {
 public:
  /// A producer's thread, which is idle while the consumers select.
  __device__ static bool is_claimer() { return threadIdx.x == kFusedConsumers; }

  /// For the claimer.
  __device__ void init() {
    looked_.init(1);
    shares_[0] = static_cast<u8>(blockIdx.x);
  }
  /// For the claimer. A barrier must follow.
  __device__ void claim_own(Claims& claims) {
    const bool own = claim(claims, blockIdx.x);
    atomicAdd(&claims.last_started, 1U);
    has_own_ = own;
  }
  __device__ bool has_own() const { return has_own_; }

  __device__ static bool all_have_started(const Claims& claims) {
    return ptx::load_relaxed(&claims.last_started) == gridDim.x - 1;
  }
  /// For one thread, which has `seen` that all have started, or else looks a few more times.
  __device__ void announce(const Claims& claims, bool seen) {
    constexpr int kLooks = 2;
#pragma unroll 1
    for (int look = 0; look < kLooks && !seen; ++look) seen = all_have_started(claims);
    all_started_ = seen;
    looked_.arrive();
  }

  __device__ u32 operator[](u32 index) const { return shares_[index]; }

  /// For every thread, once it has done the first product of `count` shares. Returns whether the
  /// block has another. If not, each share is in the hands of a running block.
  __device__ bool take_another(Claims& claims, u32 count) {
    if (count == 1) {
      looked_.wait(0);
      if (all_started_) return false;
    }
    __syncthreads();
    if (is_claimer()) shares_[count] = static_cast<u8>(claim_any(claims));
    __syncthreads();
    return shares_[count] != blockIdx.x;
  }

 private:
  __device__ static bool claim(Claims& claims, u32 share) {
    return atomicExch(&claims.taken[share], 0U) == kUnwritten;
  }

  /// Returns this block's own if none is left.
  __device__ static u32 claim_any(Claims& claims) {
    while (true) {
      const u32 share = atomicAdd(&claims.last_tried, 1U) + 1;
      if (share >= gridDim.x) return blockIdx.x;
      if (claim(claims, share)) return share;
    }
  }

  ptx::Barrier looked_;
  bool has_own_;
  bool all_started_;
  u8 shares_[kMaxFusedBlocks + 1];
};

}  // namespace turnout::kernels
