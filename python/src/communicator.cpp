#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <cstring>
#include <optional>
#include <string>
#include <vector>

#include "arguments.hpp"
#include "comm/capabilities.hpp"
#include "comm/comm_state.hpp"
#include "comm/kernels/sources.hpp"
#include "gil.hpp"
#include "ranks.hpp"
#include "turnout/system.hpp"

namespace turnout::python {
namespace {

using namespace nb::literals;
using comm::Communicator;
using comm::Team;
using OptionalText = std::optional<std::string>;
using AllGatherArg = nb::typed<nb::callable, Returns<"collections.abc.Sequence[bytes]">(nb::bytes)>;

comm::Options options_of(Device device, double timeout, std::size_t heap_bytes,
                         const OptionalText& node_id, const OptionalText& network_interface) {
  return {
      device, timeout,          heap_bytes, node_id.value_or(""), network_interface.value_or(""),
      0,      signal_has_raised};
}

template <class Create>
Rank rank_from(const Create& create) {
  return {waiting([&] { return dropped_without_gil(create()); })};
}

void join_by_id(Rank* self, Arg<"_Bytes"> uid, int size, int rank, DeviceArg device, double timeout,
                std::size_t heap_bytes, const OptionalText& node_id,
                const OptionalText& network_interface) {
  comm::UniqueId id;
  if (PyObject_CheckBuffer(uid.ptr()) == 0)
    raise(PyExc_TypeError, "Communicator: uid is a ", name_of_type(uid),
          ", but must be bytes from unique_id()");
  const nb::bytes bytes(checked(PyBytes_FromObject(uid.ptr())));
  if (bytes.size() != id.bytes.size())
    raise(PyExc_ValueError, "Communicator: uid has ", bytes.size(),
          " bytes, but unique_id() gives ", id.bytes.size());
  std::memcpy(id.bytes.data(), bytes.data(), bytes.size());
  const auto options =
      options_of(parse_device(device), timeout, heap_bytes, node_id, network_interface);
  new (self) Rank(rank_from([&] { return Communicator(id, size, rank, options); }));
}

Rank join_by_all_gather(const AllGatherArg& function, int size, int rank, DeviceArg device,
                        double timeout, std::size_t heap_bytes, const OptionalText& node_id,
                        const OptionalText& network_interface) {
  const auto all_gather = [&](const void* own, void* all, std::size_t bytes) {
    const nb::gil_scoped_acquire gil;
    const nb::bytes gathered(nb::bytes("").attr("join")(function(nb::bytes(own, bytes))));
    if (gathered.size() != bytes * size) {
      raise(PyExc_ValueError, "Communicator: all_gather returned ", gathered.size(),
            " bytes in all, but ", size, " ranks give ", bytes, " each");
    }
    std::memcpy(all, gathered.data(), gathered.size());
  };
  const auto options =
      options_of(parse_device(device), timeout, heap_bytes, node_id, network_interface);
  return rank_from([&] { return Communicator(all_gather, size, rank, options); });
}

Rank join_by_environment(DeviceArg device, double timeout, std::size_t heap_bytes,
                         const OptionalText& node_id, const OptionalText& network_interface) {
  Device place = parse_device(device);
  if (nb::str(device).equal(nb::str("cuda")))
    place.index = comm::launch_info().local_rank % std::max(gpu_count(), 1);
  const auto options = options_of(place, timeout, heap_bytes, node_id, network_interface);
  return rank_from([&] { return Communicator::from_environment(options); });
}

std::optional<Rank> split_rank(const Rank& self, std::optional<int> color, int key) {
  auto part = waiting([&] { return self.comm->split(color.value_or(-1), key); });
  if (!part) return std::nullopt;
  return Rank{dropped_without_gil(std::move(*part))};
}

void close_rank(const Rank& self) {
  without_gil([&] { self.comm->close(); });
}

ReturnsDict capabilities_of(DeviceArg device) {
  const comm::Capabilities found = comm::capabilities(parse_device(device));
  nb::dict result;
  result["virtual_memory"] = found.virtual_memory;
  result["descriptor_handles"] = found.descriptor_handles;
  result["fabric_handles"] = found.fabric_handles;
  result["multicast"] = found.multicast;
  result["peers"] = found.peers;
  return result;
}

/// Each rank's `own`, however long a live one takes to bring it.
std::vector<std::string> gather_after_loading(const Rank& self, const std::string& operation,
                                              const std::string& own) {
  std::vector<std::string> all;
  all.reserve(self.comm->size());
  waiting([&] {
    comm::detail::CommState& comm_state = *comm::detail::Access::inside(*self.comm);
    const auto lock = comm_state.enter_set_up(operation, comm::WaitPolicy::WhileAlive);
    for (comm::ControlPlane::Message& message :
         comm_state.agree_after_loading(operation, [&] { return own; }))
      all.push_back(std::move(message.bytes));
  });
  return all;
}

bool can_form_a_node(const std::vector<std::string>& devices) {
  std::vector<int> gpus;
  for (const std::string& name : devices) {
    if (const Device device = Device::parse(name); device.is_cuda()) gpus.push_back(device.index);
  }
  cuda::SharingProbe* const probe = gpus.empty() ? nullptr : cuda::sharing_probe();
  return probe == nullptr || comm::can_form_a_node(gpus, *probe);
}

const char* header_text() {
  const auto files = comm::sources();
  return std::ranges::find(files, std::string_view("turnout/comm.hpp"), &SourceFile::path)->text;
}

}  // namespace

void bind_comm(nb::module_& module) {
  const comm::Options defaults;
  const auto device = "device"_a = "cpu";
  const auto timeout = "timeout"_a = defaults.timeout;
  const auto heap_bytes = "heap_bytes"_a = defaults.heap_bytes;
  const auto node_id = "node_id"_a = nb::none();
  const auto network_interface = "network_interface"_a = nb::none();
  const auto local = [](const Rank& self) { return self.comm->team(Team::Kind::Local); };
  nb::class_<Rank> communicator(
      module, "Communicator", nb::is_final(), nb::is_weak_referenceable(),
      R"(One rank of a group of threads or processes, on the CPU or on GPUs.

All ranks make the calls marked collective in the same order. If a rank is late,
dies or disagrees, the others raise CommError. A with block closes it.

>>> import concurrent.futures, numpy as np, turnout as tn
>>> uid = tn.comm.unique_id(network_interface="lo")
>>> def work(rank):
...     with tn.comm.Communicator(uid, 2, rank, network_interface="lo") as comm:
...         return comm.all_reduce(np.full(2, rank + 1, np.int32)).tolist()
>>> with concurrent.futures.ThreadPoolExecutor(2) as pool:
...     list(pool.map(work, range(2)))
[[3, 3], [3, 3]])");
  communicator
      .def("__init__", join_by_id, "uid"_a.none(), "world_size"_a, "rank"_a, device, timeout,
           nb::kw_only(), heap_bytes, node_id, network_interface,
           R"(Joins as rank, from 0 to world_size - 1, and returns once all have joined.

uid: the bytes from one call of unique_id(), the same on every rank.
device: "cpu" or "cuda:N", where this rank's tensors are.
timeout: the seconds that any one wait may take.
heap_bytes: the addresses to reserve. Only what is allocated takes memory.
node_id: ranks with the same one share memory. By default TURNOUT_NODE_ID, or
    else the host's identity.
network_interface: the one for sockets. By default TURNOUT_SOCKET_IFNAME.)")
      .def_static("from_all_gather", join_by_all_gather, "all_gather"_a, "world_size"_a, "rank"_a,
                  device, timeout, nb::kw_only(), heap_bytes, node_id, network_interface,
                  R"(Joins through your own all-gather, such as MPI's, in place of a uid.

all_gather takes this rank's bytes, and returns every rank's in order of rank.
The other arguments are the constructor's.)")
      .def_static("from_environment", join_by_environment, device, timeout, nb::kw_only(),
                  heap_bytes, node_id, network_interface,
                  R"(Joins the processes that torchrun, mpirun or srun started.

The device "cuda" is the GPU of this process's local rank. On several hosts,
TURNOUT_SECRET must be set. The other arguments are the constructor's.)")
      .def("split", split_rank, "color"_a.none(), "key"_a = 0,
           R"(Collective. A new Communicator of the ranks that pass the same color.

They are numbered in order of key, and then of rank. A color of None joins no
group, and returns None.)")
      .def_prop_ro(
          "rank", [](const Rank& self) { return self.comm->rank(); },
          "This rank's number, from 0 to world_size - 1.")
      .def_prop_ro(
          "world_size", [](const Rank& self) { return self.comm->size(); }, "The number of ranks.")
      .def_prop_ro(
          "local_rank", [local](const Rank& self) { return local(self).index; },
          "This rank's number among those of its node.")
      .def_prop_ro(
          "local_size", [local](const Rank& self) { return local(self).size; },
          "The number of ranks on this node.")
      .def_prop_ro(
          "node", [](const Rank& self) { return self.comm->node(); },
          "The number of this rank's node, from 0 to nodes - 1.")
      .def_prop_ro(
          "nodes", [](const Rank& self) { return self.comm->nodes(); },
          "The number of nodes. The ranks of one node share memory.")
      .def_prop_ro(
          "device", [](const Rank& self) { return to_string(self.comm->device()); },
          "Where this rank's tensors are: 'cpu' or 'cuda:N'.")
      .def_prop_ro(
          "sm_budget", [](const Rank& self) { return self.comm->sm_budget(); },
          "This rank's share of its GPU's SMs: the most blocks that may wait for peers.")
      .def(
          "barrier", [](const Rank& self) { waiting([&] { self.comm->barrier(); }); },
          "Collective. The host waits for this rank's collectives, and then for the other ranks.")
      .def(
          "check", [](const Rank& self) { without_gil([&] { self.comm->check(); }); },
          R"(Raises CommError if the communicator has failed so far.

A GPU call returns before it runs, so synchronize and then call this before you
trust a last result.)")
      .def(
          "abort", [](const Rank& self) { self.comm->abort(); },
          "Fails the communicator, which ends every wait on every rank. Any thread may call it.")
      .def("close", close_rank, "Waits for this rank's work, and leaves. It never raises.")
      .def(
          "__enter__", [](nb::handle self)->Arg<"Communicator"> { return self; },
          "Returns the communicator itself.")
      .def(
          "__exit__", [](const Rank& self, const nb::args& /*exception*/) { close_rank(self); },
          "Closes the communicator.")
      .def("__repr__", [](const Rank& self) {
        return nb::str("Communicator(rank={}, world_size={}, device={})")
            .format(self.comm->rank(), self.comm->size(), to_string(self.comm->device()));
      });
  bind_windows(module, communicator);
  bind_mailboxes(module, communicator);
  bind_collectives(communicator);
  mark_collective(communicator,
                  {"split", "barrier", "allocate_window", "register_window", "connect",
                   "device_communicator", "all_reduce", "all_gather", "reduce_scatter",
                   "all_to_all", "broadcast", "reduce", "all_to_all_uneven", "mailboxes"});

  module.def(
      "unique_id",
      [](const OptionalText& name) {
        const comm::UniqueId id = comm::unique_id(name.value_or(""));
        return nb::bytes(id.bytes.data(), id.bytes.size());
      },
      nb::kw_only(), network_interface,
      R"(The bytes by which the ranks of a new Communicator find each other.

Call it once, on rank 0's host, and pass the result to every rank by any means.
network_interface is the one to listen on, such as "lo" for a single host.)");
  module.def("capabilities", capabilities_of, "device"_a = "cuda",
             R"(What a device offers for sharing memory. A missing feature or driver is False.

The keys virtual_memory, descriptor_handles, fabric_handles and multicast are
booleans, and peers lists the other GPUs whose memory it can reach.)");
  module.def(
      "is_mem_mapped", [](Arg<"int"> address) { return comm::is_mem_mapped(to_pointer(address)); },
      "address"_a, "Whether cuMemMap mapped this address. It takes any address, on any machine.");
  module.def("header", header_text,
             "The text of turnout/comm.hpp, the device API, to compile your own kernels with.");
  module.def("refuse_call", refuse_call, "comm"_a, "error"_a);
  module.def("gather_after_loading", gather_after_loading, "comm"_a, "operation"_a, "own"_a);
  module.def("can_form_a_node", can_form_a_node, "devices"_a);
}

}  // namespace turnout::python
