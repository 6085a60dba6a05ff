#include "runtime/tracked_memory.hpp"

#include <atomic>
#include <map>
#include <mutex>
#include <thread>

#include "runtime/context.hpp"
#include "runtime/memory.hpp"
#include "runtime/per_device.hpp"
#include "runtime/stream.hpp"

namespace turnout::cuda {
namespace {

class Tracker {
 public:
  explicit Tracker(int device) : device_(device), frees_(device) {}

  static Tracker& of(int device) {
    static auto* const all = new PerDevice<Tracker*>;
    return *all->get(device, [device] { return new Tracker(device); });
  }

  void track(Stream stream) {
    if (live == 0) return;
    if (is_capturing(device_, stream)) {
      ++epoch;
      return;
    }
    // A destroyed stream's handle is given out again, but its id is not.
    const ContextScope scope(device_);
    unsigned long long id = 0;
    check(driver().cuStreamGetId(native(stream), &id), "identifying a stream");
    const std::scoped_lock lock(mutex_);
    if (last_calls_.size() >= kStreamsBeforePruning && !last_calls_.contains(id)) prune();
    last_calls_.try_emplace(id, device_).first->second.record(stream);
  }

  void free(void* memory) {
    std::unique_lock lock(mutex_);
    prune();
    for (const auto& [id, event] : last_calls_) event.hold_back(frees_.get());
    check(driver().cuMemFreeAsync(address_of(memory), native(frees_.get())), "freeing GPU memory");
    // The driver gives the memory back only when someone waits for the stream.
    if (last_calls_.empty() && waits_ == 0) return finish();
    if (waits_++ == 0) std::thread(&Tracker::wait_in_background, this).detach();
  }

  void finish() const { synchronize(device_, frees_.get()); }

  std::atomic<i64> live = 0;   ///< The allocations.
  std::atomic<u64> epoch = 0;  ///< Incremented by `lose_track`.

 private:
  static constexpr std::size_t kStreamsBeforePruning = 64;

  void prune() {
    std::erase_if(last_calls_, [](const auto& entry) { return entry.second.has_happened(); });
  }

  void wait_in_background() {
    for (int taken = waits_; taken > 0; taken = waits_ -= taken) {
      while_driver_lives(device_, [&] { finish(); });
    }
  }

  int device_;
  OwnedStream frees_;
  std::mutex mutex_;
  std::map<u64, Event> last_calls_;  ///< By the stream's id.
  std::atomic<int> waits_ = 0;       ///< The frees that nobody has waited for yet.
};

}  // namespace

std::shared_ptr<void> allocate_tracked(int device, std::size_t bytes) {
  if (bytes == 0) return {allocate(device, 0), [](void* /*null*/) {}};
  Tracker& tracker = Tracker::of(device);
  void* const memory = allocate(device, bytes);
  ++tracker.live;
  return {memory, [device, &tracker, epoch = tracker.epoch.load()](void* pointer) {
            if (epoch == tracker.epoch) {
              while_driver_lives(device, [&] { tracker.free(pointer); });
            } else {
              free(device, pointer);
            }
            --tracker.live;
          }};
}

void lose_track(int device) noexcept {
  while_driver_lives(device, [device] { ++Tracker::of(device).epoch; });
}

void finish_frees(int device) { Tracker::of(device).finish(); }

TrackedWork::~TrackedWork() {
  if (!device_.is_cuda()) return;
  try {
    Tracker::of(device_.index).track(stream_);
  } catch (const std::exception&) {
    lose_track(device_.index);
  }
}

}  // namespace turnout::cuda
