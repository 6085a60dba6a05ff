// Waits with a timeout and an abort flag, and the record of a rank's first failure.
#pragma once

#include "turnout/comm/atomics.hpp"

namespace turnout::comm::detail {

enum class Cause : unsigned char {
  None,
  Timeout,
  Gone,     // The peer has closed or died.
  Stopped,  // The communicator failed elsewhere.
  Mismatch,
  NotConnected,
  OutOfRange,
  Overlap,    // Two collectives ran at once.
  HostError,  // The host reported it, with a message.
};

enum class Phase : unsigned char {
  // Waits for a peer.
  Barrier,
  Signal,
  Packet,
  Channel,
  Dispatch,
  Message,
  Collective,
  // Waits for this rank's proxy, which itself detects peers that are gone.
  Counter,
  Queue,
  Flush,
  // Invalid arguments, and failures on the host.
  Window,
  Context,
  Peer,
  Host,
};

struct Failure {
  Cause cause = Cause::None;
  Phase phase = Phase::Barrier;
  int peer = -1;
  uint64_t expected = 0;
  uint64_t seen = 0;
};

/// In memory that both the host and kernels reach.
struct Status {
  uint32_t stop;
  uint32_t recorded;  // Whether `failure` has been written.
  Failure failure;
  uint32_t gone[kMaxRanks];
  void* owner;
};

/// The abort flags and the default timeout, which every wait checks.
struct Watchdog {
  Status* status = nullptr;
  uint32_t* failed = nullptr;  // In the rank's own memory, which is far quicker to read.
  double timeout = 0;
};

#ifdef __CUDA_ARCH__
inline constexpr unsigned kSpinsPerCheck = 256;
__device__ inline void pause(Status* /*status*/, unsigned /*spins*/) {}
#else
inline constexpr unsigned kSpinsPerCheck = 16;
void pause(Status* status, unsigned spins);
#endif

/// Safe across wrap-around.
TURNOUT_HOST_DEVICE inline bool has_reached(uint64_t seen, uint64_t expected) {
  return static_cast<long>(seen - expected) >= 0;
}

TURNOUT_HOST_DEVICE inline bool is_healthy(const Watchdog& watchdog) {
  return load_relaxed(watchdog.failed) == 0;
}

TURNOUT_HOST_DEVICE TURNOUT_OUT_OF_LINE inline void record_first_failure(Status* status,
                                                                         uint32_t* failed,
                                                                         Failure failure) {
  if (!claim(failed)) return;
  status->failure = failure;
  store_release(&status->recorded, 1U);
  store_release(&status->stop, 1U);
}

/// Records the rank's first failure for the host. Always false.
TURNOUT_HOST_DEVICE inline bool record(const Watchdog& watchdog, const Failure& failure) {
  record_first_failure(watchdog.status, watchdog.failed, failure);
  return false;
}

TURNOUT_HOST_DEVICE inline bool is_index(const Watchdog& watchdog, Phase what, int index,
                                         int count) {
  return (index >= 0 && index < count) ||
         record(watchdog, {Cause::OutOfRange, what, -1, static_cast<uint64_t>(count),
                           static_cast<uint64_t>(index)});
}

TURNOUT_HOST_DEVICE inline bool is_within(const Watchdog& watchdog, size_t offset, size_t bytes,
                                          size_t room) {
  return (offset <= room && bytes <= room - offset) ||
         record(watchdog, {Cause::OutOfRange, Phase::Window, -1, room, offset + bytes});
}

/// Calls `poll(wait)` until it is true, or else records a failure. `poll` stores the value that it
/// saw in `wait`, and may change the peer.
template <class Poll>
TURNOUT_HOST_DEVICE bool await(const Watchdog& watchdog, double timeout, Failure wait,
                               const Poll& poll) {
  uint64_t start = 0;
  int gone_peer = -1;
  TURNOUT_ROLLED
  for (unsigned spins = 1; !poll(wait); ++spins) {
    // A failure counts only after one more poll: the value may have arrived just before its sender
    // left.
    if (wait.cause == Cause::Gone && wait.peer != gone_peer) wait.cause = Cause::None;
    if (wait.cause != Cause::None) return record(watchdog, wait);
    pause(watchdog.status, spins);
    if (spins % kSpinsPerCheck != 0) continue;
    const uint64_t now = clock_nanoseconds();
    if (start == 0) start = now;
    if (!is_healthy(watchdog) || load_relaxed(&watchdog.status->stop) != 0) {
      wait.cause = Cause::Stopped;
    } else if (wait.phase <= Phase::Collective &&
               load_acquire(&watchdog.status->gone[wait.peer]) != 0) {
      wait.cause = Cause::Gone;
      gone_peer = wait.peer;
    } else if (static_cast<float>(static_cast<long>(now - start)) >
               1e9F * static_cast<float>(timeout > 0 ? timeout : watchdog.timeout)) {
      wait.cause = Cause::Timeout;
    }
  }
  return true;
}

TURNOUT_HOST_DEVICE inline bool await_flag(const Watchdog& watchdog, double timeout, Phase phase,
                                           int peer, const uint64_t* flag, uint64_t expected) {
  return await(watchdog, timeout, {Cause::None, phase, peer, expected}, [&](Failure& wait) {
    wait.seen = load_acquire(flag);
    return has_reached(wait.seen, expected);
  });
}

}  // namespace turnout::comm::detail
