// Synchronization within a block, within a cluster, and between kernels that PDL overlaps.
#pragma once

#include "backend/cuda/kernels/ptx/arch.cuh"
#include "backend/cuda/kernels/ptx/shared.cuh"
#include "base/integers.hpp"

namespace turnout::ptx {

/// An mbarrier: it flips its phase once it has had all its arrivals and all its expected bytes.
class Barrier {
 public:
  __device__ void init(int arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(address()), "r"(arrivals) : "memory");
  }

  __device__ void arrive() { arrive_at(address()); }
  __device__ static void arrive_at(u32 address) {
    asm volatile("{ .reg .b64 state; mbarrier.arrive.shared.b64 state, [%0]; }" ::"r"(address)
                 : "memory");
  }

  __device__ void arrive_expecting(u32 bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(address()), "r"(bytes)
                 : "memory");
  }

  /// Arrives when this thread's earlier `copy_async` calls have landed.
  __device__ void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(address()) : "memory");
  }

  /// Waits until the phase of this parity is over.
  __device__ void wait(u32 parity) { wait_at(address(), parity); }
  __device__ static void wait_at(u32 address, u32 parity) {
#if TURNOUT_SM90
#define TURNOUT_POLL "mbarrier.try_wait"
#else
#define TURNOUT_POLL "mbarrier.test_wait"
#endif
    asm volatile("{ .reg .pred done; again: " TURNOUT_POLL
                 ".parity.shared.b64 done, [%0], %1; @!done bra again; }" ::"r"(address),
                 "r"(parity)
                 : "memory");
#undef TURNOUT_POLL
  }

  __device__ static Barrier& at(u32 address) {
    return *static_cast<Barrier*>(__cvta_shared_to_generic(address));
  }
  __device__ u32 address() const { return shared_address(&state_); }

 private:
  u64 state_;
};

/// A barrier among `kThreads` of the block's threads, such as its first.
template <int kThreads>
__device__ __forceinline__ void sync_first_threads() {
  asm volatile("bar.sync 1, %0;" ::"n"(kThreads) : "memory");
}

/// Warpgroups that take turns: each waits at a barrier of its own for the one before it.
__device__ __forceinline__ void wait_for_turn(int group) {
  asm volatile("bar.sync %0, 256;" ::"r"(2 + group) : "memory");
}

__device__ __forceinline__ void give_turn(int group) {
  asm volatile("bar.arrive %0, 256;" ::"r"(2 + group) : "memory");
}

/// PDL: waits for the previous kernel in the stream, then lets the next one start. In this order, a
/// kernel that has started knows that all but its direct predecessor have finished.
__device__ __forceinline__ void wait_for_predecessor() {
#if TURNOUT_SM90
  asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

/// PDL: lets the next kernel start before the previous one has ended. It is only for a call's last
/// kernel, since no call's first relies on that order.
__device__ __forceinline__ void launch_dependents() {
#if TURNOUT_SM90
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

}  // namespace turnout::ptx
