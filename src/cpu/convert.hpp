#pragma once

#include <span>

#include "base/integers.hpp"
#include "base/rows.hpp"

namespace turnout::cpu {

/// Fills `values` from one row of float32, float16 or bfloat16, starting at `column`. Whatever lies
/// past the end of the row reads as zero.
void read_floats(const Rows& rows, i64 row, i64 column, std::span<float> values);

/// The reverse, rounding to nearest even. Whatever lies past the end of the row is dropped.
void write_floats(const Rows& rows, i64 row, i64 column, std::span<const float> values);

}  // namespace turnout::cpu
