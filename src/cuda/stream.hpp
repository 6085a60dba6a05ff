#pragma once

#include <functional>

#include "turnout/tensor.hpp"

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

/// Whether work queued on `stream` is being recorded into a graph.
[[nodiscard]] bool is_capturing(int device, Stream stream);

/// Makes work queued on `waiter` from now on follow the work already queued on `producer`. It does
/// nothing if just one of them is being captured.
void order_after(int device, Stream waiter, Stream producer);

/// The device's time for the work that `enqueue` queues on `stream`. Waits for that work.
[[nodiscard]] double time_seconds(int device, Stream stream, const std::function<void()>& enqueue);

}  // namespace turnout::cuda
