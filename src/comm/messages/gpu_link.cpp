// A GPU tensor's message between two CPU ranks. Their threads send and receive in any order, while
// the program loads kernels and frees memory. Both wait for the whole GPU, so a kernel that waited
// for a peer could deadlock. Here none does: the hosts take turns, a ringful at a time.
#include <algorithm>

#include "base/fail.hpp"
#include "comm/messages/envelope.hpp"
#include "comm/messages/mailbox_state.hpp"
#include "runtime/memory.hpp"
#include "runtime/stream.hpp"

namespace turnout::comm {

detail::MailboxState::GpuLink detail::MailboxState::open_link(CommState& state,
                                                              const char* operation, int peer,
                                                              bool sends, Device device) const {
  Options options = state.options;
  options.device = device;
  options.max_sms = 16;  // What messages use. The collectives' buffers grow with it.
  options.cancelled = [health = state.health, cancelled = options.cancelled] {
    return health->has_failed() || (cancelled && cancelled());
  };
  UniqueId id = sends ? unique_id(options.network_interface) : UniqueId();
  const Tensor bytes(id.bytes.data(), DType::UInt8, {std::ssize(id.bytes)});
  run(state, operation, transfer_of({bytes, peer}, sends));
  Communicator comm(id, 2, sends ? 0 : 1, options);
  Mailboxes mailboxes = comm.mailboxes();
  return {std::move(comm), std::move(mailboxes)};
}

void detail::MailboxState::move_by_link(CommState& state, const char* operation,
                                        const Message& message, bool sends, Stream stream) {
  const Device device = message.tensor.device();
  std::optional<GpuLink>& link = lanes_[lane_of(message.peer, sends)].link;
  if (link && link->comm.device() != device) {
    fail(ErrorCode::InvalidArgument, operation, ": the tensor is on ", device,
         ", but earlier messages with rank ", message.peer, " were on ", link->comm.device());
  }
  if (cuda::is_capturing(device.index, stream))
    fail(ErrorCode::InvalidArgument, operation,
         ": a CPU rank waits for it, so a graph cannot capture it");

  // The envelope alone, whose send ends once the receiver has come for it.
  const Transfer whole = transfer_of(message, sends);
  Transfer meeting = whole;
  meeting.element_bytes = 0;
  run(state, operation, meeting);
  try {
    if (!link) link = open_link(state, operation, message.peer, sends, device);
    const Rings& rings = Access::inside(link->mailboxes)->rings_;
    for (u64 at = 0; at < whole.bytes(); at += rings.capacity()) {
      const auto bytes = static_cast<i64>(std::min(whole.bytes() - at, rings.capacity()));
      const Tensor part(whole.data + at, DType::UInt8, {bytes}, device);
      Transfer piece = transfer_of({part, sends ? 1 : 0}, sends);
      if (!sends) run(state, operation, meeting);
      rings.run(*Access::inside(link->comm), operation, {&piece, 1}, Rings::SendEnds::Buffered,
                stream);
      cuda::synchronize(device.index, stream);
      link->comm.check();
      if (sends) run(state, operation, meeting);
      run(state, operation, meeting);  // The rings are empty again.
    }
  } catch (const Error& error) {
    // The peer is in the middle of the message, so this fails the communicator.
    const int rank = state.topology.rank();
    state.health->report_error(error.code() == ErrorCode::Comm ? message.peer : rank,
                               concat("the GPU link from rank ", sends ? rank : message.peer,
                                      " to rank ", sends ? message.peer : rank,
                                      ", which it calls 0 and 1, has failed: ", error.what()));
    raise(state, operation);
  }
}

}  // namespace turnout::comm
