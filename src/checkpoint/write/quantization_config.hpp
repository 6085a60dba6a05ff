// A written checkpoint's `quantization_config`.
#pragma once

#include <string>
#include <vector>

#include "checkpoint/json.hpp"
#include "checkpoint/write/other_loaders.hpp"

namespace turnout::checkpoint {

/// A written model's modules, by their names in the output.
struct WrittenModules {
  std::vector<QuantizedModule> quantized;
  std::vector<std::string> plain;    ///< The other matrices.
  std::vector<std::string> ignored;  ///< Those, and any other module with a weight.

  /// Notes a tensor that is not quantized.
  void add_plain(const std::string& tensor, const Dims& shape);
  /// Call it last. A tied head has no tensor, but is still a linear layer.
  void add_tied_head();
  /// One that stands for most of the quantized: the first expert, or else the first in a layer.
  [[nodiscard]] const QuantizedModule& usual() const;
};

/// That of compressed-tensors. With a `fault`, transformers raises an error that gives it.
[[nodiscard]] std::string compressed_settings(const WrittenModules& modules,
                                              std::string_view fault);

/// The text of a config.json without any settings of quantization.
[[nodiscard]] std::string without_quantization(const std::string& config);
/// The same text with one more member. The rest stays as it was.
[[nodiscard]] std::string with_member(const std::string& config, std::string_view key,
                                      const std::string& value);

/// With a line for each entry of `members`, nested `depth` deep.
[[nodiscard]] std::string json_object(const std::vector<std::string>& members, int depth);

template <class Texts>
std::string json_items(const Texts& texts, std::string_view separator) {
  std::string items;
  for (const std::string& text : texts)
    items.append(items.empty() ? "" : separator).append(json_string(text));
  return items;
}

}  // namespace turnout::checkpoint
