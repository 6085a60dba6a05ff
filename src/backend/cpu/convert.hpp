#pragma once

#include <algorithm>
#include <array>
#include <span>

#include "backend/cpu/kernel.hpp"
#include "base/float_bits.hpp"
#include "base/integers.hpp"
#include "base/rows.hpp"
#include "quant/layout.hpp"

namespace turnout::cpu {

struct Float32 {
  using Element = float;
  static float widen(float value) { return value; }
  static float narrow(float value) { return value; }
};

template <float (*kWiden)(u16), u16 (*kNarrow)(float)>
struct Half {
  using Element = u16;
  static float widen(u16 bits) { return kWiden(bits); }
  static u16 narrow(float value) { return kNarrow(value); }
};

/// Calls `visit` with one of those types, for float32, float16 or bfloat16.
template <class Visit>
auto with_float_type(DType dtype, const Visit& visit) {
  if (dtype == DType::Float32) return visit(Float32{});
  if (dtype == DType::Float16) return visit(Half<fp16_to_float, float_to_fp16>{});
  return visit(Half<bf16_to_float, float_to_bf16>{});
}

template <class Type>
auto* element_of(const Rows& rows, i64 row, i64 column) {
  return static_cast<typename Type::Element*>(rows.data) + row * rows.stride + column;
}

/// Fills `values` from one row of float32, float16 or bfloat16, starting at `column`. Whatever lies
/// past the end of the row reads as zero.
[[gnu::noinline]] void read_floats(const Rows& rows, i64 row, i64 column, std::span<float> values);

/// The same for the row whose columns are `order[0]`, `order[1]` and so on of this one.
void read_floats_in_order(const Rows& rows, i64 row, const u32* order, i64 column,
                          std::span<float> values);

/// The reverse of `read_floats`, rounding to nearest even. Whatever lies past the end of the row is
/// dropped.
[[gnu::noinline]] void write_floats(const Rows& rows, i64 row, i64 column,
                                    std::span<const float> values);

/// A row's values in one panel.
struct alignas(64) PanelFloats : std::array<float, quant::kPanelRows> {};

// These two do the same within `vectorized`, where a whole panel takes a few instructions.

inline void read_panel(const Rows& rows, i64 row, i64 column, PanelFloats& values) {
  if (rows.width - column < quant::kPanelRows) return read_floats(rows, row, column, values);
  with_float_type(rows.dtype, [&]<class Type>(Type) {
    const auto* from = element_of<Type>(rows, row, column);
    for (int i = 0; i < quant::kPanelRows; ++i) values[i] = Type::widen(from[i]);
  });
}

/// Rows come in order, and are too far apart for the processor to fetch them ahead.
inline void write_panel(const Rows& rows, i64 row, i64 column, const PanelFloats& values) {
  constexpr i64 kRowsAhead = 3;
  if (rows.width - column < quant::kPanelRows) return write_floats(rows, row, column, values);
  with_float_type(rows.dtype, [&]<class Type>(Type) {
    auto* to = element_of<Type>(rows, row, column);
    const auto* later = element_of<Type>(rows, std::min(row + kRowsAhead, rows.count - 1), column);
    for (int i = 0; i < quant::kPanelRows; i += kCacheLineBytes / sizeof *to)
      __builtin_prefetch(later + i, 1);
    for (int i = 0; i < quant::kPanelRows; ++i) to[i] = Type::narrow(values[i]);
  });
}

}  // namespace turnout::cpu
