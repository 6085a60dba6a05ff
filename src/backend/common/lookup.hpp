// Decodes rows of a packed weight on either back end: chosen ones for an embedding, or all of them
// for a gradient. Freestanding: NVRTC compiles this header too.
#pragma once

#include "base/float_bits.hpp"
#include "quant/row_sources.hpp"

namespace turnout::backend {

/// What a row of `out` is aligned to, in bytes.
inline constexpr int kLookupAlignment = 16;

struct Lookup {
  enum class Out : u8 { BFloat16, Float16, Float32 };

  quant::PackedWeight table;
  /// One for each token, without gaps. If null, the tokens are the rows of all the matrices.
  const void* ids = nullptr;
  bool wide_ids = false;  ///< Whether they have 64 bits, and not 32.
  i64 tokens = 0;
  void* out = nullptr;
  i64 out_stride = 0;  ///< In elements.
  Out out_type = Out::Float32;
  i64 first_column = 0;  ///< A multiple of `kStepColumns`.
  i64 columns = 0;

  [[nodiscard]] i64 id(i64 token) const {
    return wide_ids ? static_cast<const i64*>(ids)[token] : static_cast<const int*>(ids)[token];
  }
  [[nodiscard]] bool has_row(i64 row) const { return row >= 0 && row < table.layout.rows; }
  [[nodiscard]] i64 row_steps() const { return ceil_div(columns, quant::kStepColumns); }
};

template <class T>
void store_step(const Lookup& lookup, i64 token, i64 column, const quant::Step<T>& step) {
  T* const place = static_cast<T*>(lookup.out) + token * lookup.out_stride + column;
  const i64 room = lookup.columns - column;
  if (room >= quant::kStepColumns) return quant::store_piece<sizeof step>(place, &step);
  TURNOUT_UNROLL_ON_GPU
  for (int i = 0; i < quant::kStepColumns; ++i) {
    if (i < room) place[i] = step.at[i];
  }
}

/// `Rounding` has `to_bfloat16` and `to_float16`, each of a step.
template <class Rounding>
void store_values(const Lookup& lookup, i64 token, i64 column, const quant::Step<float>& values) {
  if (lookup.out_type == Lookup::Out::BFloat16) {
    store_step(lookup, token, column, Rounding::to_bfloat16(values));
  } else if (lookup.out_type == Lookup::Out::Float16) {
    store_step(lookup, token, column, Rounding::to_float16(values));
  } else {
    store_step(lookup, token, column, values);
  }
}

/// Writes the steps `first`, `first + stride` and so on of a token's row. It is NaN if the table
/// has no such row. `layout` is the table's.
template <quant::Element kElement, class Rounding>
TURNOUT_FLATTEN void look_up_steps(const Lookup& lookup, const quant::Layout& layout, i64 token,
                                   int first, int stride) {
  const i64 begin = i64{first} * quant::kStepColumns;
  const i64 jump = i64{stride} * quant::kStepColumns;
  if (lookup.ids != nullptr && !lookup.has_row(lookup.id(token))) {
    quant::Step<float> nans;
    TURNOUT_UNROLL_ON_GPU
    for (float& value : nans.at) value = float_from(0x7fc00000);
    for (i64 column = begin; column < lookup.columns; column += jump)
      store_values<Rounding>(lookup, token, column, nans);
    return;
  }
  const auto decode = [&](i64 padded) {
    const quant::PackedRow<kElement> row(lookup.table.data, layout, padded);
    for (i64 column = begin; column < lookup.columns; column += jump) {
      const i64 own = i64{static_cast<u32>((lookup.first_column + column) >> 4)} << 4;
      const quant::Group group = row.group(own);
      store_values<Rounding>(lookup, token, column,
                             quant::values_of<kElement>(row, row.codes(own, group), group));
    }
  };
  // The compiler is shown that indices are not negative, that a column starts a step, and which
  // row of a pair this is. That halves the instructions.
  static_assert(quant::kStepColumns == 1 << 4);
  const i64 padded = lookup.ids != nullptr ? lookup.id(token) : layout.padded_index(token);
  const i64 even = padded & ((i64{1} << 62) - 2);
  if (padded % 2 == 0) {
    decode(even);
  } else {
    decode(even | 1);
  }
}

}  // namespace turnout::backend
