#include "turnout/checkpoint.hpp"

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "arguments.hpp"
#include "bindings.hpp"
#include "view.hpp"

namespace turnout::python {
namespace {

using namespace nb::literals;

LoadOptions load_options(nb::handle device, std::optional<std::string_view> quantize,
                         std::optional<int> group_size) {
  LoadOptions options{.device = parse_device(device), .group_size = group_size.value_or(0)};
  if (quantize) options.quantize = parse_format(*quantize);
  return options;
}

void open_checkpoint(Checkpoint* self, const std::filesystem::path& path) {
  without_gil([&] { new (self) Checkpoint(path); });
}

nb::object config(const Checkpoint& checkpoint) {
  const std::string& text = checkpoint.config();
  return nb::module_::import_("json").attr("loads")(nb::bytes(text.data(), text.size()));
}

View tensor(const Checkpoint& checkpoint, std::string_view name) {
  return view_of(without_gil([&] { return checkpoint.tensor(name); }));
}

Weight weight(const Checkpoint& checkpoint, std::string_view name, nb::handle device,
              std::optional<std::string_view> quantize, std::optional<int> group_size) {
  const LoadOptions options = load_options(device, quantize, group_size);
  return without_gil([&] { return checkpoint.weight(name, options); });
}

MoE moe(const Checkpoint& checkpoint, int layer, nb::handle device,
        std::optional<std::string_view> quantize, std::optional<int> group_size) {
  const LoadOptions options = load_options(device, quantize, group_size);
  return without_gil([&] { return checkpoint.moe(layer, options); });
}

}  // namespace

void bind_checkpoint(nb::module_& module) {
  const auto device = "device"_a = "cpu";
  const auto quantize = "quantize"_a = nb::none();
  const auto group_size = "group_size"_a = nb::none();
  nb::class_<Checkpoint>(module, "Checkpoint", nb::is_final(),
                         "A Hugging Face folder, whose files are read only as far as asked.")
      .def("__init__", open_checkpoint, "path"_a)
      .def_prop_ro("config", config, "The contents of config.json.")
      .def_prop_ro("moe_layers", &Checkpoint::moe_layers, "The numbers that moe takes.")
      .def("tensor_names", &Checkpoint::tensor_names, "In alphabetical order.")
      .def("tensor", tensor, "name"_a, "One tensor as it is stored, on the CPU.")
      .def("weight", weight, "name"_a, nb::kw_only(), device, quantize, group_size,
           "The weight of a module such as \"model.layers.0.self_attn.q_proj\".")
      .def("moe", moe, "layer"_a, nb::kw_only(), device, quantize, group_size,
           "The router and experts of one layer.");
}

}  // namespace turnout::python
