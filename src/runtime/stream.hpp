#pragma once

#include <functional>

#include "turnout/tensor.hpp"

struct CUevent_st;

namespace turnout::cuda {

/// A stream that does not synchronize with the default stream.
class OwnedStream {
 public:
  explicit OwnedStream(int device);
  ~OwnedStream();
  OwnedStream(const OwnedStream&) = delete;
  OwnedStream& operator=(const OwnedStream&) = delete;

  [[nodiscard]] Stream get() const noexcept { return stream_; }

 private:
  Stream stream_ = nullptr;
};

class Event {
 public:
  explicit Event(int device, bool timed = false);
  ~Event();
  Event(const Event&) = delete;
  Event& operator=(const Event&) = delete;

  void record(Stream stream) const;
  /// Makes work queued on `stream` from now on wait for this event.
  void hold_back(Stream stream) const;
  [[nodiscard]] bool has_happened() const;
  void wait() const;
  [[nodiscard]] double seconds_since(const Event& start) const;

 private:
  int device_;
  CUevent_st* event_ = nullptr;
};

/// The legacy default stream has two handles.
[[nodiscard]] bool is_default(Stream stream);
/// Whether it is the per-thread default stream.
[[nodiscard]] bool is_per_thread(Stream stream);

/// Whether work queued on `stream` is being recorded into a graph.
[[nodiscard]] bool is_capturing(int device, Stream stream);

/// Makes work queued on `waiter` from now on follow the work already queued on `producer`. It does
/// nothing if just one of them is being captured.
void order_after(int device, Stream waiter, Stream producer);

/// The device's time for the work that `enqueue` queues on `stream`. Waits for that work.
[[nodiscard]] double time_seconds(int device, Stream stream, const std::function<void()>& enqueue);

}  // namespace turnout::cuda
