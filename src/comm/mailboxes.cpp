// Messages between two CPU ranks. Each rank has a ring of slots for each sender. The sender signals
// a slot that it has filled, and the receiver one that it has emptied.
#include <algorithm>
#include <cstring>
#include <mutex>
#include <vector>

#include "base/fail.hpp"
#include "comm/device_comm_state.hpp"
#include "comm/tensor_checks.hpp"
#include "comm/windows.hpp"

namespace turnout::comm {
namespace {

constexpr const char* kMailboxes = "mailboxes";
constexpr u64 kSlots = 4;
constexpr int kFilled = 0;
constexpr int kEmptied = 1;

/// At the start of each slot.
struct alignas(64) Envelope {
  i64 elements;
  int tag;
  DType dtype;

  bool operator==(const Envelope&) const = default;
  [[nodiscard]] u64 bytes() const { return elements * size_of(dtype); }
  [[nodiscard]] std::string text() const {
    return concat(elements, " elements of ", dtype, " with tag ", tag);
  }
};

/// One direction between this rank and a peer.
struct Lane {
  std::mutex mutex;
  u64 slots_used = 0;
};

}  // namespace

class detail::MailboxState {
 public:
  explicit MailboxState(const std::shared_ptr<CommState>& state)
      : state_(state),
        size_(state->topology.size()),
        slot_bytes_(round_up(u64{256 << 10} / size_, u64{16 << 10})),
        // Only a message to another node needs an outgoing ring.
        window_(allocate_window(*state, ring(state->topology.nodes() > 1 ? 2 * size_ : size_),
                                kMailboxes)),
        device_comm_(DeviceCommState::create(*state, {.barriers = 0, .signals = 2}, kMailboxes)),
        sends_(size_),
        receives_(size_) {}

  void send(const Tensor& x, int peer, int tag) {
    const std::shared_ptr<CommState> state = begin("send", "x", x, peer);
    const CommHandle& comm = device_comm_->handle();
    const WindowHandle& window = window_->handle;
    const Network network(comm);
    const Envelope envelope = {x.element_count(), tag, x.dtype()};
    Lane& lane = sends_[peer];
    const std::scoped_lock lock(lane.mutex);
    const bool sent = for_each_slot(lane, envelope, [&](u64 slot, u64 at, u64 bytes) {
      if (lane.slots_used > kSlots &&
          !network.wait_signal(Thread(), peer, kEmptied, lane.slots_used - kSlots))
        return false;
      const u64 to = ring(comm.rank) + slot;
      const u64 from = ring(size_ + peer) + slot;
      char* const place = comm.is_mapped(peer) ? window.peer(peer, to) : window.local(from);
      std::memcpy(place, &envelope, sizeof envelope);
      copy_bytes(Thread(), place + sizeof envelope, static_cast<const char*>(x.data()) + at, bytes);
      if (comm.is_mapped(peer)) return network.signal(Thread(), peer, kFilled);
      return network.put(Thread(), peer, window, to, window, from, sizeof envelope + bytes,
                         {kFilled});
    });
    // If this rank left before the last signal, the receiver could not deliver it.
    if (!sent || !network.wait_signal(Thread(), peer, kEmptied, lane.slots_used))
      raise(*state, "send");
  }

  void receive(const Tensor& out, int peer, int tag) {
    const std::shared_ptr<CommState> state = begin("receive", "out", out, peer);
    const Network network(device_comm_->handle());
    const Envelope expected = {out.element_count(), tag, out.dtype()};
    Lane& lane = receives_[peer];
    const std::scoped_lock lock(lane.mutex);
    const bool received = for_each_slot(lane, expected, [&](u64 slot, u64 at, u64 bytes) {
      if (!network.wait_signal(Thread(), peer, kFilled, lane.slots_used)) return false;
      const char* const place = window_->handle.local(ring(peer) + slot);
      Envelope envelope{};
      std::memcpy(&envelope, place, sizeof envelope);
      if (envelope != expected) {
        state->health->report_error(peer,
                                    concat("rank ", peer, " sent ", envelope.text(), ", but rank ",
                                           state->topology.rank(), " expected ", expected.text()));
        return false;
      }
      copy_bytes(Thread(), static_cast<char*>(out.data()) + at, place + sizeof envelope, bytes);
      return network.signal(Thread(), peer, kEmptied);
    });
    if (!received) raise(*state, "receive");
  }

 private:
  [[nodiscard]] u64 ring(int index) const { return index * kSlots * slot_bytes_; }

  [[noreturn]] static void fail_closed(const char* operation) {
    fail(ErrorCode::InvalidArgument, operation, ": the communicator is closed");
  }

  /// A close ends the waits too, and is no failure.
  [[noreturn]] static void raise(const CommState& state, const char* operation) {
    state.throw_failure(operation);
    fail_closed(operation);
  }

  [[nodiscard]] std::shared_ptr<CommState> begin(const char* operation, const char* name,
                                                 const Tensor& tensor, int peer) const {
    std::shared_ptr<CommState> state = state_.lock();
    if (!state || state->is_inherited()) fail_closed(operation);
    if (state->health->has_failed()) raise(*state, operation);
    check_tensor(operation, name, tensor, Device::cpu());
    check_rank(operation, "peer", peer, size_);
    return state;
  }

  /// Calls `step(offset in the ring, offset in the tensor, bytes)`, once even for no data.
  template <class Step>
  bool for_each_slot(Lane& lane, const Envelope& envelope, const Step& step) const {
    u64 at = 0;
    do {
      const u64 bytes = std::min(envelope.bytes() - at, slot_bytes_ - sizeof envelope);
      if (!step(lane.slots_used++ % kSlots * slot_bytes_, at, bytes)) return false;
      at += bytes;
    } while (at < envelope.bytes());
    return true;
  }

  std::weak_ptr<CommState> state_;
  int size_;
  u64 slot_bytes_;
  std::shared_ptr<Registration> window_;
  std::shared_ptr<DeviceCommState> device_comm_;
  std::vector<Lane> sends_;
  std::vector<Lane> receives_;
};

namespace {

detail::MailboxState& state_of(const std::shared_ptr<detail::MailboxState>& owned) {
  if (!owned) fail(ErrorCode::InvalidArgument, "these mailboxes belong to no communicator");
  return *owned;
}

}  // namespace

void Mailboxes::send(const Tensor& x, int peer, int tag) const {
  state_of(owned_).send(x, peer, tag);
}

void Mailboxes::receive(const Tensor& out, int peer, int tag) const {
  state_of(owned_).receive(out, peer, tag);
}

Mailboxes Communicator::mailboxes() {
  const auto lock = state().enter_set_up(kMailboxes);
  state().agree(kMailboxes, [&] {
    if (device().is_cuda())
      fail(ErrorCode::InvalidArgument, "the communicator is on ", device(),
           ", but must be on the CPU");
    return std::string();
  });
  return detail::Access::wrap<Mailboxes>(std::make_shared<detail::MailboxState>(owned_));
}

}  // namespace turnout::comm
