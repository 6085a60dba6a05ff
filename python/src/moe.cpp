#include "turnout/moe.hpp"

#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "arguments.hpp"
#include "backend/dispatch.hpp"
#include "bindings.hpp"
#include "call.hpp"
#include "gil.hpp"
#include "moe/calls.hpp"
#include "moe_options.hpp"

namespace turnout::python {
namespace {

using namespace nb::literals;

void make_router(Router* self, TensorArg router, int top_k, Arg<"Routing | _RoutingKind"> routing,
                 TensorArg bias, TensorArg selection_bias, StreamArg stream) {
  LazyOperands operands("Router", stream);
  const Tensor rows = operands.add("router", router);
  const Routing rule = parse_routing(routing, "Router");
  const std::optional<Tensor> added = operands.add_optional("bias", bias);
  const std::optional<Tensor> selection = operands.add_optional("selection_bias", selection_bias);
  without_gil([&] { new (self) Router(rows, top_k, rule, added, selection, operands.stream()); });
}

void make_experts(Experts* self, WeightArg first, WeightArg down,
                  Arg<"Activation | _ActivationKind"> activation,
                  Arg<"dict[str, _Tensor | None]"> biases,
                  Arg<"tuple[Weight, Weight] | tuple[Weight, Weight, _Tensor | None]"> shared,
                  bool weights_on_input, StreamArg stream) {
  const auto& first_weight = instance<Weight>(first, {"Experts", "first"}, "Weight");
  const auto& down_weight = instance<Weight>(down, {"Experts", "down"}, "Weight");
  const ExpertsParts parts(activation, biases, shared, weights_on_input, stream);
  without_gil([&] {
    new (self) Experts(first_weight, down_weight, parts.options, parts.operands.stream());
  });
}

void make_layer(MoE* self, TensorArg router, WeightArg gate_up, WeightArg down, int top_k,
                Arg<"Routing | _RoutingKind"> routing,
                Arg<"Activation | _ActivationKind"> activation,
                Arg<"dict[str, _Tensor | None]"> biases,
                Arg<"tuple[Weight, Weight] | tuple[Weight, Weight, _Tensor | None]"> shared,
                StreamArg stream) {
  const LayerParts parts("MoE", router, gate_up, down, top_k, routing, activation, biases, shared,
                         stream);
  without_gil([&] {
    new (self) MoE(parts.router, parts.gate_up, parts.down, parts.options, parts.extras,
                   parts.operands.stream());
  });
}

ReturnsLike forward(const MoE& layer, LikeArg x, TensorArg out, StreamArg stream,
                    TensorArg workspace, int activation_bits, bool batch_invariant) {
  Call call("MoE", x, stream);
  const Result y = call.output(out, call.x().dtype(), layer.hidden_size());
  call.request(workspace, {activation_bits, batch_invariant}, [&](const ops::Request& request) {
    return ops::moe(layer, call.x(), y.tensor, request);
  });
  return call.finish(y);
}

ReturnsLike routed_experts(const MoE& layer, LikeArg x, TensorArg ids, TensorArg weights,
                           TensorArg out, StreamArg stream, TensorArg workspace,
                           int activation_bits, bool batch_invariant) {
  Call call("MoE.experts", x, stream);
  const Tensor id_tensor = call.input("ids", ids);
  const Tensor weight_tensor = call.input("weights", weights);
  const Result y = call.output(out, call.x().dtype(), layer.hidden_size());
  call.request(workspace, {activation_bits, batch_invariant}, [&](const ops::Request& request) {
    return ops::experts(layer, call.x(), id_tensor, weight_tensor, y.tensor, request);
  });
  return call.finish(y);
}

/// Binds a class with the members that Router, Experts and MoE share.
template <class Part>
nb::class_<Part> bind_part(nb::module_& module, const char* name, const char* doc) {
  return nb::class_<Part>(module, name, nb::is_final(), nb::is_weak_referenceable(), doc)
      .def(
          "to",
          [](const Part& part, DeviceArg device) {
            const Device place = parse_device(device);
            return without_gil([&] { return part.to(place); });
          },
          "device"_a, "The same on a device such as \"cuda:0\". It is copied unless already there.")
      .def_prop_ro("num_experts", &Part::num_experts, "E, not counting a shared expert.")
      .def_prop_ro("hidden_size", &Part::hidden_size, "H, the width of a token.")
      .def_prop_ro("nbytes", &Part::nbytes, "The bytes that its weights and biases hold.")
      .def_prop_ro(
          "device", [](const Part& part) { return to_string(part.device()); },
          "Where its weights are, such as \"cpu\" or \"cuda:0\".");
}

template <class Part>
auto preparer(const char* operation) {
  return [operation](const Part& part, DTypeArg dtype, std::int64_t max_tokens, int activation_bits,
                     bool batch_invariant) {
    const DType type = parse_dtype(dtype, {operation, "dtype"});
    interruptibly([&] { part.prepare(type, max_tokens, {activation_bits, batch_invariant}); });
  };
}

constexpr const char* kPrepareDoc =
    "Compiles and loads the kernels for up to max_tokens tokens of a dtype such as \"bfloat16\".";
constexpr const char* kWorkspaceDoc =
    "Enough bytes of workspace for any of its calls with up to max_tokens tokens.";
constexpr const char* kRouteDoc =
    "For x [..., H], int32 ids and float32 weights, both [..., top_k], the best expert first.";

void bind_router(nb::module_& module) {
  auto router =
      bind_part<Router>(module, "Router", R"(Chooses each token's experts, and weighs them.

    ids, weights = Router(router, top_k=2)(x))");
  router
      .def("__init__", make_router, "router"_a.none(), "top_k"_a, "routing"_a = nb::none(),
           "bias"_a = nb::none(), "selection_bias"_a = nb::none(), nb::kw_only(),
           "stream"_a = nb::none(),
           R"(router is a float tensor [E, H]. It is copied, and decides the device.

routing is a Routing or the name of its kind, by default "softmax_topk". bias [E] is added to the
logits. selection_bias [E] is added to the scores of "sigmoid_groups", for choosing only.)")
      .def("prepare", preparer<Router>("Router.prepare"), "dtype"_a, "max_tokens"_a, nb::kw_only(),
           activation_bits_keyword(), batch_invariant_keyword(), kPrepareDoc)
      .def("workspace_bytes", &Router::workspace_bytes, "max_tokens"_a, kWorkspaceDoc)
      .def_prop_ro("top_k", &Router::top_k, "The experts that each token gets.")
      .def_prop_ro(
          "routing", [](const Router& self) { return self.routing(); },
          "The Routing by which it chooses experts.")
      .def("__repr__", [](const Router& self) {
        return nb::str("Router(num_experts={}, hidden_size={}, top_k={}, device={})")
            .format(self.num_experts(), self.hidden_size(), self.top_k(), to_string(self.device()));
      });
  define_packed_operator(
      router, "__call__",
      [](const Router& self, LikeArg x, TensorArg out, StreamArg stream, TensorArg workspace,
         int activation_bits, bool batch_invariant) {
        return route_with("Router", self, x, out, stream, workspace,
                          {activation_bits, batch_invariant});
      },
      kRouteDoc, "x"_a.none());
}

void bind_experts(nb::module_& module) {
  auto experts = bind_part<Experts>(
      module, "Experts",
      R"(Experts that compute down(activation(first x)), for routing from anywhere.

    experts = Experts(quantize(gate_up, "nvfp4"), quantize(down, "nvfp4"))
    y = experts(x, ids, weights))");
  experts
      .def(
          "__init__", make_experts, "first"_a.none(), "down"_a.none(),
          "activation"_a.none() = "swiglu", "biases"_a = nb::none(), "shared"_a = nb::none(),
          nb::kw_only(), "weights_on_input"_a = false, "stream"_a = nb::none(),
          R"(first is a Weight [E, 2I, H], gate rows first, or [E, I, H] for "relu2". down is [E, H, I].

Both are used in place, except that a gated first is copied if I is no multiple of 64. To avoid that,
give [E, 2P, H], where P is I rounded up to 64, up rows start at P and the other rows are zero.

activation is an Activation or the name of its kind. biases is a dict of float tensors: "gate_up"
[E, 2I], or [E, I] for "relu2", and "down" [E, H]. shared is (first [2S, H], down [H, S]) of an expert
that every token uses; with a third, a float gate [H], sigmoid(gate x) multiplies its output. With
weights_on_input, the routing weights multiply the experts' inputs, as in Llama 4.)")
      .def(
          "prepare",
          [](const Experts& self, DTypeArg dtype, std::int64_t max_tokens, int top_k,
             std::int64_t global_experts, int activation_bits, bool batch_invariant) {
            const DType type = parse_dtype(dtype, {"Experts.prepare", "dtype"});
            interruptibly([&] {
              self.prepare(type, max_tokens, top_k, global_experts,
                           {activation_bits, batch_invariant});
            });
          },
          "dtype"_a, "max_tokens"_a, "top_k"_a, "global_experts"_a = 0, nb::kw_only(),
          activation_bits_keyword(), batch_invariant_keyword(),
          "Compiles and loads the kernels for up to max_tokens tokens of a dtype, with top_k ids "
          "each.\n\nglobal_experts is the length of the calls' expert_map, or 0 if they have none.")
      .def(
          "workspace_bytes",
          [](const Experts& self, std::int64_t max_tokens, int top_k, int activation_bits,
             bool batch_invariant) {
            return self.workspace_bytes(max_tokens, top_k, {activation_bits, batch_invariant});
          },
          "max_tokens"_a, "top_k"_a, nb::kw_only(), activation_bits_keyword(),
          batch_invariant_keyword(),
          "Enough bytes of workspace for up to max_tokens tokens, with up to top_k ids each.")
      .def_prop_ro("intermediate_size", &Experts::intermediate_size, "I, the width of an expert.")
      .def_prop_ro(
          "activation", [](const Experts& self) { return self.activation(); },
          "The Activation between an expert's two products.")
      .def_prop_ro("weights_on_input", &Experts::weights_on_input,
                   "Whether the routing weights multiply the experts' inputs.")
      .def("__repr__", [](const Experts& self) {
        return nb::str("Experts(num_experts={}, hidden_size={}, intermediate_size={}, device={})")
            .format(self.num_experts(), self.hidden_size(), self.intermediate_size(),
                    to_string(self.device()));
      });
  define_packed_operator(
      experts, "__call__",
      [](const Experts& self, LikeArg x, TensorArg ids, TensorArg weights, TensorArg expert_map,
         TensorArg out, StreamArg stream, TensorArg workspace, int activation_bits,
         bool batch_invariant) {
        return call_experts(self, x, ids, weights, expert_map, out, stream, workspace,
                            {activation_bits, batch_invariant}, false);
      },
      R"(From x [..., H] to [..., H]: each token's weighted sum, plus any shared expert.

ids is int32 or int64 and weights is float, both [..., top_k] for any top_k from 1 to 32. An id may
repeat, and one outside [0, E) adds nothing. expert_map is int32 [global experts]: each id's index
among these experts, or -1. An id outside it adds nothing.)",
      "x"_a.none(), "ids"_a.none(), "weights"_a.none(), "expert_map"_a = nb::none());
}

void bind_layer(nb::module_& module) {
  auto layer = bind_part<MoE>(
      module, "MoE",
      R"(A Mixture-of-Experts layer: a Router and its Experts, in fewer launches than the two in turn.

    layer = MoE(router, quantize(gate_up, "nvfp4"), quantize(down, "nvfp4"), top_k=2)
    y = layer(x))");
  layer
      .def(
          "__init__", make_layer, "router"_a.none(), "gate_up"_a.none(), "down"_a.none(), "top_k"_a,
          nb::kw_only(), "routing"_a = nb::none(), "activation"_a = nb::none(),
          "biases"_a = nb::none(), "shared"_a = nb::none(), "stream"_a = nb::none(),
          R"(router is a float tensor [E, H]. gate_up [E, 2I, H], gate rows first, and down [E, H, I] are Weights.

The keywords are as for Router and Experts. biases also takes the router's, as "router" and "selection",
and "expert_scales" [E], which multiply each expert's routing weight last.)")
      .def(
          "__init__",
          [](MoE* self, const Router& router, const Experts& experts) {
            without_gil([&] { new (self) MoE(router, experts); });
          },
          "router"_a, "experts"_a,
          "On the experts' device. They have weights_on_input for \"sigmoid_input\" routing, and "
          "only then.")
      .def("prepare", preparer<MoE>("MoE.prepare"), "dtype"_a, "max_tokens"_a, nb::kw_only(),
           activation_bits_keyword(), batch_invariant_keyword(), kPrepareDoc)
      .def(
          "workspace_bytes",
          [](const MoE& self, std::int64_t max_tokens, int activation_bits, bool batch_invariant) {
            return self.workspace_bytes(max_tokens, {activation_bits, batch_invariant});
          },
          "max_tokens"_a, nb::kw_only(), activation_bits_keyword(), batch_invariant_keyword(),
          kWorkspaceDoc)
      .def_prop_ro(
          "parts", [](const MoE& self) { return self.parts(); },
          "Its Router and its Experts, which share its memory. Those add any shared expert.")
      .def_prop_ro("intermediate_size", &MoE::intermediate_size, "I, the width of an expert.")
      .def_prop_ro(
          "top_k", [](const MoE& self) { return self.options().top_k; },
          "The experts that each token gets.")
      .def_prop_ro(
          "routing", [](const MoE& self) { return self.options().routing; },
          "The Routing by which it chooses experts.")
      .def_prop_ro(
          "activation", [](const MoE& self) { return self.options().activation; },
          "The Activation between an expert's two products.")
      .def("__repr__", [](const MoE& self) {
        return nb::str(
                   "MoE(num_experts={}, hidden_size={}, intermediate_size={}, top_k={}, device={})")
            .format(self.num_experts(), self.hidden_size(), self.intermediate_size(),
                    self.options().top_k, to_string(self.device()));
      });
  define_packed_operator(layer, "__call__", forward,
                         "The whole layer, from x [..., H] to [..., H].", "x"_a.none());
  define_packed_operator(
      layer, "route",
      [](const MoE& self, LikeArg x, TensorArg out, StreamArg stream, TensorArg workspace,
         int activation_bits, bool batch_invariant) {
        return route_with("MoE.route", self.parts().first, x, out, stream, workspace,
                          {activation_bits, batch_invariant});
      },
      kRouteDoc, "x"_a.none());
  define_packed_operator(
      layer, "experts", routed_experts,
      "The routed experts alone, from x [..., H] to [..., H].\n\nids is int32 or int64 and "
      "weights is float, both [..., top_k]. An id outside [0, E) adds nothing.",
      "x"_a.none(), "ids"_a.none(), "weights"_a.none());
}

}  // namespace

Returns<"tuple[_T, _T]"> route_with(std::string_view operation, const Router& router, LikeArg x,
                                    TensorArg out, StreamArg stream, TensorArg workspace,
                                    const Numerics& numerics) {
  Call call(operation, x, stream);
  const Result ids = call.output(call.part_of(out, 0, 2), DType::Int32, router.top_k());
  const Result weights = call.output(call.part_of(out, 1, 2), DType::Float32, router.top_k());
  call.request(workspace, numerics, [&](const ops::Request& request) {
    return ops::route(operation, router, call.x(), ids.tensor, weights.tensor, request);
  });
  return nb::make_tuple(call.finish(ids), call.finish(weights));
}

ReturnsLike call_experts(const Experts& experts, LikeArg x, TensorArg ids, TensorArg weights,
                         TensorArg expert_map, TensorArg out, StreamArg stream, TensorArg workspace,
                         const Numerics& numerics, bool partial) {
  Call call("Experts", x, stream);
  const Tensor id_tensor = call.input("ids", ids);
  const Tensor weight_tensor = call.input("weights", weights);
  const std::optional<Tensor> map = call.optional_input("expert_map", expert_map);
  const DType dtype = partial ? backend_of(experts.device()).partial_dtype() : call.x().dtype();
  const Result y = call.output(out, dtype, experts.hidden_size());
  call.request(workspace, numerics, [&](const ops::Request& request) {
    return ops::experts(experts, call.x(), {id_tensor, weight_tensor, map}, y.tensor, request,
                        partial);
  });
  return call.finish(y);
}

void bind_moe(nb::module_& module) {
  bind_moe_options(module);
  bind_router(module);
  bind_experts(module);
  bind_layer(module);
}

}  // namespace turnout::python
