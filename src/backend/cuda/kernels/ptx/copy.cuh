// Asynchronous copies from global to shared memory.
#pragma once

#include "backend/cuda/kernels/ptx/arch.cuh"
#include "backend/cuda/kernels/ptx/barrier.cuh"
#include "backend/cuda/kernels/ptx/shared.cuh"
#include "base/integers.hpp"

namespace turnout::ptx {

inline constexpr bool kHasTma = TURNOUT_SM90;

/// Copies 16 bytes, if `wanted`.
__device__ __forceinline__ void copy_async(u32 destination, const void* source,
                                           bool wanted = true) {
  asm volatile(
      "{ .reg .pred wanted; setp.ne.u32 wanted, %2, 0;"
      "  @wanted cp.async.cg.shared.global [%0], [%1], 16; }" ::"r"(destination),
      "l"(source), "r"(u32{wanted})
      : "memory");
}

__device__ __forceinline__ void copy_async_8(u32 destination, const void* source) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 8;" ::"r"(destination), "l"(source)
               : "memory");
}

/// Writes 16 bytes: `source_bytes` from `source`, and zeros after them.
__device__ __forceinline__ void copy_async_padded(u32 destination, const void* source,
                                                  int source_bytes) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(destination), "l"(source),
               "r"(source_bytes)
               : "memory");
}

/// base + index x stride in global memory, in one instruction. ptxas fuses these two, but makes
/// three of a mad.wide.
template <class Byte>
__device__ __forceinline__ Byte* strided(Byte* base, u32 index, u32 stride) {
  asm volatile(
      "{ .reg .u32 low, high; mov.b64 {low, high}, %0; mad.lo.cc.u32 low, %1, %2, low;"
      "  madc.hi.u32 high, %1, %2, high; mov.b64 %0, {low, high}; }"
      : "+l"(base)
      : "r"(index), "r"(stride));
  __builtin_assume(__isGlobal(base));
  return base;
}

/// Closes a group of this thread's copies.
__device__ __forceinline__ void commit_copies() {
  asm volatile("cp.async.commit_group;" ::: "memory");
}

/// Waits for all its groups but the last `kPending`.
template <int kPending>
__device__ __forceinline__ void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

/// A thread may not exit with copies in flight.
__device__ __forceinline__ void finish_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

/// A TMA copy of contiguous bytes, which are counted on `barrier`. On sm_120, a `.shared::cluster`
/// destination becomes a system call, whose stacks take gigabytes.
///
/// What is read `kOnce` leaves L2 before anything else, such as other kernels' code and
/// activations. cp.async has no such form here, since ptxas 13.0 makes illegal instructions of
/// some. Its kernels name that memory at their launch.
template <bool kOnce>
__device__ __forceinline__ void copy_bulk(u32 destination, const void* source, u32 bytes,
                                          Barrier& barrier) {
#define TURNOUT_COPY(text) \
  asm volatile(text::"r"(destination), "l"(source), "r"(bytes), "r"(barrier.address()) : "memory")
  if constexpr (kOnce) {
    TURNOUT_COPY(
        "{ .reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy, 1.0;"
        "  cp.async.bulk.shared::cta.global.mbarrier::complete_tx::bytes.L2::cache_hint"
        " [%0], [%1], %2, [%3], policy; }");
  } else {
    TURNOUT_COPY(
        "cp.async.bulk.shared::cta.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];");
  }
#undef TURNOUT_COPY
}

__device__ __forceinline__ void prefetch_line_to_l2(const void* place) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(place));
}

__device__ __forceinline__ void prefetch(const void* place) {
  asm volatile("prefetch.global.L1 [%0];" ::"l"(place));
}

__device__ __forceinline__ void prefetch_to_l2([[maybe_unused]] const void* source,
                                               [[maybe_unused]] u32 bytes) {
#if TURNOUT_SM90
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(source), "r"(bytes));
#endif
}

__device__ __forceinline__ void prefetch_tensor_map(const void* map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(map));
}

/// A TMA load of the box at (x, y, z) of a tensor map, whose bytes are counted on `barrier`.
__device__ __forceinline__ void copy_box(u32 destination, const void* map, int x, int y, int z,
                                         Barrier& barrier) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cta.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3, %4}], [%5];" ::"r"(destination),
      "l"(map), "r"(x), "r"(y), "r"(z), "r"(barrier.address())
      : "memory");
}

/// Orders ordinary writes to shared memory before accesses through the async proxy (TMA and wgmma).
__device__ __forceinline__ void fence_async_proxy() {
#if TURNOUT_SM90
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
}

}  // namespace turnout::ptx
