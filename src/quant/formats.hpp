// The named formats: each is an element, a scale type with its group, and its kinds of offset.
#pragma once

#include <algorithm>
#include <array>
#include <string_view>
#include <vector>

#include "quant/layout.hpp"
#include "turnout/format.hpp"
#include "turnout/tensor.hpp"

namespace turnout::quant {

struct FormatInfo {
  Format format;
  std::string_view name;
  Element element;
  /// These two are the defaults. Float scales also come in other types, and one for each row.
  ScaleType scale = ScaleType::None;
  int group_size = 0;
  bool zero_points = false;  ///< Whether it may have them, in place of `offset`.
  Offset offset = Offset::None;

  [[nodiscard]] constexpr Encoding encoding() const {
    return {element, scale, chunk_scales_for(group_size), offset};
  }
  /// Whether its element is only the default among the unsigned ones.
  [[nodiscard]] constexpr bool has_widths() const { return traits_of(element).is_unsigned; }
  [[nodiscard]] constexpr bool takes(Element other) const {
    return other == element || (has_widths() && traits_of(other).is_unsigned);
  }
  /// Whether it may have one scale for each row.
  [[nodiscard]] constexpr bool takes_whole_rows() const {
    return encoding().has_float_scales() && !has_widths();
  }
  [[nodiscard]] constexpr bool is_quantized() const { return traits_of(element).is_quantized(); }
  [[nodiscard]] constexpr bool has_global_scale() const { return scale == ScaleType::E4M3; }
  /// Whether its groups are blocks, of which the last may be cut short.
  [[nodiscard]] constexpr bool has_blocks() const { return scale == ScaleType::BlockFloat32; }
  /// Whether it takes groups of 32, 64 and 128.
  [[nodiscard]] constexpr bool has_free_groups() const {
    return encoding().has_float_scales() && !has_blocks();
  }

  /// The type of its codes in their public form. Those of 4-bit floats lie two to a byte.
  [[nodiscard]] constexpr DType code_dtype() const {
    if (is_quantized()) return traits_of(element).zero() > 0 ? DType::Int8 : DType::UInt8;
    if (element == Element::Float32) return DType::Float32;
    return element == Element::BFloat16 ? DType::BFloat16 : DType::Float16;
  }
};

inline constexpr auto kFormats = std::to_array<FormatInfo>({
    {Format::Nvfp4, "nvfp4", Element::E2M1, ScaleType::E4M3, 16},
    {Format::Mxfp4, "mxfp4", Element::E2M1, ScaleType::E8M0, 32},
    {Format::W4, "w4", Element::Int4, ScaleType::BFloat16, 32, true},
    {Format::W8, "w8", Element::Int8, ScaleType::Float16, 32},
    {Format::Affine, "affine", Element::UInt4, ScaleType::BFloat16, 32, true, Offset::Bias},
    {Format::Fp8, "fp8", Element::E4M3, ScaleType::BlockFloat32, kBlockSize},
    {Format::Mxfp8, "mxfp8", Element::E4M3, ScaleType::E8M0, 32},
    {Format::BFloat16, "bf16", Element::BFloat16},
    {Format::Float16, "fp16", Element::Float16},
    {Format::Float32, "fp32", Element::Float32},
});

/// Throws for a value that is none of the enum's.
[[nodiscard]] const FormatInfo& info_of(Format format);

/// The format of a packed weight.
[[nodiscard]] constexpr const FormatInfo& info_of(const Encoding& encoding) {
  return *std::ranges::find_if(kFormats, [&](const FormatInfo& info) {
    return info.takes(encoding.element) &&
           (encoding.has_float_scales() ? info.encoding().has_float_scales()
                                        : info.scale == encoding.scale);
  });
}

/// Calls `visit(encoding)` for every way in which any format can be stored.
template <class Visit>
constexpr void for_each_encoding(const Visit& visit) {
  const auto visit_float_scales = [&](const FormatInfo& info, Element element, Offset offset) {
    if (info.takes_whole_rows()) visit({element, ScaleType::None, 0, offset});
    if (!info.has_free_groups()) return;
    for (const ScaleType scale : {ScaleType::BFloat16, ScaleType::Float16, ScaleType::Float32}) {
      for (const int scales : {1, 2}) visit({element, scale, scales, offset});
    }
  };
  for (const FormatInfo& info : kFormats) {
    if (!info.has_free_groups()) visit(info.encoding());
    if (info.has_blocks()) visit({info.element, ScaleType::Float32, 1});
    if (!info.encoding().has_float_scales()) continue;
    for (int number = 0; number < static_cast<int>(Element::Count); ++number) {
      const auto element = static_cast<Element>(number);
      if (!info.takes(element)) continue;
      visit_float_scales(info, element, info.offset);
      if (info.zero_points) visit_float_scales(info, element, Offset::ZeroPoint);
    }
  }
}

inline constexpr auto kEncodings = [] {
  constexpr std::size_t kCount = [] {
    std::size_t count = 0;
    for_each_encoding([&](const Encoding& /*encoding*/) { ++count; });
    return count;
  }();
  std::array<Encoding, kCount> all;
  auto* next = all.data();
  for_each_encoding([&](const Encoding& encoding) { *next++ = encoding; });
  return all;
}();

/// A format's element with codes of this width, or for 0 its own. `name` starts the message.
[[nodiscard]] Element element_of(std::string_view name, const FormatInfo& info, int bits);

/// What options give as `bits`: 0 unless the format has a choice.
[[nodiscard]] constexpr int chosen_bits(const Encoding& encoding) {
  return traits_of(encoding.element).is_unsigned ? encoding.code_bits() : 0;
}

/// The widths of the unsigned elements.
[[nodiscard]] std::vector<int> unsigned_widths();

/// Its place in `kEncodings`.
[[nodiscard]] std::size_t index_of(const Encoding& encoding);

}  // namespace turnout::quant
