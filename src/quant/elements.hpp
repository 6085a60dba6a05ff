// A format's first axis: what one code is. Freestanding.
#pragma once

#include "base/float_bits.hpp"
#include "base/integers.hpp"
#include "quant/e2m1_bits.hpp"
#include "quant/minifloat.hpp"

namespace turnout::quant {

/// The unsigned ones come last.
enum class Element : u8 {
  E2M1,
  Int4,
  Int8,
  E4M3,
  BFloat16,
  Float16,
  Float32,
  UInt2,
  UInt3,
  UInt4,
  UInt5,
  UInt6,
  UInt8,
  Count
};

struct ElementTraits {
  int bits;
  /// The magnitude that a group's largest is scaled to, or 0 if the element takes no scale.
  float largest = 0;
  bool is_integer = false;
  bool has_nan = false;      ///< Whether a quantized code with all its magnitude bits set is NaN.
  bool is_unsigned = false;  ///< Such codes lie as streams.hpp says, whatever their width.

  [[nodiscard]] constexpr bool is_quantized() const { return largest > 0; }
  /// The code of zero. Signed integers are stored plus half their range.
  [[nodiscard]] constexpr u32 zero() const {
    return is_integer && !is_unsigned ? 1U << (bits - 1) : 0;
  }
};

constexpr ElementTraits unsigned_traits(int bits) {
  return {bits, static_cast<float>((1 << bits) - 1), true, false, true};
}

inline constexpr ElementTraits kElements[] = {{4, 6},
                                              {4, 7.5F, true},
                                              {8, 127, true},
                                              {8, kMaxE4M3, false, true},
                                              {16},
                                              {16},
                                              {32},
                                              unsigned_traits(2),
                                              unsigned_traits(3),
                                              unsigned_traits(4),
                                              unsigned_traits(5),
                                              unsigned_traits(6),
                                              unsigned_traits(8)};

constexpr ElementTraits traits_of(Element element) { return kElements[static_cast<int>(element)]; }

/// For a quantized element: whether it is NaN, or has too many bits.
constexpr bool is_bad_code(Element element, u32 code) {
  const ElementTraits traits = traits_of(element);
  const u32 magnitudes = ~0U >> (33 - traits.bits);
  return code > 2 * magnitudes + 1 || (traits.has_nan && (code & magnitudes) == magnitudes);
}

/// For any code but NaN. An integer's zero point is taken off before it is converted.
template <Element kElement>
float value_of(u32 code, int zero_point = 0) {
  if constexpr (kElement == Element::E2M1) return from_minifloat<2, 1>(code);
  if constexpr (kElement == Element::E4M3) return e4m3_to_float(static_cast<u8>(code));
  if constexpr (kElement == Element::BFloat16) return bf16_to_float(static_cast<u16>(code));
  if constexpr (kElement == Element::Float16) return fp16_to_float(static_cast<u16>(code));
  if constexpr (kElement == Element::Float32) return float_from(code);
  constexpr auto kZero = static_cast<int>(traits_of(kElement).zero());
  return static_cast<float>(static_cast<int>(code) - kZero - zero_point);
}

/// Rounds to nearest even. A quantized element saturates.
template <Element kElement>
u32 code_of(float value, int zero_point = 0) {
  if constexpr (kElement == Element::E2M1)
    return to_minifloat<2, 1>(value, traits_of(kElement).largest);
  if constexpr (kElement == Element::E4M3) return float_to_e4m3(value);
  if constexpr (kElement == Element::BFloat16) return float_to_bf16(value);
  if constexpr (kElement == Element::Float16) return float_to_fp16(value);
  if constexpr (kElement == Element::Float32) return bits_of(value);
  constexpr auto kZero = static_cast<int>(traits_of(kElement).zero());
  // Floats near 2^23 are whole numbers, so the sum does the rounding.
  const float magnitude = float_from_magnitude(capped_magnitude(value, 127));
  const auto steps = static_cast<int>(bits_of(magnitude + 0x1p23F) - bits_of(0x1p23F));
  const int code = (bits_of(value) >> 31 == 0 ? steps : -steps) + zero_point + kZero;
  return code < 0 ? 0 : (code < 2 * kZero ? code : 2 * kZero - 1);
}

/// The same for an unsigned element, whose largest code is `top`.
inline u32 unsigned_code_of(float value, float top, int zero_point = 0) {
  const auto lowest = static_cast<float>(-zero_point);
  const float within = value < lowest ? lowest : (value > top + lowest ? top + lowest : value);
  return bits_of(within + 0x1.8p23F) - bits_of(0x1.8p23F) + zero_point;
}

/// Where in its word a code starts, unless it is E2M1 or unsigned. A word holds four registers of
/// 4-bit codes, and two of bytes.
constexpr int code_shift(int bits, int reg, int half) {
  return bits == 32 ? 0 : half * 16 + reg * bits % 16;
}

/// The bits of a word that hold one register of the A operand, whose codes are the halves of
/// `pair`. A 32-bit code has a word of its own.
template <Element kElement>
constexpr u32 place(u32 pair, int reg) {
  if constexpr (kElement == Element::E2M1) return place_e2m1(pair, reg);
  return pair << code_shift(traits_of(kElement).bits, reg, 0);
}

/// `place` for each register, of each byte that holds two 4-bit codes.
template <Element kElement>
inline constexpr auto kPlacedNibbles = [] {
  struct {
    u32 at[4][256];
  } table = {};
  for (u32 i = 0; i < 4 * 256; ++i) {
    table.at[i / 256][i % 256] =
        place<kElement>(i % 16 | i / 16 % 16 << 16, static_cast<int>(i / 256));
  }
  return table;
}();

/// The code in one half of one register.
template <Element kElement>
u32 extract(u32 word, int reg, int half) {
  if constexpr (kElement == Element::E2M1) return e2m1_code(word, reg, half);
  constexpr int kBits = traits_of(kElement).bits;
  return word >> code_shift(kBits, reg, half) & ~0U >> (32 - kBits);
}

/// Returns `work.operator()<element>()`. The first unsigned element stands for them all, so that
/// code which need not be fast is compiled once, and reads the width from its layout.
template <int kNumber = 0, class Work>
auto with_element(Element element, const Work& work) {
  constexpr auto kOwn = static_cast<Element>(kNumber);
  if constexpr (!traits_of(kOwn).is_unsigned) {
    if (element != kOwn) return with_element<kNumber + 1>(element, work);
  }
  return work.template operator()<kOwn>();
}

/// Calls `work.operator()<bits>()`, for an unsigned element.
template <int kNumber = static_cast<int>(Element::Count) - 1, class Work>
void with_width(Element element, const Work& work) {
  if constexpr (kElements[kNumber - 1].is_unsigned) {
    if (element != static_cast<Element>(kNumber)) return with_width<kNumber - 1>(element, work);
  }
  constexpr int kBits = kElements[kNumber].bits;
  work.template operator()<kBits>();
}

}  // namespace turnout::quant
