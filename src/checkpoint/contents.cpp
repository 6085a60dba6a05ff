#include "checkpoint/contents.hpp"

#include <algorithm>
#include <array>

#include "checkpoint/checkpoint_data.hpp"
#include "checkpoint/family_table.hpp"
#include "checkpoint/inspection.hpp"
#include "checkpoint/language_model.hpp"
#include "checkpoint/load.hpp"
#include "weight/parts.hpp"

namespace turnout::checkpoint {
namespace {

bool has_word(std::string_view module, std::initializer_list<std::string_view> wanted) {
  const std::vector<std::string_view> words = words_of(module);
  return std::ranges::find_first_of(words, wanted) != words.end();
}

}  // namespace

std::vector<std::string_view> words_of(std::string_view module) {
  std::vector<std::string_view> words;
  for (std::size_t begin = 0; begin <= module.size(); begin += words.back().size() + 1)
    words.push_back(module.substr(begin, module.find('.', begin) - begin));
  return words;
}

bool is_number(std::string_view word) {
  return !word.empty() && word.find_first_not_of("0123456789") == std::string_view::npos;
}

bool is_in_a_layer(std::string_view module) {
  const std::vector<std::string_view> words = words_of(module);
  return std::any_of(words.begin(), words.end() - 1, is_number);
}

bool is_in_a_tower(std::string_view module) {
  return std::ranges::any_of(
      std::array{"vision", "visual", "image", "audio", "speech", "projector"},
      [&](const char* part) { return module.find(part) != std::string::npos; });
}

QuantizePolicy::QuantizePolicy(const Checkpoint& checkpoint, const LoadOptions& options)
    : config_(detail::CheckpointData::of(checkpoint).config) {
  check_group_size_has_format(options);
  if (!options.quantize) return;
  const int group = detail::quantized_layout("quantize", *options.quantize,
                                             {options.group_size, false, options.bits}, {0, 0})
                        .group_size;
  // FP8's last group may be short.
  multiple_ = options.quantize == Format::Fp8 ? 1 : std::max(group, 1);
  // These families' projections are not nn.Linear, and GPT-2's are transposed.
  linear_ = !has_word(model_type_of(config_), {"gpt2", "gpt-sw3", "openai-gpt", "imagegpt",
                                               "decision_transformer", "clvp_decoder", "falcon"});
  usual_prefix_ = std::ranges::any_of(checkpoint.tensor_names(), [](const std::string& name) {
    return decoder_layer_of(name).has_value();
  });
}

bool QuantizePolicy::takes(std::string_view module, i64 columns) const {
  if (!linear_ || columns % multiple_ != 0) return false;
  const bool in_decoder = usual_prefix_ ? decoder_layer_of(module).has_value()
                                        : is_in_a_layer(module) && !is_in_a_tower(module);
  // A module under `gate` is a router. Zamba ties its shared blocks to modules that have no
  // tensors.
  return in_decoder && is_projection(module) && !is_draft(config_, module) &&
         !has_word(module, {"gate", "shared_transf", "shared_transformer"});
}

Contents contents_of(const Checkpoint& checkpoint, const LoadOptions& options) {
  const QuantizePolicy policy(checkpoint, options);
  const std::string type = model_type_of(detail::CheckpointData::of(checkpoint).config);
  Inspection found = inspect(checkpoint, !in_transformers(type).keeps_router);
  if (!found.problems.empty()) throw Error(ErrorCode::Checkpoint, found.problems[0]);
  Contents contents;
  contents.plain = std::move(found.tensors);
  for (const auto& [layer, block] : found.blocks) {
    contents.blocks.push_back(layer);
    contents.block_bytes[layer] = block.loaded_bytes;
    if (options.quantize && !block.quantized) contents.quantizable_blocks.push_back(layer);
  }
  for (const StoredWeight& weight : found.modules) {
    if (weight.is_quantized()) {
      contents.quantized.push_back(weight.module);
      contents.quantized_bytes[weight.module] = loaded_bytes(weight);
      continue;
    }
    contents.plain.push_back(weight.codes->name);
    if (policy.takes(weight.module, weight.shape[-1]))
      contents.quantizable.push_back(weight.module);
  }
  return contents;
}

}  // namespace turnout::checkpoint
