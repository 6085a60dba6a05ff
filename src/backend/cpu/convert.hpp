#pragma once

#include <span>

#include "base/float_bits.hpp"
#include "base/integers.hpp"
#include "base/rows.hpp"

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

/// Fills `values` from one row of float32, float16 or bfloat16, starting at `column`. Whatever lies
/// past the end of the row reads as zero.
void read_floats(const Rows& rows, i64 row, i64 column, std::span<float> values);

/// The same for the row whose columns are `order[0]`, `order[1]` and so on of this one.
void read_floats_in_order(const Rows& rows, i64 row, const u32* order, i64 column,
                          std::span<float> values);

/// The reverse of `read_floats`, rounding to nearest even. Whatever lies past the end of the row is
/// dropped.
void write_floats(const Rows& rows, i64 row, i64 column, std::span<const float> values);

}  // namespace turnout::cpu
