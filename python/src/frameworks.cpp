// What turnout.torch and turnout.hf need, beyond the public classes.
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/set.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "bindings.hpp"
#include "checkpoint/checkpoint_data.hpp"
#include "checkpoint/contents.hpp"
#include "checkpoint/layer_experts.hpp"
#include "extras.hpp"
#include "gil.hpp"
#include "load_options.hpp"
#include "moe/buffers.hpp"
#include "pytorch.hpp"
#include "view.hpp"

namespace turnout::python {
namespace {

using namespace nb::literals;

void check_no_tangent(TensorArg tensor, std::string_view operation) {
  pytorch::check_no_tangent(tensor, {operation, "an input"});
}

Returns<"tuple[StridedView, Weight, Weight, tuple[dict[str, StridedView], list[Weight]]]">
layer_arguments(const MoE& layer) {
  const detail::LayerArguments arguments = without_gil([&] { return detail::arguments_of(layer); });
  return nb::make_tuple(view_of(arguments.router), arguments.gate_up, arguments.down,
                        to_python(arguments.extras));
}

Returns<"tuple[Weight, Weight, dict[str, StridedView]]"> experts_arguments(const Experts& experts) {
  const detail::ExpertsArguments arguments =
      without_gil([&] { return detail::arguments_of(experts); });
  return nb::make_tuple(arguments.first, arguments.down, to_python(arguments.biases)[0]);
}

std::vector<std::string> experts_bias_names(const Experts& experts) {
  const detail::ExpertsData::Contents& contents = detail::ExpertsData::of(experts).contents;
  std::vector<std::string> names;
  if (contents.first_bias) names.emplace_back("gate_up");
  if (contents.down_bias) names.emplace_back("down");
  return names;
}

std::vector<std::string> layer_extra_names(const MoE& layer) {
  const backend::ExpertsOp whole = detail::whole_layer(layer);
  const backend::PackedExperts& experts = whole.experts;
  std::vector<std::string> names;
  const auto add = [&](const char* name, bool present) {
    if (present) names.emplace_back(name);
  };
  add("router", whole.router->logits.bias != nullptr);
  add("selection", whole.router->gating.selection_bias != nullptr);
  add("expert_scales", whole.router->gating.expert_scales != nullptr);
  add("gate_up", experts.first_bias != nullptr);
  add("down", experts.down_bias != nullptr);
  add("shared", experts.shared.has_value());
  add("shared_gate", experts.shared && experts.shared->gate);
  return names;
}

void add_floats(nb::dict& parts, const char* name, const std::optional<Array>& floats) {
  if (floats) parts[name] = view_of(*floats);
}

ReturnsDict router_parts(const Router& router) {
  const detail::RouterData::Contents& contents = detail::RouterData::of(router).contents;
  nb::dict parts;
  parts["weight"] = contents.logits.weight;
  parts["logits"] = contents.logits.count;
  add_floats(parts, "bias", contents.bias);
  add_floats(parts, "expert_scales", contents.expert_scales);
  return parts;
}

ReturnsDict experts_parts(const Experts& experts) {
  const detail::ExpertsData::Contents& contents = detail::ExpertsData::of(experts).contents;
  nb::dict parts;
  parts["routed"] = nb::make_tuple(contents.first, contents.down);
  if (const auto& shared = contents.shared)
    parts["shared"] = nb::make_tuple(shared->first, shared->down);
  add_floats(parts, "first_bias", contents.first_bias);
  add_floats(parts, "down_bias", contents.down_bias);
  return parts;
}

/// The same folder, for a caller that applies any adapter in it.
Checkpoint base_model(const Checkpoint& source) {
  return detail::CheckpointData::without_adapter(source);
}

ReturnsDict model_contents(const Checkpoint& source, std::optional<std::string_view> quantize,
                           std::optional<int> group_size) {
  const LoadOptions options = load_options(Device::cpu(), quantize, group_size);
  const checkpoint::Contents contents =
      without_gil([&] { return checkpoint::contents_of(source, options); });
  nb::dict result;
  result["blocks"] = contents.blocks;
  result["quantizable_blocks"] = contents.quantizable_blocks;
  result["quantized"] = contents.quantized;
  result["quantizable"] = contents.quantizable;
  result["plain"] = contents.plain;
  result["block_bytes"] = contents.block_bytes;
  result["quantized_bytes"] = contents.quantized_bytes;
  return result;
}

std::set<std::string> expert_prefixes(const Checkpoint& source) {
  return checkpoint::expert_prefixes(detail::CheckpointData::of(source).store);
}

void find_experts(checkpoint::LayerExperts* self, const Checkpoint& source,
                  const std::string& prefix, i64 experts, i64 hidden, i64 intermediate,
                  const Activation& activation, bool biases, bool transposed, bool interleaved,
                  const std::vector<std::string>& stacks, bool flattened) {
  new (self) checkpoint::LayerExperts(source, prefix,
                                      {experts, hidden, intermediate, activation, biases,
                                       transposed, interleaved, stacks, flattened});
}

Experts load_experts(const checkpoint::LayerExperts& stored, bool half_activations,
                     std::optional<std::string_view> quantize, std::optional<int> group_size,
                     std::string_view rounding) {
  LoadOptions options = load_options(Device::cpu(), quantize, group_size, rounding);
  options.half_activations = half_activations;
  return interruptibly([&] { return stored.load(options); });
}

Weight load_stack(const Checkpoint& source, const std::string& module, bool transposed,
                  bool half_activations, std::optional<std::string_view> quantize,
                  std::optional<int> group_size, std::string_view rounding) {
  LoadOptions options = load_options(Device::cpu(), quantize, group_size, rounding);
  options.half_activations = half_activations;
  const checkpoint::WeightFinder finder = detail::CheckpointData::of(source).finder();
  return interruptibly(
      [&] { return checkpoint::load_weight(finder.find(module, transposed), options); });
}

// These raise what loading would, if the options are at fault. They need only the headers.

void check_experts(const checkpoint::LayerExperts& stored, std::string_view quantize,
                   std::optional<int> group_size, std::string_view rounding) {
  stored.check(load_options(Device::cpu(), quantize, group_size, rounding));
}

checkpoint::WeightFinder header_finder(const Checkpoint& source) {
  checkpoint::WeightFinder finder = detail::CheckpointData::of(source).finder();
  finder.headers_only = true;
  return finder;
}

void check_block(const Checkpoint& source, int layer, std::string_view quantize,
                 std::optional<int> group_size, std::string_view rounding) {
  const auto architecture =
      checkpoint::read_architecture(detail::CheckpointData::of(source).config);
  checkpoint::StoredLayer(header_finder(source), architecture, layer)
      .check(load_options(Device::cpu(), quantize, group_size, rounding));
}

void check_matrix(const Checkpoint& source, const std::string& module, bool transposed,
                  std::string_view quantize, std::optional<int> group_size,
                  std::string_view rounding) {
  checkpoint::check_options(header_finder(source).find(module, transposed),
                            load_options(Device::cpu(), quantize, group_size, rounding));
}

void bind_layer_experts(nb::module_& module) {
  using checkpoint::LayerExperts;
  nb::class_<LayerExperts>(module, "LayerExperts", nb::is_final(),
                           "A block's routed experts in a checkpoint, of any family.")
      .def("__init__", find_experts, "checkpoint"_a, "prefix"_a, "experts"_a, "hidden"_a,
           "intermediate"_a, "activation"_a, "biases"_a, "transposed"_a, "interleaved"_a,
           "stacks"_a, "flattened"_a)
      .def_prop_ro("names", &LayerExperts::names)
      .def_prop_ro("projections", &LayerExperts::projections)
      .def_prop_ro("is_stacked", &LayerExperts::is_stacked)
      .def_prop_ro("is_quantized", &LayerExperts::is_quantized)
      .def_prop_ro("loaded_bytes", &LayerExperts::loaded_bytes)
      .def("check", check_experts, "quantize"_a, "group_size"_a.none(), "rounding"_a)
      .def("load", load_experts, "half_activations"_a, "quantize"_a = nb::none(),
           "group_size"_a = nb::none(), "rounding"_a = "search");
  module.def("load_stack", load_stack, "checkpoint"_a, "module"_a, "transposed"_a,
             "half_activations"_a, "quantize"_a = nb::none(), "group_size"_a = nb::none(),
             "rounding"_a = "search");
  module.def("check_block", check_block, "checkpoint"_a, "layer"_a, "quantize"_a,
             "group_size"_a.none(), "rounding"_a);
  module.def("check_matrix", check_matrix, "checkpoint"_a, "module"_a, "transposed"_a, "quantize"_a,
             "group_size"_a.none(), "rounding"_a);
  module.def("expert_prefixes", expert_prefixes, "checkpoint"_a);
}

}  // namespace

void bind_frameworks(nb::module_& module) {
  module.def("experts_arguments", experts_arguments, "experts"_a);
  module.def("experts_bias_names", experts_bias_names, "experts"_a);
  module.def("check_no_tangent", check_no_tangent, "tensor"_a, "operation"_a);
  module.def("layer_arguments", layer_arguments, "layer"_a);
  module.def("layer_extra_names", layer_extra_names, "layer"_a);
  module.def("router_parts", router_parts, "router"_a,
             "What it holds, in place. Its weight has the addends of each of its logits' rows.");
  module.def(
      "experts_parts", experts_parts, "experts"_a,
      "What they hold, in place. Gate, up and each bias are padded to 64 rows, and a bias has "
      "one more expert's.");
  module.def("base_model", base_model, "checkpoint"_a,
             "The same checkpoint, for a caller that applies the adapter in its folder.");
  module.def("model_contents", model_contents, "checkpoint"_a, "quantize"_a.none(),
             "group_size"_a.none());
  bind_layer_experts(module);
}

}  // namespace turnout::python
