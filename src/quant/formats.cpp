#include "quant/formats.hpp"

#include <string>

#include "base/fail.hpp"

namespace turnout {

using quant::FormatInfo;
using quant::kFormats;

const FormatInfo& quant::info_of(Format format) {
  const auto* found = std::ranges::find(kFormats, format, &FormatInfo::format);
  if (found == kFormats.end())
    fail(ErrorCode::InvalidArgument, "Format: ", static_cast<int>(format),
         " is no format's number");
  return *found;
}

std::vector<int> quant::unsigned_widths() {
  std::vector<int> widths;
  for (const ElementTraits& traits : kElements) {
    if (traits.is_unsigned) widths.push_back(traits.bits);
  }
  return widths;
}

quant::Element quant::element_of(std::string_view name, const FormatInfo& info, int bits) {
  if (bits == 0) return info.element;
  if (!info.has_widths()) {
    fail(ErrorCode::InvalidArgument, name, ": bits is ", bits, ", but ", info.name,
         " has one width; leave it out");
  }
  const auto* found = std::ranges::find_if(kElements, [&](const ElementTraits& traits) {
    return traits.is_unsigned && traits.bits == bits;
  });
  if (found != std::end(kElements)) return static_cast<Element>(found - std::begin(kElements));
  std::string known;
  for (const int width : unsigned_widths()) known += concat(known.empty() ? "" : ", ", width);
  fail(ErrorCode::InvalidArgument, name, ": bits is ", bits, ", but ", info.name, " takes ", known);
}

std::size_t quant::index_of(const Encoding& encoding) {
  Encoding decoded = encoding;
  decoded.reordered = false;
  return std::ranges::find(kEncodings, decoded) - kEncodings.begin();
}

Format parse_format(std::string_view name) {
  std::string known;
  for (const FormatInfo& info : kFormats) {
    if (info.name == name) return info.format;
    if (!known.empty()) known += &info == &kFormats.back() ? " or " : ", ";
    known += concat('"', info.name, '"');
  }
  fail(ErrorCode::InvalidArgument, "Format: unknown format \"", name, "\"; expected ", known);
}

std::string_view to_string(Format format) noexcept {
  const auto* found = std::ranges::find(kFormats, format, &FormatInfo::format);
  return found == kFormats.end() ? "unknown" : found->name;
}

}  // namespace turnout
