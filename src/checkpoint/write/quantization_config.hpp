// The `quantization_config` of a compressed-tensors checkpoint.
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
};

/// The text of a config.json with a `quantization_config` for these modules, in place of any that
/// it had. The rest stays as it was. With a `fault`, transformers raises an error that gives it.
[[nodiscard]] std::string with_quantization(const std::string& config,
                                            const WrittenModules& modules, std::string_view fault);

}  // namespace turnout::checkpoint
