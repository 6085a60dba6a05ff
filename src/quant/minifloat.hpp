// Floats of up to 8 bits, without branches, so that loops over them vectorize. Freestanding.
#pragma once

#include "base/float_bits.hpp"
#include "base/integers.hpp"

namespace turnout::quant {

inline constexpr float kMaxE4M3 = 448.0F;

/// These order as the magnitudes do, with NaN above infinity.
inline int magnitude_bits(float value) { return static_cast<int>(bits_of(value) & 0x7fffffffU); }

inline bool is_finite(float value) { return magnitude_bits(value) < 0x7f800000; }

/// The bits of the larger of `largest` and the magnitude of `value`.
inline int max_magnitude(int largest, float value) {
  const int magnitude = magnitude_bits(value);
  return magnitude > largest ? magnitude : largest;
}

/// The bits of the smaller of `limit` and the magnitude of `value`.
inline int capped_magnitude(float value, float limit) {
  const int magnitude = magnitude_bits(value);
  return magnitude < magnitude_bits(limit) ? magnitude : magnitude_bits(limit);
}

inline float float_from_magnitude(int bits) { return float_from(static_cast<u32>(bits)); }

/// Rounds to nearest even, and saturates at `largest`.
template <int kExponentBits, int kMantissaBits>
inline u32 to_minifloat(float value, float largest) {
  constexpr int kLowestExponent = 127 + 2 - (1 << (kExponentBits - 1));
  const int magnitude = capped_magnitude(value, largest);
  const int exponent = magnitude >> 23 < kLowestExponent ? kLowestExponent : magnitude >> 23;
  // Floats near this one are as far apart as the results are, so the sum does the rounding.
  const float anchor = float_from_magnitude((exponent + 23 - kMantissaBits) << 23);
  const u32 steps = bits_of(float_from_magnitude(magnitude) + anchor) - bits_of(anchor);
  const u32 sign = bits_of(value) >> 31 << (kExponentBits + kMantissaBits);
  return sign | (steps + static_cast<u32>((exponent - kLowestExponent) << kMantissaBits));
}

template <int kExponentBits, int kMantissaBits>
inline float from_minifloat(u32 code) {
  constexpr u32 kSignBit = 1U << (kExponentBits + kMantissaBits);
  constexpr u32 kBias = (1U << (kExponentBits - 1)) - 1;
  const u32 magnitude = code & (kSignBit - 1);
  const u32 sign = (code & kSignBit) << (31 - kExponentBits - kMantissaBits);
#ifdef __CUDACC__
  // A GPU multiplies subnormals at full speed.
  return float_from(sign | magnitude << (23 - kMantissaBits)) * float_from((254 - kBias) << 23);
#else
  // A subnormal is the number of the lowest exponent with the same mantissa, less its leading one.
  const u32 leading_one = magnitude >> kMantissaBits == 0 ? 1U << kMantissaBits : 0U;
  const u32 widened = ((magnitude + leading_one) << (23 - kMantissaBits)) + ((127 - kBias) << 23);
  const u32 excess = leading_one == 0 ? 0U : (128 - kBias) << 23;
  return float_from(sign | bits_of(float_from(widened) - float_from(excess)));
#endif
}

inline u8 float_to_e4m3(float value) {
  return static_cast<u8>(to_minifloat<4, 3>(value, kMaxE4M3));
}
constexpr bool is_e4m3_nan(u8 code) { return (code & 0x7fU) == 0x7fU; }
/// For any code but NaN.
inline float e4m3_to_float(u8 code) { return from_minifloat<4, 3>(code); }

}  // namespace turnout::quant
