#pragma once

#include <optional>
#include <string_view>

#include "format_name.hpp"
#include "turnout/checkpoint.hpp"

namespace turnout::python {

inline LoadOptions load_options(Device device, std::optional<std::string_view> quantize,
                                std::optional<int> group_size = std::nullopt,
                                std::string_view rounding = "search") {
  LoadOptions options{
      .device = device, .group_size = group_size.value_or(0), .rounding = parse_rounding(rounding)};
  if (!quantize) return options;
  const NamedFormat named = parse_format_name(*quantize);
  options.quantize = named.format;
  options.bits = named.bits;
  return options;
}

}  // namespace turnout::python
