// A format's other two axes: the scale of a group of codes, and its offset. Freestanding, so that
// the CPU and the GPU give the same bits. No product here feeds a sum, so none becomes an FMA.
//
// value = (code - zero point) x scale x global scale + bias. The packed layout stores each scale
// and bias relative to a float32 row scale, which the epilogue applies. That keeps decoded weights
// within float16.
#pragma once

#include "base/float_bits.hpp"
#include "base/integers.hpp"
#include "quant/elements.hpp"

namespace turnout::quant {

enum class ScaleType : u8 {
  None,  ///< The row scale is the only one.
  /// E4M3 under a global scale. It is stored as unsigned E5M3, in which every E4M3 magnitude is
  /// normal, and its sign moves to the codes.
  E4M3,
  E8M0,  ///< A power of two. A row's largest is stored as byte 254, which stands for 2^7.
  // The row scale of these is the power of two that puts the largest in (32752, 65504].
  BFloat16,
  Float16,
  Float32,
  BlockFloat32,  ///< The same for all the rows of a panel, and stored once.
};

/// The rows and the columns that share a `BlockFloat32` scale in its public form.
inline constexpr int kBlockSize = 128;

constexpr int bytes_of(ScaleType type) {
  constexpr int kBytes[] = {0, 1, 1, 2, 2, 4, 4};
  return kBytes[static_cast<int>(type)];
}

enum class Offset : u8 { None, ZeroPoint, Bias };

struct Group {
  float scale = 0;
  int zero_point = 0;
  float bias = 0;
};

/// Rounds correctly, whatever the compiler's options.
inline float divide(float dividend, float divisor) {
#ifdef __CUDACC__
  return __fdiv_rn(dividend, divisor);
#else
  return dividend / divisor;
#endif
}

inline int exponent_field(float value) { return magnitude_bits(value) >> 23; }

/// 2^(byte - 127), for a byte below 255.
inline float e8m0_to_float(int byte) {
  return byte <= 0 ? 0x1p-127F : float_from_magnitude(byte << 23);
}

inline float at_least_normal(float value) { return value < 0x1p-126F ? 0x1p-126F : value; }

// Choosing scales. `largest` is the largest magnitude of a matrix or a group.

/// It is a normal number, so that tiny matrices keep their precision.
inline float global_scale_for(Element element, float largest) {
  if (largest == 0) return 1;
  return at_least_normal(divide(largest, traits_of(element).largest * kMaxE4M3));
}

/// `step` as a number of a float type. It is not zero, and is infinite if it is too large.
inline float round_scale(float step, ScaleType type) {
  if (type == ScaleType::Float16) {
    const u16 bits = float_to_fp16(step);
    return fp16_to_float(bits == 0 ? u16{1} : bits);
  }
  const float normal = at_least_normal(step);
  return type == ScaleType::BFloat16 ? bf16_to_float(float_to_bf16(normal)) : normal;
}

inline float scale_for(Element element, ScaleType type, float largest, float global_scale = 1) {
  const float top = traits_of(element).largest;
  if (type == ScaleType::E8M0) {
    // The smallest that keeps the mantissa below 1.75 in the top binade. Clipping a 4-bit float
    // from 7 to 6 loses no more than twice the scale would, and small values keep their finer
    // steps.
    return e8m0_to_float(((magnitude_bits(largest) + 0x200000) >> 23) - exponent_field(top) + 127);
  }
  if (largest == 0) return 0;
  if (type != ScaleType::E4M3) return round_scale(divide(largest, top), type);
  return e4m3_to_float(float_to_e4m3(divide(divide(largest, top), global_scale)));
}

/// Integer codes that span from -`below` to `above`, neither of which is negative.
template <Element kElement>
Group asymmetric_group(ScaleType type, float below, float above) {
  if (below == 0 && above == 0) return {};
  constexpr auto kZero = static_cast<int>(traits_of(kElement).zero());
  constexpr float kSteps = 2 * kZero - 1;
  const float scale = round_scale(divide(below, kSteps) + divide(above, kSteps), type);
  return {scale, static_cast<int>(code_of<kElement>(divide(below, scale), -kZero)) - kZero};
}

/// Unsigned codes up to `top` that span from `lowest` to `highest`.
inline Group unsigned_group(ScaleType type, Offset offset, float top, float lowest, float highest) {
  const auto scale_from = [&](float first, float last) {
    return last > first ? round_scale(divide(last, top) - divide(first, top), type) : 0;
  };
  if (offset == Offset::Bias) {
    float bias = type == ScaleType::Float16 ? fp16_to_float(float_to_fp16(lowest)) : lowest;
    if (type == ScaleType::BFloat16) bias = bf16_to_float(float_to_bf16(lowest));
    return {scale_from(bias, highest), 0, bias};
  }
  const float scale = scale_from(lowest < 0 ? lowest : 0, highest > 0 ? highest : 0);
  return {scale, scale == 0 ? 0 : static_cast<int>(unsigned_code_of(divide(-lowest, scale), top))};
}

/// A scale's bits in its public form.
inline u32 scale_bits(ScaleType type, float scale) {
  if (type == ScaleType::E4M3) return float_to_e4m3(scale);
  if (type == ScaleType::E8M0) return exponent_field(scale);
  if (type == ScaleType::BFloat16) return float_to_bf16(scale);
  return type == ScaleType::Float16 ? float_to_fp16(scale) : bits_of(scale);
}

// Storing them.

inline constexpr int kTopE8M0 = 254;
inline constexpr u32 kE5M3Bias = (127 - 22) << 3;

/// For a row whose largest group scale, or for an unquantized one whose largest value, is
/// `largest`. Under E4M3 scales it is the global scale instead.
inline float row_scale_for(Element element, ScaleType type, float largest) {
  if (type == ScaleType::E8M0) return e8m0_to_float(exponent_field(largest)) * 0x1p-7F;
  if (largest == 0 || element == Element::Float16) return 1;
  // The sum carries into the exponent just when the mantissa is above that of 65504. Values stay
  // below 2^15, where float16 holds them.
  const int field = traits_of(element).is_quantized()
                        ? ((magnitude_bits(largest) + 0x1fff) >> 23) - 15
                        : exponent_field(largest) - 14;
  return at_least_normal(e8m0_to_float(field));
}

/// What brings a row's largest E4M3 scale into the top binade, as far as its row scale stays
/// normal.
inline int row_shift_for(float largest, float global_scale) {
  const int wanted = largest == 0 ? 0 : exponent_field(kMaxE4M3) - exponent_field(largest);
  const int room = exponent_field(global_scale) - 1;
  return room < 0 ? 0 : (room < wanted ? room : wanted);
}

inline u32 store_scale(ScaleType type, float scale, float row_scale) {
  if (type == ScaleType::E4M3) return scale == 0 ? 0 : (magnitude_bits(scale) >> 20) - kE5M3Bias;
  if (type == ScaleType::E8M0) {
    // Only a group of zeros can be above the row's largest.
    const int below = exponent_field(row_scale * 0x1p7F) - exponent_field(scale);
    return kTopE8M0 - (below < 0 ? 0 : below);
  }
  return scale_bits(type, divide(scale, row_scale));
}

/// The inverse of `store_scale`, where that was exact.
inline float load_scale(ScaleType type, u32 bits, float row_scale) {
  if (type == ScaleType::E4M3) return bits == 0 ? 0 : float_from((bits + kE5M3Bias) << 20);
  if (type == ScaleType::E8M0) {
    return e8m0_to_float(exponent_field(row_scale * 0x1p7F) - kTopE8M0 + static_cast<int>(bits));
  }
  if (type == ScaleType::BFloat16) return bf16_to_float(static_cast<u16>(bits)) * row_scale;
  return (type == ScaleType::Float16 ? fp16_to_float(static_cast<u16>(bits)) : float_from(bits)) *
         row_scale;
}

// Unsigned codes have a bias or a zero point for each scale, as a float of its type.

/// What counts towards a row's largest scale, so that any code x scale + bias fits float16.
inline float reach_of(const Group& group) {
  return float_from_magnitude(max_magnitude(magnitude_bits(group.scale), group.bias * 0x1p-8F));
}

/// What an offset is stored times: the factor that a GPU's decoder has on the codes as it adds it.
constexpr float offset_unit(ScaleType type, Offset offset) {
  if (offset == Offset::ZeroPoint) return -0x1p-9F;
  return type == ScaleType::BFloat16 ? 0x1p-21F : 0x1p-9F;
}

inline u32 store_offset(ScaleType type, Offset offset, const Group& group, float row_scale) {
  if (group.bias == 0 && group.zero_point == 0) return 0;
  const float own =
      offset == Offset::Bias ? divide(group.bias, row_scale) : static_cast<float>(group.zero_point);
  return scale_bits(type, own * offset_unit(type, offset));
}

/// The inverse of `store_offset`, where that was exact. It leaves the scale out.
inline Group load_offset(ScaleType type, Offset offset, u32 bits, float row_scale) {
  const float own = load_scale(type, bits, 1 / offset_unit(type, offset));
  return offset == Offset::Bias ? Group{0, 0, own * row_scale} : Group{0, static_cast<int>(own)};
}

}  // namespace turnout::quant
