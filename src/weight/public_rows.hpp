// A source's rows in their public form, on the CPU.
#pragma once

#include "quant/row_sources.hpp"

namespace turnout::detail {

/// Where one row goes. What is null is left out.
struct PublicRow {
  u8* codes = nullptr;
  /// Whether signed integers take a byte each. Otherwise they are as `from_codes` takes uint8.
  bool signed_codes = false;
  u8* scales = nullptr;
  quant::ScaleType scale_type = quant::ScaleType::None;
  signed char* zero_points = nullptr;
  float* values = nullptr;
  float* biases = nullptr;
};

/// Returns the row's global scale.
float read_row(const quant::RowSource& source, const quant::Layout& layout, i64 row,
               const PublicRow& out);

}  // namespace turnout::detail
