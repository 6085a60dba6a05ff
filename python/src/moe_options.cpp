#include "moe_options.hpp"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string_view.h>

#include <array>
#include <map>
#include <string>
#include <string_view>

#include "arguments.hpp"

namespace turnout::python {
namespace {

using namespace nb::literals;

/// What Python sees of a struct: its kinds in the order of their enum, and its fields.
template <class Options>
struct Described;

template <>
struct Described<Routing> {
  static constexpr const char* kName = "Routing";
  static constexpr std::array kKinds = {"softmax_topk", "topk_softmax", "sigmoid_groups",
                                        "sigmoid_input"};
  static constexpr const char* kFields = "renormalize={}, groups={}, top_groups={}, scale={:.7g}";
  static nb::tuple fields(const Routing& routing) {
    return nb::make_tuple(routing.renormalize, routing.groups, routing.top_groups, routing.scale);
  }
};

template <>
struct Described<Activation> {
  static constexpr const char* kName = "Activation";
  static constexpr std::array kKinds = {"swiglu",     "clamped_swiglu", "geglu",
                                        "geglu_tanh", "relu2",          "softcapped_swiglu"};
  static constexpr const char* kFields =
      "limit={:.7g}, alpha={:.7g}, beta={:.7g}, gate_cap={:.7g}, up_cap={:.7g}";
  static nb::tuple fields(const Activation& activation) {
    return nb::make_tuple(activation.limit, activation.alpha, activation.beta, activation.gate_cap,
                          activation.up_cap);
  }
};

template <class Options>
const char* kind_name(const Options& options) {
  return Described<Options>::kKinds.at(static_cast<std::size_t>(options.kind));
}

template <class Options>
typename Options::Kind parse_kind(std::string_view kind) {
  std::string known;
  for (std::size_t i = 0; i < Described<Options>::kKinds.size(); ++i) {
    if (kind == Described<Options>::kKinds.at(i)) return static_cast<typename Options::Kind>(i);
    known.append(i == 0 ? "\"" : ", \"").append(Described<Options>::kKinds.at(i)).append("\"");
  }
  raise(PyExc_ValueError, Described<Options>::kName, ": unknown kind \"", kind,
        "\"; expected one of ", known);
}

template <class Options>
Options parse(nb::handle given, Name name, const char* expected) {
  if (given.is_none()) return {};
  std::string_view kind;
  if (nb::try_cast(given, kind)) return {.kind = parse_kind<Options>(kind)};
  return instance<Options>(given, name, expected);
}

template <class Options>
nb::class_<Options> bind_class(nb::module_& module, const char* doc) {
  using Own = Described<Options>;
  const auto identity = [](const Options& options) {
    return nb::make_tuple(kind_name(options), Own::fields(options));
  };
  return nb::class_<Options>(module, Own::kName, nb::is_final(), doc)
      .def_prop_ro("kind", kind_name<Options>, "The name of its kind.")
      .def(
          "__eq__",
          [identity](const Options& a, const Options& b) { return identity(a).equal(identity(b)); },
          nb::is_operator())
      .def("__hash__", [identity](const Options& options) { return nb::hash(identity(options)); })
      .def("__repr__", [](const Options& options) {
        return nb::str("{}({!r}, {})")
            .format(Own::kName, kind_name(options),
                    nb::str(Own::kFields).format(*Own::fields(options)));
      });
}

using BiasPlaces = std::map<std::string, std::optional<Tensor>*>;

void parse_biases(nb::handle given, const BiasPlaces& places, LazyOperands& operands) {
  if (given.is_none()) return;
  if (!nb::isinstance<nb::dict>(given)) {
    raise(PyExc_TypeError, operands.operation(), ": biases is a ", name_of_type(given),
          ", but must be a dict");
  }
  for (const auto [key, value] : nb::borrow<nb::dict>(given)) {
    const auto place = places.find(nb::str(key).c_str());
    if (place == places.end()) {
      std::string known;
      for (const auto& [name, unused] : places)
        known.append(known.empty() ? "\"" : ", \"").append(name).append("\"");
      raise(PyExc_ValueError, operands.operation(), ": biases has the key ", nb::repr(key).c_str(),
            "; expected one of ", known);
    }
    *place->second = operands.add_optional("a bias", value);
  }
}

MoEBiases parse_layer_biases(nb::handle given, LazyOperands& operands) {
  MoEBiases biases;
  parse_biases(given,
               {{"router", &biases.router},
                {"selection", &biases.selection},
                {"expert_scales", &biases.expert_scales},
                {"gate_up", &biases.gate_up},
                {"down", &biases.down}},
               operands);
  return biases;
}

std::optional<SharedExpert> parse_shared(nb::handle given, LazyOperands& operands) {
  if (given.is_none()) return std::nullopt;
  if (!nb::isinstance<nb::tuple>(given) || nb::len(given) < 2 || nb::len(given) > 3) {
    raise(PyExc_TypeError, operands.operation(), ": shared is ", nb::repr(given).c_str(),
          ", but must be a tuple (gate_up, down) or (gate_up, down, gate)");
  }
  const auto part = [given](int index) { return nb::handle(PyTuple_GET_ITEM(given.ptr(), index)); };
  return SharedExpert{
      instance<Weight>(part(0), {operands.operation(), "the shared gate_up"}, "Weight"),
      instance<Weight>(part(1), {operands.operation(), "the shared down"}, "Weight"),
      nb::len(given) == 3 ? operands.add_optional("the shared gate", part(2)) : std::nullopt};
}

}  // namespace

Tensor LazyOperands::add(std::string_view name, nb::handle tensor) {
  if (operands_) return operands_->add(name, tensor, Use::Encode);
  return operands_.emplace(Name{operation_, name}, tensor, Use::Encode, stream_).first();
}

std::optional<Tensor> LazyOperands::add_optional(std::string_view name, nb::handle tensor) {
  if (tensor.is_none()) return std::nullopt;
  return add(name, tensor);
}

Routing parse_routing(nb::handle routing, std::string_view operation) {
  return parse<Routing>(routing, {operation, "routing"}, "Routing or the name of its kind");
}

Activation parse_activation(nb::handle activation, std::string_view operation) {
  return parse<Activation>(activation, {operation, "activation"},
                           "Activation or the name of its kind");
}

ExpertsParts::ExpertsParts(nb::handle activation, nb::handle biases, nb::handle shared,
                           bool weights_on_input, nb::handle stream)
    : operands("Experts", stream),
      options{parse_activation(activation, "Experts"),
              {},
              parse_shared(shared, operands),
              weights_on_input} {
  parse_biases(biases, {{"gate_up", &options.biases.gate_up}, {"down", &options.biases.down}},
               operands);
}

LayerParts::LayerParts(std::string_view operation, nb::handle router, nb::handle gate_up,
                       nb::handle down, int top_k, nb::handle routing, nb::handle activation,
                       nb::handle biases, nb::handle shared, nb::handle stream)
    : gate_up(instance<Weight>(gate_up, {operation, "gate_up"}, "Weight")),
      down(instance<Weight>(down, {operation, "down"}, "Weight")),
      options{top_k, parse_routing(routing, operation), parse_activation(activation, operation)},
      operands(operation, stream),
      router(operands.add("router", router)),
      extras{parse_layer_biases(biases, operands), parse_shared(shared, operands)} {}

void bind_moe_options(nb::module_& module) {
  bind_class<Routing>(
      module, R"(How router logits become experts and their weights. Ties go to the lower id.

kind is one of:
  "softmax_topk": softmax over all experts, then the best k.
  "topk_softmax": the best k logits, then softmax over those.
  "sigmoid_groups": sigmoid scores. The experts form `groups` equal groups, which rank by the sum of
    their two best, and the best k come from the `top_groups` best. `scale` multiplies the weights.
  "sigmoid_input": the best k logits. Their sigmoids are to multiply the experts' inputs.
With renormalize, "softmax_topk" and "sigmoid_groups" rescale a token's weights to sum to one.

    Routing("sigmoid_groups", groups=8, top_groups=4, scale=2.5))")
      .def(
          "__init__",
          [](Routing* self, std::string_view kind, bool renormalize, int groups,
             std::optional<int> top_groups, float scale) {
            new (self) Routing{parse_kind<Routing>(kind), renormalize, groups,
                               top_groups.value_or(groups), scale};
          },
          "kind"_a = kind_name(Routing{}), nb::kw_only(), "renormalize"_a = true, "groups"_a = 1,
          "top_groups"_a = nb::none(), "scale"_a = 1.0F)
      .def_ro("renormalize", &Routing::renormalize,
              "Whether a token's weights are rescaled to sum to one.")
      .def_ro("groups", &Routing::groups, "The equal groups that the experts form.")
      .def_ro("top_groups", &Routing::top_groups, "The groups that a token chooses from.")
      .def_ro("scale", &Routing::scale, "What multiplies the weights last.");
  bind_class<Activation>(module, R"(What an expert makes of its gate g and its up projection u.

kind is one of:
  "swiglu": silu(g) * u.
  "clamped_swiglu": (u + beta) * g * sigmoid(alpha * g), with g at most `limit`, and u within it.
    The defaults are gpt-oss's. DeepSeek-V4 has alpha=1 and beta=0.
  "softcapped_swiglu": gate_cap * tanh(g / gate_cap) * sigmoid(g) * up_cap * tanh(u / up_cap).
  "geglu": gelu(g) * u.
  "geglu_tanh": the same, with GELU's approximation by tanh.
  "relu2": max(u, 0) ** 2. There is no gate, so the first weight is [E, I, H].

    Activation("clamped_swiglu", limit=7.0))")
      .def(
          "__init__",
          [](Activation* self, std::string_view kind, float limit, float alpha, float beta,
             float gate_cap, float up_cap) {
            new (self)
                Activation{parse_kind<Activation>(kind), limit, alpha, beta, gate_cap, up_cap};
          },
          "kind"_a = kind_name(Activation{}), nb::kw_only(), "limit"_a = Activation{}.limit,
          "alpha"_a = Activation{}.alpha, "beta"_a = Activation{}.beta,
          "gate_cap"_a = Activation{}.gate_cap, "up_cap"_a = Activation{}.up_cap)
      .def_ro("limit", &Activation::limit, "The clamped activation's bound on g and u.")
      .def_ro("alpha", &Activation::alpha, "The slope of the clamped activation's sigmoid.")
      .def_ro("beta", &Activation::beta, "What the clamped activation adds to u.")
      .def_ro("gate_cap", &Activation::gate_cap, "The softcapped activation's bound on g.")
      .def_ro("up_cap", &Activation::up_cap, "The softcapped activation's bound on u.");
}

}  // namespace turnout::python
