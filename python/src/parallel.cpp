#include "parallel.hpp"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/vector.h>

#include "arguments.hpp"
#include "call.hpp"
#include "gil.hpp"
#include "moe/calls.hpp"
#include "moe/parallel/parallel_data.hpp"
#include "moe_options.hpp"
#include "ranks.hpp"

namespace turnout::python {
namespace {

using namespace nb::literals;
using TokenCount = std::optional<std::int64_t>;

void make_parallel_layer(
    HeldLayer* self, TensorArg router, WeightArg gate_up, WeightArg down, int top_k,
    Arg<"Communicator"> comm, std::int64_t max_tokens, const Placement& placement, DTypeArg dtype,
    Arg<"Routing | _RoutingKind"> routing, Arg<"Activation | _ActivationKind"> activation,
    Arg<"dict[str, _Tensor | None]"> biases,
    Arg<"tuple[Weight, Weight] | tuple[Weight, Weight, _Tensor | None]"> shared, StreamArg stream) {
  constexpr std::string_view kName = "ParallelMoE";
  const LayerParts parts(kName, router, gate_up, down, top_k, routing, activation, biases, shared,
                         stream);
  comm::Communicator& communicator = communicator_of(comm, {kName, "comm"});
  const ParallelOptions parallel = parallel_options(max_tokens, placement, dtype, {kName, "dtype"});
  new (self) HeldLayer{interruptibly([&] {
                         return dropped_without_gil(ParallelMoE(
                             parts.router, parts.gate_up, parts.down, parts.options, parts.extras,
                             communicator, parallel, parts.operands.stream()));
                       }),
                       nb::borrow(comm)};
}

ReturnsLike call_parallel(const HeldLayer& self, LikeArg x, TensorArg out, StreamArg stream,
                          TensorArg workspace, TokenCount total_tokens, int activation_bits) {
  Call call("ParallelMoE", x, stream);
  const Result y = call.output(out, call.x().dtype(), self.layer->hidden_size());
  heeding_signals([&] {
    call.request(workspace, {activation_bits}, [&](const ops::Request& request) {
      return ops::moe(*self.layer, call.x(), y.tensor, request, total_tokens.value_or(0));
    });
  });
  return call.finish(y);
}

ReturnsLike call_parallel_experts(const HeldLayer& self, LikeArg x, TensorArg ids,
                                  TensorArg weights, TensorArg out, StreamArg stream,
                                  TensorArg workspace, TokenCount total_tokens,
                                  int activation_bits) {
  Call call("ParallelMoE.experts", x, stream);
  const Tensor id_tensor = call.input("ids", ids);
  const Tensor weight_tensor = call.input("weights", weights);
  const Result y = call.output(out, call.x().dtype(), self.layer->hidden_size());
  heeding_signals([&] {
    call.request(workspace, {activation_bits}, [&](const ops::Request& request) {
      return ops::experts(*self.layer, call.x(), id_tensor, weight_tensor, y.tensor, request,
                          total_tokens.value_or(0));
    });
  });
  return call.finish(y);
}

ReturnsLike partial_sums(const Experts& experts, LikeArg x, TensorArg ids, TensorArg weights,
                         int activation_bits) {
  const nb::handle none = Py_None;
  return call_experts(experts, x, ids, weights, none, none, none, none, {activation_bits}, true);
}

nb::str parallel_repr(const HeldLayer& self) {
  const ParallelMoE& layer = *self.layer;
  return nb::str(
             "ParallelMoE({} of {} experts, hidden_size={}, top_k={}, max_tokens={}, device={})")
      .format(layer.local_experts().size(), layer.num_experts(), layer.hidden_size(),
              layer.options().top_k, layer.max_tokens(), to_string(layer.device()));
}

}  // namespace

ParallelOptions parallel_options(std::int64_t max_tokens, const Placement& placement,
                                 DTypeArg dtype, Name name) {
  if (placement && placement->empty())
    raise(PyExc_ValueError, name.operation,
          ": placement is empty, but must give each expert's rank");
  return {max_tokens, placement.value_or(std::vector<int>()), parse_dtype(dtype, name)};
}

comm::Communicator& communicator_of(Arg<"Communicator"> comm, Name name) {
  return *instance<Rank>(comm, name, "comm.Communicator").comm;
}

void bind_parallel(nb::module_& module) {
  const auto out = "out"_a = nb::none();
  const auto stream = "stream"_a = nb::none();
  const auto workspace = "workspace"_a = nb::none();
  const auto total_tokens = "total_tokens"_a = nb::none();
  const auto activation_bits = activation_bits_keyword();
  const auto property = [](auto member) {
    return [member](const HeldLayer& self) { return ((*self.layer).*member)(); };
  };
  nb::class_<HeldLayer>(
      module, "ParallelMoE", nb::is_final(), nb::is_weak_referenceable(),
      R"(One rank's part of an MoE layer: the whole router, and some of the experts.

Every rank makes it and calls it, each with its own tokens.

    own = experts_of(comm.rank, comm.world_size, len(router))
    layer = ParallelMoE(router, quantize(gate_up[own], "w8"), quantize(down[own], "w8"), 2, comm=comm)
    y = layer(x))")
      .def(
          "__init__", make_parallel_layer, "router"_a.none(), "gate_up"_a.none(), "down"_a.none(),
          "top_k"_a, nb::kw_only(), "comm"_a.none(), "max_tokens"_a = ParallelOptions().max_tokens,
          "placement"_a = nb::none(), "dtype"_a = "bfloat16", "routing"_a = nb::none(),
          "activation"_a = nb::none(), "biases"_a = nb::none(), "shared"_a = nb::none(), stream,
          R"(Collective. As MoE, but gate_up, down and their biases are those of this rank's experts.

max_tokens is the most that one rank brings to a call. placement lists each expert's rank; by default
the ranks take consecutive shares. dtype is that of the activations to prepare kernels for.)")
      .def("__call__", call_parallel, "x"_a.none(), nb::kw_only(), out, stream, workspace,
           total_tokens, activation_bits,
           "Collective. The whole layer, from this rank's x [..., H] to [..., H].\n\ntotal_tokens "
           "is about how many all the ranks bring, and affects only speed and rounding. "
           "activation_bits is as for MoE, and the same on every rank.")
      .def("experts", call_parallel_experts, "x"_a.none(), "ids"_a.none(), "weights"_a.none(),
           nb::kw_only(), out, stream, workspace, total_tokens, activation_bits,
           "Collective. The routed experts alone, for global ids and float weights [..., top_k].")
      .def(
          "route",
          [](const HeldLayer& self, LikeArg x, TensorArg given, StreamArg on, TensorArg memory) {
            const Router& router = detail::ParallelData::of(*self.layer).share().router();
            return route_with("ParallelMoE.route", router, x, given, on, memory);
          },
          "x"_a.none(), nb::kw_only(), out, stream, workspace,
          "As MoE's. It involves no other rank.")
      .def(
          "prepare",
          [](const HeldLayer& self, DTypeArg dtype, int bits) {
            const DType type = parse_dtype(dtype, {"ParallelMoE.prepare", "dtype"});
            interruptibly([&] { self.layer->prepare(type, {bits}); });
          },
          "dtype"_a, nb::kw_only(), activation_bits,
          "Collective. Compiles and loads the kernels for another dtype, or for 8 bits.")
      .def(
          "expert_counts",
          [](const HeldLayer& self, bool reset) {
            return waiting([&] { return self.layer->expert_counts(reset); });
          },
          nb::kw_only(), "reset"_a = false,
          "For each of the layer's experts, the tokens that it has had on this rank.")
      .def(
          "workspace_bytes",
          [](const HeldLayer& self, int bits) { return self.layer->workspace_bytes({bits}); },
          nb::kw_only(), activation_bits, "Enough workspace for any call.")
      .def_prop_ro("local_experts", property(&ParallelMoE::local_experts),
                   "The ids of this rank's experts, in the order of its weights.")
      .def_prop_ro("num_experts", property(&ParallelMoE::num_experts), "E, over all ranks.")
      .def_prop_ro("hidden_size", property(&ParallelMoE::hidden_size), "H, the width of a token.")
      .def_prop_ro("intermediate_size", property(&ParallelMoE::intermediate_size),
                   "I, the width of an expert.")
      .def_prop_ro("max_tokens", property(&ParallelMoE::max_tokens),
                   "The most tokens that one rank may bring to a call.")
      .def_prop_ro("nbytes", property(&ParallelMoE::nbytes),
                   "The memory that this rank's weights hold.")
      .def_prop_ro(
          "top_k", [](const HeldLayer& self) { return self.layer->options().top_k; },
          "The experts that each token gets.")
      .def_prop_ro(
          "routing", [](const HeldLayer& self) { return self.layer->options().routing; },
          "The Routing by which it chooses experts.")
      .def_prop_ro(
          "activation", [](const HeldLayer& self) { return self.layer->options().activation; },
          "The Activation between an expert's two products.")
      .def_prop_ro(
          "device", [](const HeldLayer& self) { return to_string(self.layer->device()); },
          "Where this rank's weights are.")
      .def("__repr__", parallel_repr);
  mark_collective(module.attr("ParallelMoE"), {"__init__", "__call__", "experts", "prepare"});
  mark_collective(module.attr("Checkpoint"), {"moe"});

  module.def("partial_sums", partial_sums, "experts"_a, "x"_a, "ids"_a, "weights"_a,
             activation_bits);
  module.def(
      "experts_of",
      [](int rank, int size, std::int64_t experts, const Placement& placement) {
        return experts_of(rank, size, experts, placement.value_or(std::vector<int>()));
      },
      "rank"_a, "world_size"_a, "num_experts"_a, "placement"_a = nb::none(),
      "The experts that a rank holds, in the order of their local ids.");
  module.def(
      "unfuse",
      [](const HeldLayer& self) {
        without_gil([&] { detail::ParallelData::of(*self.layer).unfuse(); });
      },
      "layer"_a);
}

}  // namespace turnout::python
