// What the command line and the integrations need of checkpoints, beyond the public class.
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/set.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "bindings.hpp"
#include "checkpoint/checkpoint_data.hpp"
#include "checkpoint/family_table.hpp"
#include "checkpoint/inspection.hpp"
#include "checkpoint/layer_parts.hpp"
#include "checkpoint/write/quantize_model.hpp"
#include "extras.hpp"
#include "gil.hpp"
#include "load_options.hpp"
#include "view.hpp"

namespace turnout::python {
namespace {

using namespace nb::literals;
using checkpoint::Path;

Returns<"tuple[int, list[str]]"> layer_files(const Path& folder, std::optional<int> layer) {
  const checkpoint::LayerFiles found = checkpoint::layer_files(folder, layer);
  return nb::make_tuple(found.layer, found.files);
}

std::vector<std::string> tensor_files(const Path& folder) {
  using checkpoint::TensorStore;
  if (!TensorStore::is_sharded(folder)) return {TensorStore::kSingleFile};
  const auto files = TensorStore(folder).files_under("");
  return {files.begin(), files.end()};
}

View layer_router(const Checkpoint& source, int layer) {
  return view_of(checkpoint::layer_router(source, layer));
}

std::vector<Weight> layer_expert(const Checkpoint& source, int layer, int expert,
                                 std::optional<std::string_view> quantize,
                                 std::optional<int> group_size, std::string_view rounding) {
  return checkpoint::layer_expert(source, layer, expert,
                                  load_options(Device::cpu(), quantize, group_size, rounding));
}

Returns<"tuple[dict[str, StridedView], list[Weight]]"> layer_extras(
    const Checkpoint& source, int layer, std::optional<std::string_view> quantize,
    std::optional<int> group_size, std::string_view rounding) {
  return to_python(checkpoint::layer_extras(
      source, layer, load_options(Device::cpu(), quantize, group_size, rounding)));
}

std::string family_of(const Checkpoint& source) {
  const checkpoint::Json& config = detail::CheckpointData::of(source).config;
  return config.string_or("model_type", checkpoint::model_type_of(config));
}

ReturnsDict family_traits(std::string_view model_type) {
  const checkpoint::InTransformers family = checkpoint::in_transformers(model_type);
  nb::dict traits;
  traits["model_type"] = family.same_as.empty() ? model_type : family.same_as;
  traits["shares_qkv_input"] = family.shares_qkv_input;
  traits["returns_scores"] = family.returns_scores;
  return traits;
}

std::set<std::string> block_names() {
  std::set<std::string> names;
  for (const checkpoint::Family& family : checkpoint::families())
    names.insert(family.storage.blocks.begin(), family.storage.blocks.end());
  return names;
}

nb::list to_list(const std::vector<checkpoint::InspectedGroup>& groups, const char* note) {
  nb::list list;
  for (const checkpoint::InspectedGroup& group : groups) {
    nb::dict entry;
    entry["name"] = group.name;
    entry[note] = group.note;
    entry["count"] = group.count;
    entry["stored_bytes"] = group.stored_bytes;
    entry["loaded_bytes"] = group.loaded_bytes;
    list.append(entry);
  }
  return list;
}

ReturnsDict inspect(const Checkpoint& source) {
  const checkpoint::Inspection found = without_gil([&] { return checkpoint::inspect(source); });
  nb::dict report;
  report["quant_method"] = found.quant_method;
  report["moe"] = nb::none();
  if (const auto& architecture = found.architecture) {
    nb::dict moe;
    moe["layers"] = architecture->moe_layers;
    moe["experts"] = architecture->experts;
    moe["top_k"] = architecture->options.top_k;
    moe["hidden_size"] = architecture->hidden;
    moe["intermediate_size"] = architecture->intermediate;
    moe["shared_intermediate_size"] = architecture->shared_intermediate;
    moe["routing"] = nb::cast(architecture->options.routing).attr("kind");
    report["moe"] = moe;
  }
  report["parts"] = to_list(found.parts, "format");
  report["unused"] = to_list(found.unused, "reason");
  // A message quotes a path, which need not be UTF-8.
  nb::list problems;
  for (const std::string& problem : found.problems)
    problems.append(nb::bytes(problem.data(), problem.size()).attr("decode")("utf-8", "replace"));
  report["problems"] = problems;
  return report;
}

/// `formats` is a `Formats` of turnout.hf, which chooses for a model that is loaded too.
ReturnsDict quantize_model(const Checkpoint& source, const Path& out, Arg<"typing.Any"> formats,
                           bool zero_points, bool force, i64 shard_bytes,
                           const nb::typed<nb::callable, nb::object(int, int)>& progress) {
  std::vector<std::string> examples;
  const auto format_of = [&](const std::string& module,
                             bool by_name_only) -> std::optional<checkpoint::PartFormat> {
    const nb::gil_scoped_acquire acquire;
    if (!by_name_only && (examples.empty() || (examples.size() == 1 && examples[0] != module)))
      examples.push_back(module);
    const nb::object chosen = formats.attr("choose")(module, by_name_only);
    if (chosen.is_none()) return std::nullopt;
    const Format format = parse_format_name(nb::cast<std::string>(chosen.attr("quantize"))).format;
    const int group_size = nb::cast<std::optional<int>>(chosen.attr("group_size")).value_or(0);
    const Rounding rounding = parse_rounding(nb::cast<std::string>(chosen.attr("rounding")));
    return checkpoint::PartFormat{format,
                                  {group_size, zero_points && format == Format::W4, 0, rounding}};
  };
  const auto planned = [&] {
    const nb::gil_scoped_acquire acquire;
    formats.attr("require_all_used")(examples);
  };
  const checkpoint::WriteOptions options = {format_of, planned, force, shard_bytes};
  const checkpoint::WriteReport written = interruptibly([&] {
    return checkpoint::quantize_model(source, out, options, [&](i64 done, i64 total) {
      const nb::gil_scoped_acquire acquire;
      progress(done, total);
    });
  });
  nb::dict report;
  report["matrices"] = written.matrices;
  report["formats"] = written.formats;
  report["bytes"] = written.bytes;
  report["layer_errors"] = written.layer_errors;
  report["ignored"] = written.ignored;
  report["copied_files"] = written.copied_files;
  report["skipped_links"] = written.skipped_links;
  report["transformers_fault"] = written.transformers_fault;
  return report;
}

}  // namespace

void bind_checkpoint_tools(nb::module_& module) {
  const auto quantize = "quantize"_a.none();
  const auto group_size = "group_size"_a = nb::none();
  const auto rounding = "rounding"_a = "search";
  module.def("layer_files", layer_files, "folder"_a, "layer"_a.none());
  module.def("tensor_files", tensor_files, "folder"_a);
  module.def("layer_router", layer_router, "checkpoint"_a, "layer"_a);
  module.def("layer_expert", layer_expert, "checkpoint"_a, "layer"_a, "expert"_a, nb::kw_only(),
             quantize, group_size, rounding);
  module.def("layer_extras", layer_extras, "checkpoint"_a, "layer"_a, nb::kw_only(), quantize,
             group_size, rounding);
  module.def("family_of", family_of, "checkpoint"_a, "The outermost model_type of its config.");
  module.def("family_traits", family_traits, "model_type"_a,
             "How transformers implements a family: its model_type there, shares_qkv_input, and "
             "whether its MoE block returns_scores.");
  module.def("block_names", block_names, "What the families call a decoder layer's MoE block.");
  module.def("inspect", inspect, "checkpoint"_a);
  module.def("quantize_model", quantize_model, "checkpoint"_a, "out"_a, "formats"_a, nb::kw_only(),
             "zero_points"_a, "force"_a, "shard_bytes"_a, "progress"_a);
}

}  // namespace turnout::python
