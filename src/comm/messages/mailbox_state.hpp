// The state of Mailboxes.
#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <vector>

#include "comm/messages/rings.hpp"

namespace turnout::comm {

class detail::MailboxState {
 public:
  /// Collective.
  MailboxState(const std::shared_ptr<CommState>& state, std::string_view operation);

  void exchange(const char* operation, std::span<const Message> sends,
                std::span<const Message> receives, Stream stream);
  /// Returns the sender.
  int receive_from_any(Message message, Stream stream);

 private:
  /// A GPU communicator of a message's two CPU ranks. The sender is its rank 0.
  struct GpuLink {
    Communicator comm;
    Mailboxes mailboxes;
  };
  struct Lane {
    std::mutex mutex;
    std::optional<GpuLink> link;
  };

  [[nodiscard]] std::shared_ptr<CommState> begin(const char* operation) const;
  /// On the CPU, with the transfers' lanes locked. Throws if they fail.
  void run(CommState& state, const char* operation, std::span<Transfer> transfers) const;
  void run(CommState& state, const char* operation, Transfer transfer) const {
    run(state, operation, {&transfer, 1});
  }
  [[noreturn]] static void raise(const CommState& state, const char* operation);

  // gpu_link.cpp: the GPU tensors of CPU ranks.
  void move_by_link(CommState& state, const char* operation, const Message& message, bool sends,
                    Stream stream);
  [[nodiscard]] GpuLink open_link(CommState& state, const char* operation, int peer, bool sends,
                                  Device device) const;

  std::weak_ptr<CommState> state_;
  Rings rings_;
  std::vector<Lane> lanes_;
  /// A receive from any rank looks at the next one first, so that no sender starves.
  std::atomic<int> last_sender_ = -1;
};

}  // namespace turnout::comm
