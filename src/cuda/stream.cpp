#include "cuda/stream.hpp"

#include "cuda/context.hpp"

namespace turnout::cuda {
namespace {

class Event {
 public:
  Event() : api_(driver()) {
    check(api_.cuEventCreate(&event_, CU_EVENT_DEFAULT), "creating a CUDA event");
  }
  ~Event() { api_.cuEventDestroy(event_); }
  Event(const Event&) = delete;
  Event& operator=(const Event&) = delete;

  void record(Stream stream) const {
    check(api_.cuEventRecord(event_, native(stream)), "recording a CUDA event");
  }

  void hold_back(Stream stream) const {
    check(api_.cuStreamWaitEvent(native(stream), event_, 0), "ordering one stream after another");
  }

  [[nodiscard]] double seconds_since(const Event& start) const {
    check(api_.cuEventSynchronize(event_), "work on the GPU");
    float milliseconds = 0;
    check(api_.cuEventElapsedTime(&milliseconds, start.event_, event_), "reading a GPU timer");
    return milliseconds * 1e-3;
  }

 private:
  const Driver& api_;
  CUevent event_ = nullptr;
};

}  // namespace

OwnedStream::OwnedStream(int device) {
  const ContextScope scope(device);
  CUstream stream = nullptr;
  check(driver().cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING), "creating a CUDA stream");
  stream_ = stream;
}

OwnedStream::~OwnedStream() { driver().cuStreamDestroy(native(stream_)); }

bool is_capturing(int device, Stream stream) {
  const ContextScope scope(device);
  CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
  const CUresult result = driver().cuStreamIsCapturing(native(stream), &status);
  // The default stream would join the capture of a stream that synchronizes with it.
  if (result == CUDA_ERROR_STREAM_CAPTURE_IMPLICIT) return true;
  check(result, "asking whether the stream is being captured");
  return status != CU_STREAM_CAPTURE_STATUS_NONE;
}

void order_after(int device, Stream waiter, Stream producer) {
  if (waiter == producer) return;
  // An event that crosses the edge of a graph would spoil its capture.
  if (is_capturing(device, waiter) != is_capturing(device, producer)) return;
  const ContextScope scope(device);
  const Event produced;
  produced.record(producer);
  produced.hold_back(waiter);
}

double time_seconds(int device, Stream stream, const std::function<void()>& enqueue) {
  const ContextScope scope(device);
  const Event start;
  const Event stop;
  start.record(stream);
  enqueue();
  stop.record(stream);
  return stop.seconds_since(start);
}

}  // namespace turnout::cuda
