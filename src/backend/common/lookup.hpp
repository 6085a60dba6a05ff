// An embedding lookup: decodes chosen rows of a packed weight, on either back end. Freestanding:
// NVRTC compiles this header too.
#pragma once

#include "base/float_bits.hpp"
#include "quant/row_sources.hpp"

namespace turnout::backend {

/// What a row of `out` is aligned to, in bytes.
inline constexpr int kLookupAlignment = 16;

struct Lookup {
  enum class Out : u8 { BFloat16, Float16, Float32 };

  quant::PackedWeight table;
  const void* ids = nullptr;  ///< One for each token, without gaps.
  bool wide_ids = false;      ///< Whether they have 64 bits, and not 32.
  i64 tokens = 0;
  void* out = nullptr;
  i64 out_stride = 0;  ///< In elements.
  Out out_type = Out::Float32;

  [[nodiscard]] i64 id(i64 token) const {
    return wide_ids ? static_cast<const i64*>(ids)[token] : static_cast<const int*>(ids)[token];
  }
  [[nodiscard]] bool has_row(i64 row) const { return row >= 0 && row < table.layout.rows; }
  [[nodiscard]] i64 row_steps() const {
    return ceil_div(table.layout.columns, quant::kStepColumns);
  }
};

template <class T>
void store_step(const Lookup& lookup, i64 token, i64 column, const quant::Step<T>& step) {
  T* const place = static_cast<T*>(lookup.out) + token * lookup.out_stride + column;
  const i64 room = lookup.table.layout.columns - column;
  if (room >= quant::kStepColumns) return quant::store_piece<sizeof step>(place, &step);
  TURNOUT_UNROLL_ON_GPU
  for (int i = 0; i < quant::kStepColumns; ++i) {
    if (i < room) place[i] = step.at[i];
  }
}

/// Writes one step of a token's row. It is NaN if the table has no such row.
template <quant::Element kElement>
TURNOUT_FLATTEN void look_up_step(const Lookup& lookup, i64 token, i64 step) {
  const i64 id = lookup.id(token);
  const i64 column = step * quant::kStepColumns;
  const bool found = lookup.has_row(id);
  const quant::PackedRow<kElement> row(lookup.table.data, lookup.table.layout, found ? id : 0);
  const quant::Group group = row.group(column);
  quant::Step<float> values = quant::values_of<kElement>(row, row.codes(column, group), group);
  TURNOUT_UNROLL_ON_GPU
  for (float& value : values.at) value = found ? value : float_from(0x7fc00000);
  if (lookup.out_type == Lookup::Out::Float32) return store_step(lookup, token, column, values);
  quant::Step<u16> halves;
  TURNOUT_UNROLL_ON_GPU
  for (int i = 0; i < quant::kStepColumns; ++i) {
    halves.at[i] = lookup.out_type == Lookup::Out::BFloat16 ? float_to_bf16(values.at[i])
                                                            : float_to_fp16(values.at[i]);
  }
  store_step(lookup, token, column, halves);
}

}  // namespace turnout::backend
