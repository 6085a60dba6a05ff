#include "gil.hpp"
#include "operands.hpp"
#include "ranks.hpp"

namespace turnout::python {
namespace {

using namespace nb::literals;

struct HeldMailboxes {
  std::shared_ptr<const comm::Mailboxes> mailboxes;
};

void send(const HeldMailboxes& self, TensorArg x, int peer, int tag) {
  const Operands operands({"send", "x"}, x, Use::Read, nb::none());
  waiting([&] { self.mailboxes->send(operands.first(), peer, tag); });
}

void receive(const HeldMailboxes& self, TensorArg out, int peer, int tag) {
  const Operands operands({"receive", "out"}, out, Use::Write, nb::none());
  operands.mark_written();
  waiting([&] { self.mailboxes->receive(operands.first(), peer, tag); });
}

}  // namespace

void bind_mailboxes(nb::module_& module, nb::class_<Rank>& communicator) {
  nb::class_<HeldMailboxes>(module, "Mailboxes", nb::is_final(),
                            R"(Messages between two CPU ranks, from Communicator.mailboxes.

They arrive in the order of their sends, and take no part in the order of
collectives. Each peer and direction may have a thread of its own.)")
      .def("send", send, "x"_a, "peer"_a, "tag"_a = 0,
           "Sends the contiguous tensor x, and returns once that rank has received it.")
      .def("receive", receive, "out"_a, "peer"_a, "tag"_a = 0,
           R"(Writes that rank's next message to the contiguous tensor out.

If its tag, dtype or number of elements differs, the communicator fails.)");
  communicator.def(
      "mailboxes",
      [](const Rank& self) {
        return HeldMailboxes{waiting([&] { return dropped_without_gil(self.comm->mailboxes()); })};
      },
      "Collective, on the CPU. Mailboxes, through which any rank sends to any other.");
}

}  // namespace turnout::python
