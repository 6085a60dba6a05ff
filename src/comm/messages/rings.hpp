#pragma once

#include <memory>
#include <optional>
#include <span>

#include "comm/device_comm_state.hpp"
#include "comm/kernels/message_params.hpp"
#include "runtime/kernel.hpp"

namespace turnout::comm {

[[nodiscard]] cuda::KernelSource message_source();

/// The buffers through which a rank's messages travel, and their launches.
class Rings {
 public:
  /// When a send ends.
  enum class SendEnds : u8 {
    Received,
    /// Once the message is in the receiver's ring. Across nodes it must still be received: if the
    /// sender had closed by then, the receiver's signal to it would fail.
    BufferedOnNode,
    Buffered,
  };

  /// Collective.
  Rings(detail::CommState& state, std::string_view operation);

  /// Runs checked transfers, which it reorders, on the CPU or in `stream`. On the CPU, the caller
  /// has their lanes to itself, and false means that the communicator has failed or closed.
  bool run(detail::CommState& state, const char* operation, std::span<Transfer> transfers,
           SendEnds ends, Stream stream) const;

  /// On the CPU: the tag of the peer's next message, if it has begun to arrive.
  [[nodiscard]] std::optional<int> next_tag(int peer) const;
  /// The largest message that the rings from one peer hold.
  [[nodiscard]] u64 capacity() const;

 private:
  bool launch(detail::CommState& state, const char* operation, std::span<Transfer> transfers,
              MessageParams& params, Stream stream) const;

  const cuda::Kernel* kernel_ = nullptr;
  std::shared_ptr<detail::Registration> shared_;
  std::shared_ptr<detail::Registration> net_buffer_;
  std::shared_ptr<detail::DeviceCommState> device_comm_;
  MessageParams params_ = {};
};

}  // namespace turnout::comm
