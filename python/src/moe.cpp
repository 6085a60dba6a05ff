#include "turnout/moe.hpp"

#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>

#include <cstdint>
#include <string>
#include <string_view>

#include "arguments.hpp"
#include "bindings.hpp"
#include "call.hpp"
#include "ops/operators.hpp"

namespace turnout::python {
namespace {

using namespace nb::literals;

constexpr const char* kSoftmaxTopK = "softmax_topk";
constexpr const char* kTopKSoftmax = "topk_softmax";

const char* kind_name(const Routing& routing) {
  return routing.kind == Routing::Kind::SoftmaxTopK ? kSoftmaxTopK : kTopKSoftmax;
}

Routing::Kind parse_kind(std::string_view kind) {
  if (kind == kSoftmaxTopK) return Routing::Kind::SoftmaxTopK;
  if (kind == kTopKSoftmax) return Routing::Kind::TopKSoftmax;
  raise(PyExc_ValueError, "Routing: unknown kind \"", kind, "\"; expected \"", kSoftmaxTopK,
        "\" or \"", kTopKSoftmax, "\"");
}

Routing parse_routing(nb::handle routing) {
  if (routing.is_none()) return {};
  std::string_view kind;
  if (nb::try_cast(routing, kind)) return {.kind = parse_kind(kind)};
  return instance<Routing>(routing, {"MoE", "routing"}, "Routing or the name of its kind");
}

nb::tuple fields(const Routing& routing) {
  return nb::make_tuple(kind_name(routing), routing.renormalize);
}

void bind_routing(nb::module_& module) {
  nb::class_<Routing>(module, "Routing", nb::is_final(),
                      "How router logits become experts and their weights.")
      .def(
          "__init__",
          [](Routing* self, std::string_view kind, bool renormalize) {
            new (self) Routing{parse_kind(kind), renormalize};
          },
          "kind"_a = kSoftmaxTopK, nb::kw_only(), "renormalize"_a = true)
      .def_prop_ro("kind", kind_name)
      .def_ro("renormalize", &Routing::renormalize)
      .def(
          "__eq__", [](const Routing& a, const Routing& b) { return fields(a).equal(fields(b)); },
          nb::is_operator())
      .def("__hash__", [](const Routing& routing) { return nb::hash(fields(routing)); })
      .def("__repr__", [](const Routing& routing) {
        return nb::str("Routing({!r}, renormalize={})").format(*fields(routing));
      });
}

void construct(MoE* self, nb::handle router, nb::handle gate_up, nb::handle down, int top_k,
               nb::handle routing, nb::handle stream) {
  const auto& gate_up_weight = instance<Weight>(gate_up, {"MoE", "gate_up"}, "Weight");
  const auto& down_weight = instance<Weight>(down, {"MoE", "down"}, "Weight");
  const MoEOptions options{top_k, parse_routing(routing)};
  const Operands operands({"MoE", "router"}, router, Use::Encode, stream);
  without_gil([&] {
    new (self) MoE(operands.first(), gate_up_weight, down_weight, options, operands.stream());
  });
}

nb::object forward(const MoE& layer, nb::handle x, nb::handle out, nb::handle stream,
                   nb::handle workspace) {
  Call call("MoE", x, stream);
  const Result y = call.output(out, call.x().dtype(), layer.hidden_size());
  call.run(workspace,
           [&](const Context* context) { return ops::moe(layer, call.x(), y.tensor, context); });
  return call.finish(y);
}

nb::tuple route(const MoE& layer, nb::handle x, nb::handle out, nb::handle stream,
                nb::handle workspace) {
  Call call("MoE.route", x, stream);
  const Result ids = call.output(call.part_of(out, 0, 2), DType::Int32, layer.options().top_k);
  const Result weights =
      call.output(call.part_of(out, 1, 2), DType::Float32, layer.options().top_k);
  call.run(workspace, [&](const Context* context) {
    return ops::route(layer, call.x(), ids.tensor, weights.tensor, context);
  });
  return nb::make_tuple(call.finish(ids), call.finish(weights));
}

nb::object experts(const MoE& layer, nb::handle x, nb::handle ids, nb::handle weights,
                   nb::handle out, nb::handle stream, nb::handle workspace) {
  Call call("MoE.experts", x, stream);
  const Tensor id_tensor = call.input("ids", ids);
  const Tensor weight_tensor = call.input("weights", weights);
  const Result y = call.output(out, call.x().dtype(), layer.hidden_size());
  call.run(workspace, [&](const Context* context) {
    return ops::experts(layer, call.x(), id_tensor, weight_tensor, y.tensor, context);
  });
  return call.finish(y);
}

void prepare(const MoE& layer, nb::handle dtype, std::int64_t max_tokens) {
  const DType type = parse_dtype(dtype, {"MoE.prepare", "dtype"});
  without_gil([&] { layer.prepare(type, max_tokens); });
}

MoE to(const MoE& layer, nb::handle device) {
  const Device place = parse_device(device);
  return without_gil([&] { return layer.to(place); });
}

nb::str repr(const MoE& layer) {
  return nb::str("MoE(num_experts={}, hidden_size={}, intermediate_size={}, top_k={}, device={})")
      .format(layer.num_experts(), layer.hidden_size(), layer.intermediate_size(),
              layer.options().top_k, to_string(layer.device()));
}

}  // namespace

void bind_moe(nb::module_& module) {
  bind_routing(module);
  const auto out = "out"_a = nb::none();
  const auto stream = "stream"_a = nb::none();
  const auto workspace = "workspace"_a = nb::none();
  nb::class_<MoE>(module, "MoE", nb::is_final(), nb::is_weak_referenceable(),
                  "A Mixture-of-Experts layer whose experts compute down(silu(gate x) * up x).")
      .def("__init__", construct, "router"_a.none(), "gate_up"_a.none(), "down"_a.none(), "top_k"_a,
           nb::kw_only(), "routing"_a = nb::none(), stream,
           "router is float [E, H]; gate_up is [E, 2I, H], gate rows first; down is [E, H, I].")
      .def("__call__", forward, "x"_a.none(), nb::kw_only(), out, stream, workspace,
           "The whole layer, from x [..., H] to [..., H].")
      .def("route", route, "x"_a.none(), nb::kw_only(), out, stream, workspace,
           "int32 ids and float32 weights, both [..., top_k], the best expert first.")
      .def("experts", experts, "x"_a.none(), "ids"_a.none(), "weights"_a.none(), nb::kw_only(), out,
           stream, workspace, "The experts alone. An id outside [0, E) adds nothing.")
      .def("prepare", prepare, "dtype"_a, "max_tokens"_a,
           "Compiles and loads the kernels for up to max_tokens rows.")
      .def("workspace_bytes", &MoE::workspace_bytes, "max_tokens"_a,
           "Enough workspace for any of the layer's calls with up to max_tokens rows.")
      .def("to", to, "device"_a, "The same layer on a device.")
      .def_prop_ro("num_experts", &MoE::num_experts)
      .def_prop_ro("hidden_size", &MoE::hidden_size)
      .def_prop_ro("intermediate_size", &MoE::intermediate_size)
      .def_prop_ro("top_k", [](const MoE& layer) { return layer.options().top_k; })
      .def_prop_ro("routing", [](const MoE& layer) { return layer.options().routing; })
      .def_prop_ro("nbytes", &MoE::nbytes, "The memory that its weights hold.")
      .def_prop_ro("device", [](const MoE& layer) { return to_string(layer.device()); })
      .def("__repr__", repr);
}

}  // namespace turnout::python
