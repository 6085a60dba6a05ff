// The functions of the activations. Unlike those of <cmath>, a loop over them vectorizes, so they
// choose by bits and never branch.
#pragma once

#include <algorithm>
#include <cmath>
#include <numbers>

#include "base/float_bits.hpp"

namespace turnout::cpu {

/// e^x as (1 + fraction) x power.
struct Exponential {
  float fraction;
  float power;  ///< It is zero below about -87.7 and infinite above 88.4. NaN gives one of those.

  explicit Exponential(float value) {
    constexpr float kRounder = 0x1.8p23F;
    const float x = float_from(std::min(bits_of(value) & 0x7fffffffU, bits_of(88.5F)) |
                               (bits_of(value) & 0x80000000U));
    const float rounded = x * std::numbers::log2e_v<float> + kRounder;
    const float whole = rounded - kRounder;
    // The logarithm of 2 is in two parts, of which the first makes an exact product.
    const float rest = x - whole * 0.693359375F + whole * 2.1219444e-4F;
    float series = 1.0F / 5040;
    for (const float term : {1.0F / 720, 1.0F / 120, 1.0F / 24, 1.0F / 6, 0.5F, 1.0F})
      series = series * rest + term;
    fraction = series * rest;
    const int field = static_cast<int>(bits_of(rounded) - bits_of(kRounder)) + 127;
    power = float_from(static_cast<u32>(field & ~(field >> 31)) << 23);
  }

  [[nodiscard]] float value() const { return (1 + fraction) * power; }
  /// It keeps its precision for x near zero.
  [[nodiscard]] float minus_one() const { return fraction * power + (power - 1); }
};

/// The `Math` of backend/common/epilogues.hpp, within 5e-6 of each value.
struct VectorMath {
  static float relu(float value) { return std::max(value, 0.0F); }

  static float silu(float value, float slope) {
    return value / (1 + Exponential(-slope * value).value());
  }

  static float tanh(float value) {
    const float below = Exponential(-2 * std::abs(value)).minus_one();
    const u32 spoiled = std::isnan(value) ? ~0U : 0U;
    return float_from(bits_of(std::copysign(below / (below + 2), value)) | spoiled);
  }

  static float gelu(float value) {
    // The normal distribution's tail is e^(-x^2 / 2) times a polynomial in t, fitted up to 14.
    const float t = 4 / (4 + std::abs(value));
    float series = 0.02616936F;
    for (const float term : {-0.15490592F, 0.30030188F, -0.21038727F, 0.20481521F, 0.031677656F,
                             0.10405377F, 0.09847547F, 0.09979982F})
      series = series * t + term;
    const float tail = series * t * Exponential(-0.5F * value * value).value();
    return value * (0.5F + std::copysign(0.5F, value) - std::copysign(tail, value));
  }
};

}  // namespace turnout::cpu
