// An epilogue takes the finished sums of one row and one panel. With `kParts` above 1, the weight
// is that many matrices joined along N, and it takes the matching panel of each.
#pragma once

#include <array>
#include <cmath>
#include <span>

#include "base/rows.hpp"
#include "cpu/convert.hpp"
#include "cpu/staged.hpp"
#include "format/layout.hpp"

namespace turnout::cpu {

template <int kParts>
using PartSums = std::array<std::array<float, format::kPanelRows>, kParts>;

/// out = sums + bias, where `bias` may have null data.
struct Store {
  static constexpr int kParts = 1;
  Rows out;
  Rows bias = {};

  void operator()(i64 row, i64 panel, PartSums<kParts>& parts) const {
    auto& [sums] = parts;
    if (bias.data != nullptr) {
      float biases[format::kPanelRows];
      read_floats(bias, 0, panel * format::kPanelRows, biases);
      for (int i = 0; i < format::kPanelRows; ++i) sums[i] += biases[i];
    }
    write_floats(out, row, panel * format::kPanelRows, sums);
  }
};

/// silu(gate) * up, staged as the input of the next product.
struct StageSwiGlu {
  static constexpr int kParts = 2;
  Staged out;

  void operator()(i64 row, i64 panel, PartSums<kParts>& parts) const {
    static_assert(format::kPanelRows == format::kChunkColumns);
    auto& [gate, up] = parts;
    for (int i = 0; i < format::kPanelRows; ++i) up[i] *= gate[i] / (1 + std::exp(-gate[i]));
    out.store(row, panel, up.data());
  }
};

}  // namespace turnout::cpu
