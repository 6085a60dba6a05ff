// An epilogue takes the finished sums of one row and one panel. With `kParts` above 1, the weight
// is that many matrices joined along N, and it takes the matching panel of each.
#pragma once

#include <algorithm>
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

inline float silu(float value) { return value / (1 + std::exp(-value)); }

/// Adds a panel's columns of one row to `sums`.
inline void add_row(const Rows& rows, i64 row, i64 panel,
                    std::span<float, format::kPanelRows> sums) {
  float values[format::kPanelRows];
  read_floats(rows, row, panel * format::kPanelRows, values);
  for (int i = 0; i < format::kPanelRows; ++i) sums[i] += values[i];
}

/// Leaves silu(gate) * up in the second part.
inline void swiglu(PartSums<2>& parts) {
  auto& [gate, up] = parts;
  for (int i = 0; i < format::kPanelRows; ++i) up[i] *= silu(gate[i]);
}

/// out = sums + bias, where `bias` may have null data.
struct Store {
  static constexpr int kParts = 1;
  Rows out;
  Rows bias = {};

  void operator()(i64 row, i64 panel, PartSums<kParts>& parts) const {
    if (bias.data != nullptr) add_row(bias, 0, panel, parts[0]);
    write_floats(out, row, panel * format::kPanelRows, parts[0]);
  }
};

struct Add {
  static constexpr int kParts = 1;
  Rows out;

  void operator()(i64 row, i64 panel, PartSums<kParts>& parts) const {
    add_row(out, row, panel, parts[0]);
    write_floats(out, row, panel * format::kPanelRows, parts[0]);
  }
};

/// Stores the weight's rows from `first_row` on.
struct StorePart {
  static constexpr int kParts = 1;
  Rows out;
  i64 first_row;

  void operator()(i64 row, i64 panel, PartSums<kParts>& parts) const {
    const i64 column = panel * format::kPanelRows - first_row;
    const i64 skipped = std::max<i64>(0, -column);
    write_floats(out, row, column + skipped, std::span(parts[0]).subspan(skipped));
  }
};

struct StoreSwiGlu {
  static constexpr int kParts = 2;
  Rows out;

  void operator()(i64 row, i64 panel, PartSums<kParts>& parts) const {
    swiglu(parts);
    write_floats(out, row, panel * format::kPanelRows, parts[1]);
  }
};

/// The same, staged as the input of the next product.
struct StageSwiGlu {
  static constexpr int kParts = 2;
  Staged out;

  void operator()(i64 row, i64 panel, PartSums<kParts>& parts) const {
    static_assert(format::kPanelRows == format::kChunkColumns);
    swiglu(parts);
    out.store(row, panel, parts[1].data());
  }
};

}  // namespace turnout::cpu
