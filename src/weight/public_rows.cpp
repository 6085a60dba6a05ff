#include "weight/public_rows.hpp"

#include <algorithm>
#include <cstring>

namespace turnout::detail {
namespace {

using quant::kStepColumns;

/// The first `count` of a step, from `column` of the row at `out`.
template <int kBits>
void store_codes(const quant::Step<u32>& codes, i64 column, i64 count, u8* out) {
  u32 words[kBits / 2] = {};
  TURNOUT_UNROLL
  for (int i = 0; i < kStepColumns; ++i) words[i * kBits / 32] |= codes.at[i] << i * kBits % 32;
  u8* const place = out + column / 8 * kBits;
  if (count == kStepColumns) return quant::store_piece<sizeof words>(place, words);
  std::memcpy(place, words, ceil_div(count * kBits, 8));
}

template <quant::Element kElement, class Row>
TURNOUT_FLATTEN float read_from(const Row& row, const quant::Layout& layout, const PublicRow& out) {
  constexpr quant::ElementTraits kTraits = traits_of(kElement);
  const i64 width = layout.group_size > 0 ? layout.group_size : layout.columns;
  for (i64 index = 0; index < std::max<i64>(layout.row_groups(), layout.group_size == 0); ++index) {
    const quant::Group group = row.group(index * width);
    if (out.scales != nullptr) {
      const u32 bits = scale_bits(out.scale_type, group.scale);
      std::memcpy(out.scales + index * bytes_of(out.scale_type), &bits, bytes_of(out.scale_type));
    }
    if (out.zero_points != nullptr)
      out.zero_points[index] = static_cast<signed char>(group.zero_point);
    if (out.biases != nullptr) out.biases[index] = group.bias;

    const i64 end = std::min((index + 1) * width, layout.columns);
    for (i64 column = index * width; column < end; column += kStepColumns) {
      const i64 count = std::min<i64>(kStepColumns, end - column);
      quant::Step<u32> codes = row.codes(column, group);
      if (out.values != nullptr) {
        std::copy_n(quant::values_of<kElement>(row, codes, group).at, count, out.values + column);
      }
      if (kTraits.is_integer && out.signed_codes) {
        for (u32& code : codes.at) code = (code - kTraits.zero()) & 0xffU;
        store_codes<8>(codes, column, count, out.codes);
      } else {
        store_codes<kTraits.is_unsigned ? 8 : kTraits.bits>(codes, column, count, out.codes);
      }
    }
  }
  return row.global_scale();
}

}  // namespace

float read_row(const quant::RowSource& source, const quant::Layout& layout, i64 row,
               const PublicRow& out) {
  return quant::with_rows(layout.encoding.element, source.kind,
                          [&]<quant::Element kElement, template <quant::Element> class Row>() {
                            return read_from<kElement>(Row<kElement>(source, layout, row), layout,
                                                       out);
                          });
}

}  // namespace turnout::detail
