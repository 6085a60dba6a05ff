// A format's name may end in the width of its codes, as "affine3" does, so that one word gives
// both.
#pragma once

#include <optional>
#include <string_view>

#include "base/fail.hpp"
#include "quant/formats.hpp"
#include "turnout/weight.hpp"

namespace turnout::python {

struct NamedFormat {
  Format format;
  int bits;  ///< 0 if neither the name nor the caller gives any.
};

inline NamedFormat parse_format_name(std::string_view name, std::optional<int> bits = {}) {
  if (bits == 0) fail(ErrorCode::InvalidArgument, "Format: bits is 0; leave it out");
  for (const int width : quant::unsigned_widths()) {
    if (name != concat(Format::Affine, width)) continue;
    if (bits.value_or(width) != width)
      fail(ErrorCode::InvalidArgument, "Format: bits is ", *bits, ", but the format is ", name);
    return {Format::Affine, width};
  }
  return {parse_format(name), bits.value_or(0)};
}

inline Rounding parse_rounding(std::string_view name) {
  if (name == "search") return Rounding::Search;
  if (name == "plain") return Rounding::Plain;
  fail(ErrorCode::InvalidArgument, "rounding is '", name, "'; expected 'search' or 'plain'");
}

}  // namespace turnout::python
