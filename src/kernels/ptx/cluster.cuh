// Thread-block clusters. Where the GPU has none, every block is a cluster of one.
#pragma once

#include "base/integers.hpp"
#include "kernels/ptx/arch.cuh"
#include "kernels/ptx/barrier.cuh"
#include "kernels/ptx/shared.cuh"

namespace turnout::ptx {

#if TURNOUT_SM90

#define TURNOUT_SPECIAL_REGISTER(function, name)  \
  __device__ __forceinline__ int function() {     \
    int value;                                    \
    asm("mov.u32 %0, %%" name ";" : "=r"(value)); \
    return value;                                 \
  }
TURNOUT_SPECIAL_REGISTER(cluster_size, "cluster_nctarank")
TURNOUT_SPECIAL_REGISTER(cluster_rank, "cluster_ctarank")
TURNOUT_SPECIAL_REGISTER(cluster_index, "clusterid.x")
TURNOUT_SPECIAL_REGISTER(cluster_count, "nclusterid.x")
#undef TURNOUT_SPECIAL_REGISTER

/// A barrier among the first `kThreads` threads of each block. The others must exit by themselves.
template <int kThreads>
__device__ __forceinline__ void sync_cluster() {
  if (cluster_size() == 1) return sync_first_threads<kThreads>();
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

/// Stores to the place that `local` names, in the shared memory of block `rank`.
__device__ __forceinline__ void store_to_rank(float4* local, int rank, const float* values) {
  asm volatile(
      "{ .reg .b32 remote; mapa.shared::cluster.u32 remote, %0, %1;"
      "  st.shared::cluster.v4.f32 [remote], {%2, %3, %4, %5}; }" ::"r"(shared_address(local)),
      "r"(rank), "f"(values[0]), "f"(values[1]), "f"(values[2]), "f"(values[3])
      : "memory");
}

#else

__device__ __forceinline__ int cluster_size() { return 1; }
__device__ __forceinline__ int cluster_rank() { return 0; }
__device__ __forceinline__ int cluster_index() { return blockIdx.x; }
__device__ __forceinline__ int cluster_count() { return gridDim.x; }

template <int kThreads>
__device__ __forceinline__ void sync_cluster() {
  sync_first_threads<kThreads>();
}

__device__ __forceinline__ void store_to_rank(float4* local, int /*rank*/, const float* values) {
  *local = {values[0], values[1], values[2], values[3]};
}

#endif

}  // namespace turnout::ptx
