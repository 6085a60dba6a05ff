// Chooses a group's scale and offset among a few candidates, for the least squared error.
// Freestanding. Errors are measured in fixed point, so the CPU and the GPU agree on every choice,
// and a CPU takes eight values at once. The only products that feed a sum are exact.
#pragma once

#include "base/integers.hpp"
#include "base/unroll.hpp"
#include "quant/scales.hpp"
#include "quant/strided_rows.hpp"

namespace turnout::quant {

/// Whether a search pays. The error of 8-bit codes is too small to matter, and a power of two has
/// no neighbour near enough to win, unless some columns count for more than others.
constexpr bool gains_by_search(Element element, ScaleType type, bool has_importance) {
  return traits_of(element).bits < 8 && type != ScaleType::None &&
         (type != ScaleType::E8M0 || has_importance);
}

/// The first is plain rounding's, and wins a tie. So what that holds exactly stays exact.
template <int kCount>
struct Candidates {
  Group at[kCount];
};

/// Some steps along the E4M3 numbers. The top one stays: it is that of a matrix's largest value,
/// from which the global scale can then be found again.
inline float e4m3_neighbour(float scale, int steps) {
  constexpr int kTop = 0x7e;
  const int own = float_to_e4m3(scale);
  const int code = own == kTop || own + steps > kTop ? kTop : own + steps;
  return code < 8 ? static_cast<float>(code) * 0x1p-9F
                  : float_from_magnitude((code + (120 << 3)) << 20);
}

inline constexpr int kFewestE4M3Steps = -1;
inline constexpr int kMostE4M3Steps = 6;

/// They put the largest value near 6, or near 4, below which E2M1's steps are finer.
inline Candidates<6> e4m3_candidates(float plain) {
  constexpr int kSteps[] = {0, kFewestE4M3Steps, 1, 4, 5, kMostE4M3Steps};
  Candidates<6> all;
  TURNOUT_UNROLL
  for (int i = 0; i < 6; ++i) all.at[i] = {e4m3_neighbour(plain, kSteps[i])};
  return all;
}

/// For signed 4-bit codes. The value of the largest magnitude goes to the negative side, which has
/// one more code. So the scale is negative if that value is positive.
inline Candidates<7> int4_candidates(ScaleType type, float plain, float below, float above) {
  constexpr float kReaches[] = {8, 7, 7.25F, 8.25F, 8.5F, 9};
  Candidates<7> all = {{{plain}}};
  TURNOUT_UNROLL
  for (int i = 0; i < 6; ++i) {
    const float scale = round_scale(divide(above > below ? above : below, kReaches[i]), type);
    all.at[i + 1] = {above > below ? -scale : scale};
  }
  return all;
}

/// For codes with an offset: `span` of ranges whose ends have moved by part of a step.
template <class Span>
Candidates<6> range_candidates(const Group& plain, float lowest, float highest, const Span& span) {
  // Inwards. They are powers of two, and no pair widens the range.
  constexpr float kMoves[][2] = {
      {0.5F, 0}, {0, 0.5F}, {0.25F, 0.25F}, {0.5F, 0.5F}, {0.25F, -0.25F}};
  Candidates<6> all = {{plain}};
  const float step = plain.scale;
  TURNOUT_UNROLL
  for (int i = 0; i < 5; ++i)
    all.at[i + 1] = span(lowest + kMoves[i][0] * step, highest - kMoves[i][1] * step);
  return all;
}

/// No scale that can win has a larger magnitude, with or without a zero point.
inline float largest_int4_candidate(ScaleType type, float largest) {
  if (largest == 0) return 0;
  const float scale = round_scale(divide(largest, 7), type);
  return is_finite(scale) ? scale : 65504;
}

/// For each column, how much its error counts: a factor of the distance, in 15 bits, of which each
/// group has the largest. Null counts all alike. Only the CPU has any, as it quantizes checkpoints.
using Importance = const short*;

/// Measures candidates against a group's values.
template <Element kElement>
class GroupSearch {
 public:
  /// `bits` is the width of a code.
  GroupSearch(int bits, float global_scale) : one_(1 << (12 - bits)), global_scale_(global_scale) {}

  /// Whether its fixed point holds the values from `lowest` to `highest`. It does unless the scale
  /// is zero or tiny, or a rounded bias has left the range.
  [[nodiscard]] bool holds(const Group& plain, float lowest, float highest) const {
    const float unit = plain.scale * global_scale_;
    const int codes = kCodes / one_;
    const float reach = unit * static_cast<float>(codes);
    return unit > 0x1p-100F && plain.bias - lowest <= reach && highest - plain.bias <= reach;
  }

  /// `values(step)` gives each of the group's `steps`. `importance` starts at its first column.
  template <int kCount, class Values>
  [[nodiscard]] Group best(const Candidates<kCount>& all, int steps, const Values& values,
                           Importance importance) const {
    const Group& plain = all.at[0];
    Grid grids[kCount];
    float errors[kCount] = {};
    TURNOUT_UNROLL
    for (int i = 0; i < kCount; ++i) grids[i] = grid_of(all.at[i], plain);
    const float factor = divide(static_cast<float>(4 * one_), plain.scale * global_scale_);
#ifdef __CUDACC__
#pragma unroll 1
#endif
    for (int step = 0; step < steps; ++step) {
      const Step<Fixed> places = places_of(values(step), plain.bias, factor);
      const Importance own = importance == nullptr ? nullptr : importance + step * kStepColumns;
      TURNOUT_UNROLL
      for (int i = 0; i < kCount; ++i)
        errors[i] += static_cast<float>(error_of(places, grids[i], own));
    }
    Group chosen = plain;
    float least = errors[0];
    TURNOUT_UNROLL
    for (int i = 1; i < kCount; ++i) {
      const float error = divide(errors[i], grids[i].ratio * grids[i].ratio);
      const bool wins = grids[i].is_near && error < least;
      chosen.scale = wins ? all.at[i].scale : chosen.scale;
      chosen.zero_point = wins ? all.at[i].zero_point : chosen.zero_point;
      chosen.bias = wins ? all.at[i].bias : chosen.bias;
      least = wins ? error : least;
    }
    return chosen;
  }

 private:
  // Nothing overflows 16 bits, so the two give the same numbers.
#ifdef __CUDACC__
  using Fixed = int;
#else
  using Fixed = short;
#endif
  static constexpr ElementTraits kTraits = traits_of(kElement);
  /// All the codes, in fixed point.
  static constexpr int kCodes = 1 << 12;

  /// A candidate, as a map from places on the plain grid to codes.
  struct Grid {
    float ratio;   ///< The plain scale over its own.
    bool is_near;  ///< Whether fixed point holds the map. If not, it is no candidate.
    Fixed slope;   ///< In units of 2^-14.
    Fixed offset;
  };

  [[nodiscard]] Grid grid_of(const Group& own, const Group& plain) const {
    const float ratio = divide(plain.scale, own.scale);
    const float shift = kTraits.is_unsigned ? divide(plain.bias - own.bias, own.scale) : 0;
    const bool is_near = magnitude_bits(ratio) > magnitude_bits(0.25F) &&
                         magnitude_bits(ratio) < magnitude_bits(2) &&
                         magnitude_bits(shift) < magnitude_bits(2);
    if (!is_near) return {1, false, 0, 0};
    const int zero = (own.zero_point + static_cast<int>(kTraits.zero())) * one_;
    return {ratio, true, static_cast<Fixed>(ratio * 0x1p14F),
            static_cast<Fixed>(zero + static_cast<int>(shift * static_cast<float>(one_)))};
  }

  /// With two more bits than a code has, and half of what the slope's product drops.
  static Step<Fixed> places_of(const Step<float>& values, float bias, float factor) {
    Step<Fixed> places;
    TURNOUT_UNROLL_ON_GPU
    for (int i = 0; i < kStepColumns; ++i) {
      float value = values.at[i];
      if constexpr (kTraits.is_unsigned) value -= bias;
      if constexpr (!kTraits.is_integer) value = float_from_magnitude(magnitude_bits(value));
      places.at[i] = static_cast<Fixed>(static_cast<int>(value * factor) + 2);
    }
    return places;
  }

  /// The sum of the squared distances to the nearest codes.
  [[nodiscard]] int error_of(const Step<Fixed>& places, const Grid& grid,
                             [[maybe_unused]] Importance importance) const {
    int sum = 0;
#ifndef __CUDACC__
    if (importance != nullptr) {
      TURNOUT_UNROLL_ON_GPU
      for (int i = 0; i < kStepColumns; ++i) {
        const auto wide = static_cast<Fixed>(distance_of(places.at[i], grid) * 4);
        const auto weighted = static_cast<Fixed>(wide * importance[i] >> 16);
        sum += weighted * weighted;
      }
      return sum;
    }
#endif
    TURNOUT_UNROLL_ON_GPU
    for (const Fixed place : places.at) {
      const Fixed distance = distance_of(place, grid);
      sum += distance * distance;
    }
    return sum;
  }

  [[nodiscard]] Fixed distance_of(Fixed place, const Grid& grid) const {
    auto code = static_cast<Fixed>(place * grid.slope >> 16);
    if constexpr (kTraits.is_integer) code = static_cast<Fixed>(code + grid.offset);
    return static_cast<Fixed>(code - nearest(code));
  }

  [[nodiscard]] Fixed nearest(Fixed code) const {
    const auto rounded = [&](int step, int lowest, int highest) {
      const auto whole = static_cast<Fixed>(static_cast<Fixed>(code + step / 2) & -step);
      const Fixed raised = whole > static_cast<Fixed>(lowest) ? whole : static_cast<Fixed>(lowest);
      return raised < static_cast<Fixed>(highest) ? raised : static_cast<Fixed>(highest);
    };
    if constexpr (kTraits.is_integer) return rounded(one_, 0, kCodes - one_);
    // E2M1 has halves up to 2, then 3, 4 and 6.
    constexpr int kOne = kCodes / 16;
    const Fixed jump = code > 5 * kOne ? Fixed{0} : Fixed{2 * kOne};
    return static_cast<Fixed>(rounded(kOne / 2, -kCodes * 8, 2 * kOne) +
                              rounded(kOne, 2 * kOne, 4 * kOne) - jump);
  }

  int one_;  ///< One code's step, in fixed point.
  float global_scale_;
};

/// For a group of E2M1 codes, which is one step.
#ifdef __CUDACC__
// Inlined, it makes NVRTC lose the kernel's constants, and emit five times the code.
__attribute__((noinline))
#endif
inline float best_e4m3_scale(Step<float> values, float plain, float global_scale,
                             Importance importance) {
  const GroupSearch<Element::E2M1> search(4, global_scale);
  return search.best(
                   e4m3_candidates(plain), 1, [&](int /*step*/) { return values; }, importance)
      .scale;
}

}  // namespace turnout::quant
