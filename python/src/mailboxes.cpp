#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/vector.h>

#include <optional>
#include <utility>
#include <vector>

#include "gil.hpp"
#include "operands.hpp"
#include "ranks.hpp"

namespace turnout::python {
namespace {

using namespace nb::literals;

struct HeldMailboxes {
  std::shared_ptr<const comm::Mailboxes> mailboxes;
};

/// Tensors, each with its peer.
using Ends = std::vector<std::pair<Returns<"_Tensor">, int>>;

template <class Run>
void run_messages(const Operands& operands, const Run& run) {
  operands.mark_written();
  waiting([&] {
    run(Context{operands.stream()});
    operands.hand_back();
  });
}

void send(const HeldMailboxes& self, TensorArg x, int peer, int tag, StreamArg stream) {
  const Operands operands({"send", "x"}, x, Use::Read, stream);
  run_messages(operands, [&](const Context& context) {
    self.mailboxes->send(operands.first(), peer, tag, context);
  });
}

int receive(const HeldMailboxes& self, TensorArg out, std::optional<int> peer, int tag,
            StreamArg stream) {
  const Operands operands({"receive", "out"}, out, Use::Write, stream);
  run_messages(operands, [&](const Context& context) {
    if (peer) return self.mailboxes->receive(operands.first(), *peer, tag, context);
    peer = self.mailboxes->receive_from_any(operands.first(), tag, context);
  });
  return *peer;
}

void exchange(const HeldMailboxes& self, const Ends& sends, const Ends& receives, int tag,
              StreamArg stream) {
  std::optional<Operands> operands;
  const auto messages_of = [&](const char* name, const Ends& ends, Use use) {
    std::vector<comm::Message> messages;
    for (const auto& [tensor, peer] : ends) {
      messages.push_back(
          {operands ? operands->add(name, tensor, use)
                    : operands.emplace(Name{"exchange", name}, tensor, use, stream).first(),
           peer, tag});
    }
    return messages;
  };
  const std::vector<comm::Message> sent = messages_of("sends", sends, Use::Read);
  const std::vector<comm::Message> received = messages_of("receives", receives, Use::Write);
  if (!operands) return;
  run_messages(*operands,
               [&](const Context& context) { self.mailboxes->exchange(sent, received, context); });
}

}  // namespace

void bind_mailboxes(nb::module_& module, nb::class_<Rank>& communicator) {
  const auto stream = "stream"_a = nb::none();
  nb::class_<HeldMailboxes>(module, "Mailboxes", nb::is_final(),
                            R"(Messages between two ranks, from Communicator.mailboxes.

They arrive in the order of their sends. If a message's tag, dtype or number of
elements is not the receiver's, the communicator fails.

On a GPU, a call is queued on the stream, after the communicator's earlier
calls. On the CPU it returns once its messages have been received, and each peer
and direction may have a thread of its own. CPU ranks can send and receive GPU
tensors too, which do not pass through the host.)")
      .def("send", send, "x"_a, "peer"_a, "tag"_a = 0, nb::kw_only(), stream,
           "Sends the contiguous tensor x to that rank.")
      .def("receive", receive, "out"_a, "peer"_a.none(), "tag"_a = 0, nb::kw_only(), stream,
           R"(Writes that rank's next message to the contiguous tensor out, and returns the rank.

On the CPU, a peer of None stands for any rank whose next message has this tag.)")
      .def("exchange", exchange, "sends"_a, "receives"_a, "tag"_a = 0, nb::kw_only(), stream,
           R"(Sends and receives all at once, so that no message waits for another.

Both are lists of (tensor, peer). What is received may overlap no other message.

    mailboxes.exchange([(x, (rank + 1) % size)], [(out, (rank - 1) % size)]))");
  communicator.def(
      "mailboxes",
      [](const Rank& self) {
        return HeldMailboxes{waiting([&] { return dropped_without_gil(self.comm->mailboxes()); })};
      },
      "Collective. Mailboxes, through which any rank sends to any other.");
}

}  // namespace turnout::python
