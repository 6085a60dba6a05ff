#include "checkpoint/write/quantization_config.hpp"

#include <algorithm>
#include <map>
#include <set>

#include "checkpoint/contents.hpp"
#include "quant/formats.hpp"

namespace turnout::checkpoint {
namespace {

/// One of `config_groups`.
struct ConfigGroup {
  std::string storage;
  std::string weights;  ///< The members of that object.
  std::set<std::string> targets = {};
};

ConfigGroup group_for(const quant::Layout& layout) {
  const quant::FormatInfo& info = quant::info_of(layout.encoding);
  const bool integers = traits_of(info.element).is_integer;
  const bool blocks = info.has_blocks() && layout.group_size > 0;
  const bool groups = layout.group_size > 0 && !blocks;
  std::string strategy = groups ? "group" : "channel";
  if (blocks) strategy = "block";
  if (info.has_global_scale()) strategy = "tensor_group";
  std::string storage = concat(info.name, "-pack-quantized");
  if (integers) storage = "pack-quantized";
  if (info.format == Format::Fp8) storage = "float-quantized";
  if (info.format == Format::Mxfp8) storage = "mxfp8-quantized";

  std::string weights;
  const auto add = [&](const char* key, const auto& value) {
    weights += concat(weights.empty() ? "" : ",", "\n          \"", key, "\": ", value);
  };
  add("type", json_string(integers ? "int" : "float"));
  add("num_bits", layout.encoding.code_bits());
  add("strategy", json_string(strategy));
  add("group_size", groups ? std::to_string(layout.group_size) : "null");
  if (blocks) add("block_structure", concat('[', quant::kBlockSize, ", ", quant::kBlockSize, ']'));
  add("symmetric", layout.encoding.offset == quant::Offset::None ? "true" : "false");
  if (!layout.encoding.has_float_scales())
    add("scale_dtype",
        json_string(info.has_global_scale() ? "torch.float8_e4m3fn" : "torch.uint8"));
  add("dynamic", "false");
  return {storage, weights};
}

/// Most modules go by their class. The rest get the widest pattern that takes no other group's.
std::vector<ConfigGroup> groups_of(std::vector<QuantizedModule> modules) {
  // transformers decodes all experts by the first group that has a pattern for any.
  std::ranges::stable_partition(modules, is_expert, &QuantizedModule::name);
  std::vector<ConfigGroup> groups;
  std::vector<std::size_t> group_of;
  std::map<std::string, std::set<std::size_t>> matched;
  for (const QuantizedModule& module : modules) {
    const ConfigGroup own = group_for(module.layout);
    group_of.push_back(std::ranges::find(groups, own.weights, &ConfigGroup::weights) -
                       groups.begin());
    if (group_of.back() == groups.size()) groups.push_back(own);
    for (const std::string& pattern : target_patterns(module.name))
      matched[pattern].insert(group_of.back());
  }
  const auto is_projection = [](const QuantizedModule& module) {
    return is_in_a_layer(module.name) && !is_expert(module.name);
  };
  const auto first = std::ranges::find_if(modules, is_projection);
  const std::size_t usual = first == modules.end() ? 0 : group_of[first - modules.begin()];
  groups[usual].targets.insert("Linear");
  for (std::size_t i = 0; i < modules.size(); ++i) {
    if (is_in_a_layer(modules[i].name) && groups.size() == 1) continue;
    if (is_projection(modules[i]) && group_of[i] == usual) continue;
    const std::vector<std::string> patterns = target_patterns(modules[i].name);
    groups[group_of[i]].targets.insert(*std::find_if(
        patterns.begin(), patterns.end() - 1, [&](auto& one) { return matched[one].size() == 1; }));
  }
  // compressed-tensors warns of each pattern that comes after a class which matches too.
  const auto by_class = groups.begin() + static_cast<std::ptrdiff_t>(usual);
  std::rotate(by_class, by_class + 1, groups.end());
  return groups;
}

}  // namespace

std::string compressed_settings(const WrittenModules& modules, std::string_view fault) {
  const std::vector<ConfigGroup> groups = groups_of(modules.quantized);
  std::string storage = groups[0].storage;
  std::string members;
  for (const ConfigGroup& group : groups) {
    if (group.storage != storage) storage = "mixed-precision";
    members += concat(members.empty() ? "" : ",", "\n      \"group_", &group - groups.data(),
                      "\": {\n        \"targets\": [", json_items(group.targets, ", "),
                      "],\n        \"format\": ", json_string(group.storage),
                      ",\n        \"weights\": {", group.weights, "\n        }\n      }");
  }
  std::vector<std::string> ignore = ignore_patterns(modules.plain, modules.quantized);
  ignore.insert(ignore.end(), modules.ignored.begin(), modules.ignored.end());
  return concat(R"({
    "quant_method": "compressed-tensors",
    "quantization_status": "compressed",
    "format": )",
                json_string(storage), ",\n    \"config_groups\": {", members,
                "\n    },\n    \"ignore\": [\n      ", json_items(ignore, ",\n      "), "\n    ]",
                fault.empty() ? "" : ",\n    " + refusal_for_transformers(fault), "\n  }");
}

void WrittenModules::add_plain(const std::string& tensor, const Dims& shape) {
  const bool is_weight = tensor.ends_with(".weight");
  const std::string module = is_weight ? tensor.substr(0, tensor.rfind('.')) : tensor;
  if (is_weight || shape.size() > 2) ignored.push_back(module);
  if (shape.size() > (is_weight ? 1 : 2)) plain.push_back(module);
}

void WrittenModules::add_tied_head() {
  const bool has_head = std::ranges::count(ignored, "lm_head") > 0 ||
                        std::ranges::any_of(quantized, [](const QuantizedModule& module) {
                          return module.name.ends_with("lm_head");
                        });
  if (!has_head) ignored.emplace_back("lm_head");
}

const QuantizedModule& WrittenModules::usual() const {
  auto found = std::ranges::find_if(quantized, is_expert, &QuantizedModule::name);
  if (found == quantized.end())
    found = std::ranges::find_if(quantized, is_in_a_layer, &QuantizedModule::name);
  return found == quantized.end() ? quantized.front() : *found;
}

std::string without_quantization(const std::string& config) {
  return without_members(without_members(config, "quantization_config"), "compression_config");
}

std::string with_member(const std::string& config, std::string_view key, const std::string& value) {
  const std::size_t end = config.find_last_not_of(" \t\r\n", config.rfind('}') - 1) + 1;
  return concat(config.substr(0, end), config[end - 1] == '{' ? "" : ",", "\n  ", json_string(key),
                ": ", value, "\n}\n");
}

std::string json_object(const std::vector<std::string>& members, int depth) {
  const std::string line = "\n" + std::string(2 * static_cast<std::size_t>(depth), ' ');
  std::string text = "{";
  for (const std::string& member : members)
    text += concat(text.size() == 1 ? "" : ",", line, "  ", member);
  return text + line + "}";
}

}  // namespace turnout::checkpoint
