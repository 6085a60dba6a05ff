// What a written config must say, so that transformers loads the right model or none.
#pragma once

#include <array>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/json.hpp"
#include "quant/layout.hpp"

namespace turnout::checkpoint {

struct QuantizedModule {
  std::string name;
  quant::Layout layout;
};

/// A regular expression that matches the text.
[[nodiscard]] std::string as_pattern(std::string_view text);

/// Whether it is one of a numbered, routed expert's matrices.
[[nodiscard]] bool is_expert(std::string_view module);

/// Patterns for the config's `targets` that match the module, from the widest to its own name.
[[nodiscard]] std::vector<std::string> target_patterns(std::string_view module);

/// The names of an expert's gate, up and down that transformers and vLLM look for.
[[nodiscard]] std::array<std::string_view, 3> expert_names(const Json& config);

/// Patterns for the config's `ignore` that match the `plain` matrices and none of the `quantized`.
/// Loaders match their own module names, whose prefixes differ from a checkpoint's. If a plain
/// module is not matched, they leave its weight uninitialized.
[[nodiscard]] std::vector<std::string> ignore_patterns(std::span<const std::string> plain,
                                                       std::span<const QuantizedModule> quantized);

/// Why transformers would load another model than the one written, or "" if it would not.
[[nodiscard]] std::string transformers_fault(const Json& config, std::span<const std::string> plain,
                                             std::span<const QuantizedModule> quantized);

/// A member of `quantization_config` that makes transformers raise an error with this cause.
[[nodiscard]] std::string refusal_for_transformers(std::string_view cause);

}  // namespace turnout::checkpoint
