// The public calls for messages, and the checks of their arguments.
#include <algorithm>
#include <functional>

#include "base/fail.hpp"
#include "comm/messages/envelope.hpp"
#include "comm/messages/mailbox_state.hpp"
#include "comm/tensor_checks.hpp"

namespace turnout::comm {
namespace {

using detail::MailboxState;

[[noreturn]] void fail_closed(const char* operation) {
  fail(ErrorCode::InvalidArgument, operation, ": the communicator is closed");
}

bool takes_link(const detail::CommState& state, const Message& message) {
  return !state.options.device.is_cuda() && message.tensor.device().is_cuda();
}

/// Nothing may be received into what another message of the batch reads or writes.
void check_apart(const char* operation, std::vector<Transfer> transfers) {
  std::erase_if(transfers, [](const Transfer& transfer) { return transfer.bytes() == 0; });
  std::ranges::sort(transfers, {}, &Transfer::data);
  const char* end = nullptr;
  const char* written_end = nullptr;
  for (const Transfer& transfer : transfers) {
    if (std::less()(static_cast<const char*>(transfer.data), transfer.sends ? written_end : end)) {
      fail(ErrorCode::InvalidArgument, operation, ": the message ", transfer.sends ? "to" : "from",
           " rank ", transfer.peer, " overlaps another, and one of the two is written");
    }
    const char* const own_end = transfer.data + transfer.bytes();
    end = std::max(end, own_end, std::less());
    if (!transfer.sends) written_end = std::max(written_end, own_end, std::less());
  }
}

/// Whom a wait for any rank is held against: a dead peer, or else one that could still send.
int awaited_peer(Health& health, int rank, int size) {
  int awaited = (rank + 1) % size;
  for (int peer = 0; peer < size; ++peer) {
    if (health.is_gone(peer) && health.is_dead(peer)) return peer;
    if (peer != rank && health.is_gone(awaited)) awaited = peer;
  }
  return awaited;
}

MailboxState& state_of(const std::shared_ptr<MailboxState>& owned) {
  if (!owned) fail(ErrorCode::InvalidArgument, "these mailboxes belong to no communicator");
  return *owned;
}

}  // namespace

MailboxState::MailboxState(const std::shared_ptr<CommState>& state, std::string_view operation)
    : state_(state),
      rings_(*state, operation),
      lanes_(2 * static_cast<std::size_t>(state->topology.size())) {}

/// A close ends the waits too, and is no failure.
void MailboxState::raise(const CommState& state, const char* operation) {
  state.throw_failure(operation);
  fail_closed(operation);
}

std::shared_ptr<detail::CommState> MailboxState::begin(const char* operation) const {
  std::shared_ptr<CommState> state = state_.lock();
  if (!state || state->is_inherited()) fail_closed(operation);
  if (state->health->has_failed()) raise(*state, operation);
  return state;
}

void MailboxState::run(CommState& state, const char* operation,
                       std::span<Transfer> transfers) const {
  if (!rings_.run(state, operation, transfers, Rings::SendEnds::Received, nullptr))
    raise(state, operation);
}

void MailboxState::exchange(const char* operation, std::span<const Message> sends,
                            std::span<const Message> receives, Stream stream) {
  const std::shared_ptr<CommState> state = begin(operation);
  const Device device = state->options.device;
  const bool is_one = sends.size() + receives.size() == 1;
  std::vector<Transfer> transfers;
  for (const bool sending : {true, false}) {
    for (const Message& message : sending ? sends : receives) {
      const bool by_link = is_one && takes_link(*state, message);
      check_tensor(operation, sending ? "x" : "out", message.tensor,
                   by_link ? message.tensor.device() : device);
      check_rank(operation, "peer", message.peer, state->topology.size());
      if (by_link) {
        const std::scoped_lock lock(lanes_[lane_of(message.peer, sending)].mutex);
        return move_by_link(*state, operation, message, sending, stream);
      }
      transfers.push_back(transfer_of(message, sending));
    }
  }
  if (!is_one) check_apart(operation, transfers);
  if (device.is_cuda()) {
    const auto lock = state->enter(operation);
    rings_.run(*state, operation, transfers, Rings::SendEnds::BufferedOnNode, stream);
    return;
  }
  // In the order of the lanes, so that two threads cannot each hold what the other needs.
  std::ranges::stable_sort(transfers, {}, &Transfer::lane);
  std::vector<std::unique_lock<std::mutex>> locks;
  for (const Transfer& transfer : transfers) {
    std::mutex& mutex = lanes_[transfer.lane()].mutex;
    if (locks.empty() || locks.back().mutex() != &mutex) locks.emplace_back(mutex);
  }
  run(*state, operation, transfers);
}

int MailboxState::receive_from_any(Message message, Stream stream) {
  const char* const operation = "receive";
  const std::shared_ptr<CommState> state = begin(operation);
  if (state->options.device.is_cuda()) {
    fail(ErrorCode::InvalidArgument, operation, ": the communicator is on ", state->options.device,
         ", but only a CPU rank can receive from any rank");
  }
  check_tensor(operation, "out", message.tensor, message.tensor.device());
  const int size = state->topology.size();
  Health& health = *state->health;
  const int last = last_sender_;
  std::unique_lock<std::mutex> lock;
  const auto poll = [&](Failure& wait) {
    // Chosen before the lanes are read: a message may arrive just before its sender leaves.
    wait.peer = awaited_peer(health, state->topology.rank(), size);
    for (int nth = 1; nth <= size; ++nth) {
      message.peer = (last + nth) % size;
      // A lane that is locked has a receive of its own, which comes first.
      lock = std::unique_lock(lanes_[lane_of(message.peer, false)].mutex, std::try_to_lock);
      if (lock && rings_.next_tag(message.peer) == message.tag) return true;
    }
    lock = {};
    return false;
  };
  if (!await(health.watchdog(), 0, {Cause::None, Phase::Message, 0, 1}, poll))
    raise(*state, operation);
  last_sender_ = message.peer;
  if (takes_link(*state, message)) {
    move_by_link(*state, operation, message, false, stream);
  } else {
    run(*state, operation, transfer_of(message, false));
  }
  return message.peer;
}

void Mailboxes::send(const Tensor& x, int peer, int tag, const Context& context) const {
  const Message message = {x, peer, tag};
  state_of(owned_).exchange("send", {&message, 1}, {}, context.stream);
}

void Mailboxes::receive(const Tensor& out, int peer, int tag, const Context& context) const {
  const Message message = {out, peer, tag};
  state_of(owned_).exchange("receive", {}, {&message, 1}, context.stream);
}

int Mailboxes::receive_from_any(const Tensor& out, int tag, const Context& context) const {
  return state_of(owned_).receive_from_any({out, kNone, tag}, context.stream);
}

void Mailboxes::exchange(std::span<const Message> sends, std::span<const Message> receives,
                         const Context& context) const {
  state_of(owned_).exchange("exchange", sends, receives, context.stream);
}

Mailboxes Communicator::mailboxes() {
  const auto lock = state().enter_set_up("mailboxes");
  return detail::Access::wrap<Mailboxes>(std::make_shared<MailboxState>(owned_, "mailboxes"));
}

}  // namespace turnout::comm
