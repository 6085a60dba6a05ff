// What importers share to read a quantization config.
#pragma once

#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "checkpoint/json.hpp"

namespace turnout::checkpoint {

/// For names that producers spell in either case.
[[nodiscard]] std::string in_upper_case(std::string name);

/// The members of a member, or none if it is absent or null.
[[nodiscard]] std::vector<std::pair<std::string_view, Json>> members_of(const Json& settings,
                                                                        std::string_view key);
/// The strings of a member that is one string, or lists of them at any depth.
[[nodiscard]] std::vector<std::string> strings_of(const Json& settings, std::string_view key);

/// Refuses a key that turns on a rotation, an adapter or the like. Tools write each other's
/// layouts, so any of these keys may come with any quant_method.
void refuse_transforms(const Json& settings);
/// The same for a model's whole config, where AutoRound names the rotations of an unquantized one.
void refuse_rotations(const Json& config);

/// Whether settings that have no quant_method are MLX's.
[[nodiscard]] bool is_mlx(const Json& settings);

}  // namespace turnout::checkpoint
