#pragma once

#include <functional>
#include <optional>
#include <string_view>
#include <thread>

#include "comm/comm_state.hpp"
#include "runtime/stream.hpp"

namespace turnout::comm {

/// Orders a GPU rank's communication kernels. They share buffers, so each runs after the previous
/// one, whichever stream that was on.
class LaunchOrder {
 public:
  /// Throws, alike on every rank, if the ranks that share a GPU could not all run at once.
  explicit LaunchOrder(detail::CommState& state);

  /// Who launches a kernel for the call.
  enum class Among : u8 { AllRanks, SomeRanks };

  void enqueue(std::string_view operation, Stream stream, const std::function<void(Stream)>& launch,
               Among among = Among::AllRanks);
  /// Waits for all that was queued outside graphs.
  void finish() const;

 private:
  detail::CommState& state_;
  int device_;
  cuda::Event last_;
  std::optional<Stream> last_stream_;
  std::thread::id last_thread_;
  // For a thread that shares its GPU with others.
  std::optional<cuda::OwnedStream> own_stream_;
  std::vector<int> sharers_;
};

}  // namespace turnout::comm
