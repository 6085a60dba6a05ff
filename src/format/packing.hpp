// Moves rows between their public form and the packed layout, in CPU memory.
#pragma once

#include <vector>

#include "base/integers.hpp"
#include "format/layout.hpp"

namespace turnout::format {

/// How many scales a row has in its public form.
[[nodiscard]] i64 scales_per_row(const Layout& layout);

/// One row in its public form, padded with zeros to whole chunks. A new one is all zero.
struct PlainRow {
  explicit PlainRow(const Layout& layout);

  /// E2M1 pairs, signed bytes or 16-bit values.
  std::vector<u8> codes;
  std::vector<u8> e4m3_scales;  ///< E2M1 only.
  float global_scale = 0;       ///< E2M1 only.
  std::vector<float> scales;    ///< Int8 only.
};

/// The bytes of the row's panel must have started as zero. No scale or value may be NaN or
/// infinite.
void pack_row(const PlainRow& plain, const Layout& layout, i64 expert, i64 row, u8* packed);

void unpack_row(const PackedWeight& weight, i64 expert, i64 row, PlainRow& plain);

/// Writes the row's `layout.columns` values.
void decode_row(const PlainRow& plain, const Layout& layout, float* out);

}  // namespace turnout::format
