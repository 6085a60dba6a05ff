#include "runtime/stream.hpp"

#include "runtime/context.hpp"

namespace turnout::cuda {

Event::Event(int device, bool timed) : device_(device) {
  const ContextScope scope(device_);
  check(driver().cuEventCreate(&event_, timed ? CU_EVENT_DEFAULT : CU_EVENT_DISABLE_TIMING),
        "creating a CUDA event");
}

Event::~Event() { driver().cuEventDestroy(event_); }

void Event::record(Stream stream) const {
  const ContextScope scope(device_);
  check(driver().cuEventRecord(event_, native(stream)), "recording a CUDA event");
}

void Event::hold_back(Stream stream) const {
  const ContextScope scope(device_);
  check(driver().cuStreamWaitEvent(native(stream), event_, 0), "ordering one stream after another");
}

bool Event::has_happened() const {
  const OutsideCapture outside;
  const CUresult result = driver().cuEventQuery(event_);
  if (result != CUDA_ERROR_NOT_READY) check(result, "work on the GPU");
  return result == CUDA_SUCCESS;
}

void Event::wait() const {
  const OutsideCapture outside;
  check(driver().cuEventSynchronize(event_), "work on the GPU");
}

double Event::seconds_since(const Event& start) const {
  wait();
  float milliseconds = 0;
  check(driver().cuEventElapsedTime(&milliseconds, start.event_, event_), "reading a GPU timer");
  return milliseconds * 1e-3;
}

OwnedStream::OwnedStream(int device) {
  const ContextScope scope(device);
  CUstream stream = nullptr;
  check(driver().cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING), "creating a CUDA stream");
  stream_ = stream;
}

OwnedStream::~OwnedStream() { driver().cuStreamDestroy(native(stream_)); }

bool is_default(Stream stream) { return stream == nullptr || native(stream) == CU_STREAM_LEGACY; }

bool is_per_thread(Stream stream) { return native(stream) == CU_STREAM_PER_THREAD; }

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
  // An event between a captured and an uncaptured stream would invalidate the capture.
  if (is_capturing(device, waiter) != is_capturing(device, producer)) return;
  const Event produced(device);
  produced.record(producer);
  produced.hold_back(waiter);
}

double time_seconds(int device, Stream stream, const std::function<void()>& enqueue) {
  const ContextScope scope(device);
  const Event start(device, true);
  const Event stop(device, true);
  start.record(stream);
  enqueue();
  stop.record(stream);
  return stop.seconds_since(start);
}

}  // namespace turnout::cuda
