// An epilogue takes the finished sums of one row and one panel. With `kParts` above 1, the weight
// is that many matrices joined along N, and it takes the matching panel of each.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <numbers>
#include <span>

#include "backend/common/epilogues.hpp"
#include "backend/cpu/convert.hpp"
#include "backend/cpu/staged.hpp"
#include "backend/cpu/vectorized.hpp"
#include "base/float_bits.hpp"
#include "base/rows.hpp"
#include "quant/layout.hpp"

namespace turnout::cpu {

using PanelFloats = std::array<float, quant::kPanelRows>;
template <int kParts>
using PartSums = std::array<PanelFloats, kParts>;

struct Place {
  i64 row;
  i64 panel;
  int expert;
};

/// Within a few units in the last place, and unlike `std::exp` a loop over it vectorizes. It is
/// zero below about -87.7 and infinite above 88.4. NaN gives one of those.
inline float exponential(float value) {
  constexpr float kRounder = 0x1.8p23F;
  const float x = float_from(std::min(bits_of(value) & 0x7fffffffU, bits_of(88.5F)) |
                             (bits_of(value) & 0x80000000U));
  const float rounded = x * std::numbers::log2e_v<float> + kRounder;
  const float whole = rounded - kRounder;
  // The logarithm of 2 is in two parts, of which the first makes an exact product.
  const float rest = x - whole * 0.693359375F + whole * 2.1219444e-4F;
  float series = 1.0F / 5040;
  for (const float term : {1.0F / 720, 1.0F / 120, 1.0F / 24, 1.0F / 6, 0.5F, 1.0F, 1.0F})
    series = series * rest + term;
  const int field = static_cast<int>(bits_of(rounded) - bits_of(kRounder)) + 127;
  return series * float_from(static_cast<u32>(field & ~(field >> 31)) << 23);
}

inline float silu(float value, float slope = 1) {
  return value / (1 + exponential(-slope * value));
}

struct ExactMath {
  static float relu(float value) { return std::max(value, 0.0F); }
  static float silu(float value, float slope) { return cpu::silu(value, slope); }
  static float tanh(float value) { return std::tanh(value); }
  static float gelu(float value) {
    return value / 2 * std::erfc(-value / std::numbers::sqrt2_v<float>);
  }
};

/// Adds a panel's columns of one row to `sums`.
inline void add_row(const Rows& rows, i64 row, i64 panel,
                    std::span<float, quant::kPanelRows> sums) {
  float values[quant::kPanelRows];
  read_floats(rows, row, panel * quant::kPanelRows, values);
  for (int i = 0; i < quant::kPanelRows; ++i) sums[i] += values[i];
}

/// Leaves the results in the first part.
template <backend::Epilogue kEpilogue, std::size_t kParts>
void finish(std::array<PanelFloats, kParts>& parts, const backend::Clamp& clamp = {}) {
  vectorized([&parts, clamp] {
    for (int i = 0; i < quant::kPanelRows; ++i) {
      float sums[kParts];
      for (std::size_t part = 0; part < kParts; ++part) sums[part] = parts[part][i];
      parts[0][i] = backend::finish<kEpilogue, ExactMath>(sums, clamp);
    }
  });
}

/// Calls `work` with `epilogue` as its template argument.
template <int kNumber = 0, class Work>
void with_constant(backend::Epilogue epilogue, const Work& work) {
  constexpr auto kOwn = static_cast<backend::Epilogue>(kNumber);
  if constexpr (kOwn != backend::Epilogue::Count) {
    if (epilogue == kOwn) return work.template operator()<kOwn>();
    with_constant<kNumber + 1>(epilogue, work);
  }
}

/// out = sums + bias, where `bias` has a row for each expert, or null data.
struct Store {
  static constexpr int kParts = 1;
  Rows out;
  Rows bias = {};

  void operator()(Place place, PartSums<kParts>& parts) const {
    if (bias.data != nullptr) add_row(bias, place.expert, place.panel, parts[0]);
    write_floats(out, place.row, place.panel * quant::kPanelRows, parts[0]);
  }
};

/// One of backend/common/epilogues.hpp, for the weight's rows from `first_row` on.
template <backend::Epilogue kEpilogue>
struct Finish {
  static constexpr int kParts = traits_of(kEpilogue).inputs;
  Rows out;
  i64 first_row;

  void operator()(Place place, PartSums<kParts>& parts) const {
    finish<kEpilogue>(parts);
    if (traits_of(kEpilogue).adds) add_row(out, place.row, place.panel, parts[0]);
    const i64 column = place.panel * quant::kPanelRows - first_row;
    const i64 skipped = std::max<i64>(0, -column);
    write_floats(out, place.row, column + skipped, std::span(parts[0]).subspan(skipped));
  }
};

struct ActivationArguments {
  Staged out;
  backend::Epilogue activation;
  backend::Clamp clamp;
  Rows bias = {};                  ///< A row for each part of each expert, or null data.
  const float* factors = nullptr;  ///< What multiplies each row's input, if anything does.
};

/// An expert's activation of `kInputs` sums, staged as the input of its next product.
template <int kInputs>
struct Activate : ActivationArguments {
  static constexpr int kParts = kInputs;

  void operator()(Place place, PartSums<kParts>& parts) const {
    static_assert(quant::kPanelRows == quant::kChunkColumns);
    for (int part = 0; part < kParts; ++part) {
      if (factors != nullptr) {
        for (float& sum : parts[part]) sum *= factors[place.row];
      }
      if (bias.data != nullptr)
        add_row(bias, i64{place.expert} * kParts + part, place.panel, parts[part]);
    }
    with_constant(activation, [&]<backend::Epilogue kEpilogue>() {
      if constexpr (traits_of(kEpilogue).inputs == kParts) finish<kEpilogue>(parts, clamp);
    });
    out.store(place.row, place.panel, parts[0].data());
  }
};

}  // namespace turnout::cpu
