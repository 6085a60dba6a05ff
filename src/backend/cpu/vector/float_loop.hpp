// The main loop for operands that are not packed. Vectors run along the columns.
#pragma once

#include "backend/cpu/vector/target.hpp"

namespace turnout::cpu {

template <class Isa, int kRows>
[[gnu::always_inline]] inline void multiply_float_rows(const FloatProduct& product, int first_row) {
  using Floats = typename Isa::Floats;
  constexpr int kPanelVectors = quant::kPanelRows * sizeof(float) / sizeof(Floats);
  constexpr int kVectors = sizeof(Floats) == kCacheLineBytes ? 4 : 2;
  for (int first = 0; first < kPanelVectors; first += kVectors) {
    Floats sums[kRows * kVectors] = {};
    for (int k = 0; k < product.depth; ++k) {
      const Floats* b = reinterpret_cast<const Floats*>(product.b[k]) + first;
      TURNOUT_UNROLL
      for (int i = 0; i < kRows * kVectors; ++i) {
        // Subtracting zero broadcasts a float to all lanes, and keeps the sign of -0.
        const Floats a = product.a[first_row + i / kVectors][k] - Floats{};
        sums[i] = Isa::multiply_add(a, b[i % kVectors], sums[i]);
      }
    }
    TURNOUT_UNROLL
    for (int i = 0; i < kRows * kVectors; ++i) {
      reinterpret_cast<Floats*>(product.sums[first_row + i / kVectors])[first + i % kVectors] +=
          sums[i];
    }
  }
}

/// For an `Isa` whose operands are floats.
template <class Isa>
void multiply_floats(const FloatProduct& product) {
  constexpr int kRows = 4;
  int row = 0;
  for (; row + kRows <= product.rows; row += kRows) multiply_float_rows<Isa, kRows>(product, row);
  for (; row < product.rows; ++row) multiply_float_rows<Isa, 1>(product, row);
}

}  // namespace turnout::cpu
