// From an `Activation` to what the back ends take.
#pragma once

#include <string_view>

#include "backend/common/epilogues.hpp"
#include "turnout/moe.hpp"

namespace turnout::detail {

/// Refuses a constant that is out of range, or that its kind would ignore.
void check_activation(std::string_view operation, const Activation& activation);

[[nodiscard]] backend::Epilogue epilogue_of(const Activation& activation);
[[nodiscard]] backend::Clamp clamp_of(const Activation& activation);

}  // namespace turnout::detail
