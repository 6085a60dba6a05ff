// Memory for weights, which is freed without blocking. cuMemFree waits for the whole device, and
// every way to ask whether the device is idle invalidates a capture in progress. So calls that read
// this memory record an event, and the free is queued after those events.
#pragma once

#include <cstddef>
#include <memory>

#include "turnout/tensor.hpp"

namespace turnout::cuda {

/// As `allocate`. Work on it must be finished, or queued within a `TrackedWork`.
[[nodiscard]] std::shared_ptr<void> allocate_tracked(int device, std::size_t bytes);

/// Call it when untracked work may read the device's tracked memory from now on. Freeing what is
/// allocated by now then waits for the device.
void lose_track(int device) noexcept;

/// Waits for the frees that are queued.
void finish_frees(int device);

/// A scope in which work is queued on a stream and tracked. A graph's replays cannot be tracked.
class TrackedWork {
 public:
  TrackedWork(Device device, Stream stream) : device_(device), stream_(stream) {}
  ~TrackedWork();
  TrackedWork(const TrackedWork&) = delete;
  TrackedWork& operator=(const TrackedWork&) = delete;

 private:
  Device device_;
  Stream stream_;
};

}  // namespace turnout::cuda
