#include "checkpoint/write/other_loaders.hpp"

#include <algorithm>
#include <set>

#include "checkpoint/contents.hpp"
#include "checkpoint/family.hpp"
#include "checkpoint/family_table.hpp"
#include "checkpoint/language_model.hpp"
#include "quant/formats.hpp"

namespace turnout::checkpoint {
namespace {

/// Parts of a module's name that identify it under any prefix, shortest first. For
/// "model.layers.3.mlp.gate": "mlp", "gate", "layers.3", "layers.3.mlp" and "layers.3.mlp.gate".
std::vector<std::string> marks_of(std::string_view module) {
  constexpr std::array kPrefixWords = {"model", "language_model", "text_model", "layers"};
  const std::vector<std::string_view> words = words_of(module);
  std::vector<std::string> marks;
  for (const std::string_view word : words) {
    if (!is_number(word) && std::ranges::count(kPrefixWords, word) == 0) marks.emplace_back(word);
  }
  auto word = std::ranges::find_if(words, is_number);
  if (word == words.begin() || word == words.end()) return marks;
  std::string run(word[-1]);
  for (; word != words.end(); ++word) marks.push_back(run.append(".").append(*word));
  return marks;
}

}  // namespace

std::string as_pattern(std::string_view text) {
  std::string pattern;
  for (const char letter : text) {
    if (std::string_view(R"(\.^$*+?()[]{}|)").find(letter) != std::string_view::npos)
      pattern += '\\';
    pattern += letter;
  }
  return pattern;
}

bool is_expert(std::string_view module) {
  const std::vector<std::string_view> words = words_of(module);
  return std::ranges::adjacent_find(words, [](std::string_view word, std::string_view next) {
           return word == "experts" && is_number(next);
         }) != words.end();
}

std::vector<std::string> target_patterns(std::string_view module) {
  const std::vector<std::string_view> words = words_of(module);
  if (!is_in_a_layer(module))
    return {R"(re:(.*\.)?)" + as_pattern(words.back()) + "$", std::string(module)};
  const std::string_view layer = *std::ranges::find_if(words, is_number);
  const std::string_view parent = words[words.size() - 2];
  std::string end =
      (is_number(parent) ? R"(\d+)" : as_pattern(parent)) + R"(\.)" + as_pattern(words.back());
  if (is_expert(module)) end = R"(experts\.\d+\.\w+)";
  // No number may come before the layer's.
  return {concat(R"(re:.*\.)", end, '$'),
          concat(R"(re:(?:(?!\.\d+\.).)*(?=\.)", layer, R"(\.).*\.)", end, '$'),
          std::string(module)};
}

std::array<std::string_view, 3> expert_names(const Json& config) {
  if (in_transformers(model_type_of(config)).numbered_experts) return {"w1", "w3", "w2"};
  return {"gate_proj", "up_proj", "down_proj"};
}

std::vector<std::string> ignore_patterns(std::span<const std::string> plain,
                                         std::span<const QuantizedModule> quantized) {
  std::set<std::string> taken;
  std::string outside = R"(re:(?!.*\.\d+\.))";
  for (const auto& [module, layout] : quantized) {
    for (std::string& mark : marks_of(module)) taken.insert(std::move(mark));
    if (!is_in_a_layer(module))
      outside += R"((?!(.*\.)?)" + as_pattern(words_of(module).back()) + "$)";
  }
  // Some families' `gate` goes by this name once it is loaded.
  std::set<std::string> chosen = {"router"};
  for (const std::string& module : plain) {
    if (!is_in_a_layer(module)) continue;
    const std::vector<std::string> marks = marks_of(module);
    const auto free =
        std::ranges::find_if(marks, [&](auto& mark) { return !taken.contains(mark); });
    if (free != marks.end()) chosen.insert(*free);
  }
  // All else that lies outside the numbered layers, such as a tied head, which has no tensor.
  std::vector<std::string> patterns = {outside + ".+"};
  for (const std::string& mark : chosen)
    patterns.push_back(R"(re:(.*\.)?)" + as_pattern(mark) + R"((\..*)?$)");
  return patterns;
}

std::string transformers_fault(const Json& config, std::span<const std::string> plain,
                               std::span<const QuantizedModule> quantized) {
  const std::string type = model_type_of(config);
  const QuantizedLoading handling = in_transformers(type).quantized;
  const bool has_table = std::ranges::any_of(
      quantized, [](const QuantizedModule& module) { return !is_in_a_layer(module.name); });
  if (has_table) return "it ties and initializes embeddings and heads as if they were not packed";
  if (quantized.empty() || handling == QuantizedLoading::KeepsExperts) return "";
  // It splits or renames these families' projections.
  if (type == "deepseek_v4" || type == "hrm_text")
    return "it loses the scales of this family's projections";
  // It never loads a draft layer.
  const bool some_plain = std::ranges::any_of(plain, [&](const std::string& module) {
    return is_expert(module) && !is_draft(config, module);
  });
  if (some_plain) return "it skips the experts' matrices that are not quantized";
  const auto first = std::ranges::find_if(quantized, is_expert, &QuantizedModule::name);
  if (first == quantized.end()) return "";
  if (handling == QuantizedLoading::NeedsStacks) return "it skips this family's quantized experts";
  const quant::Layout& layout = first->layout;
  const quant::FormatInfo& info = quant::info_of(layout.encoding);
  const bool differ = std::ranges::any_of(quantized, [&](const QuantizedModule& other) {
    return is_expert(other.name) && (&quant::info_of(other.layout.encoding) != &info ||
                                     other.layout.group_size != layout.group_size ||
                                     other.layout.encoding.offset != layout.encoding.offset);
  });
  if (differ) return "it decodes all experts in one format";
  if (info.has_global_scale()) return "it drops the experts' global scales";
  if (info.element == quant::Element::E4M3 && layout.group_size > 0)
    return "it takes FP8 experts to have one scale a row";
  return layout.encoding.offset != quant::Offset::None ? "it drops the experts' zero points" : "";
}

std::string refusal_for_transformers(std::string_view cause) {
  // transformers alone prefers a nested config to the one around it. It takes a group that is a
  // list for a preset, and its error for an unknown one quotes the name.
  const std::string message =
      concat("(transformers would misread this checkpoint: ", cause, ". Load it with Turnout)");
  return R"("quantization_config": {"config_groups": {)" + json_string(message) + ": []}}";
}

}  // namespace turnout::checkpoint
