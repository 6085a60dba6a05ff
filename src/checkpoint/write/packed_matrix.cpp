#include "checkpoint/write/packed_matrix.hpp"

#include <utility>

#include "base/parallel.hpp"
#include "quant/formats.hpp"
#include "weight/assemble.hpp"
#include "weight/public_rows.hpp"

namespace turnout::checkpoint {
namespace {

using quant::ScaleType;

bool holds_exactly(ScaleType type, const quant::Group& group) {
  const auto holds = [&](float value) {
    return quant::load_scale(type, quant::scale_bits(type, value), 1) == value;
  };
  return holds(group.scale) && holds(group.bias);
}

/// Returns whether bfloat16 holds the scales.
template <quant::Element kElement>
bool survey_scales(const quant::RowSource& source, PackedMatrix& found) {
  using Row = quant::PackedRow<kElement>;
  const quant::Layout& layout = found.layout;
  const i64 first = found.rows.first;
  found.global_scale = Row(source, layout, first).global_scale();
  const i64 groups = layout.encoding.has_float_scales() ? layout.row_groups() : 0;
  const bool blocks = quant::info_of(layout.encoding).has_blocks() && layout.group_size > 0;
  bool fits_bfloat16 = true;
  for (i64 index = 0; index < layout.rows; ++index) {
    const Row row(source, layout, first + index);
    const Row leader(source, layout, first + index - index % quant::kBlockSize);
    found.one_global_scale &= row.global_scale() == found.global_scale;
    for (i64 number = 0; number < groups; ++number) {
      const quant::Group group = row.group(number * layout.group_size);
      fits_bfloat16 &= holds_exactly(ScaleType::BFloat16, group);
      found.fits_float16 &= holds_exactly(ScaleType::Float16, group);
      found.has_lowest_zero |= group.zero_point + static_cast<int>(traits_of(kElement).zero()) == 0;
      if (blocks) found.in_blocks &= leader.group(number * layout.group_size).scale == group.scale;
    }
  }
  return fits_bfloat16;
}

}  // namespace

PackedMatrix::PackedMatrix(std::string name, PackedRows own, std::optional<DType> model_dtype)
    : module(std::move(name)), rows(std::move(own)) {
  const Weight weight = rows.read();
  const quant::RowSource source = detail::rows_of(weight);
  layout = source.packed.layout;
  layout.experts = 1;
  layout.rows = rows.count;
  const quant::FormatInfo& info = quant::info_of(layout.encoding);
  scale_type = info.scale;
  if (!info.is_quantized()) return;
  const bool fits_bfloat16 = quant::with_element(
      layout.encoding.element,
      [&]<quant::Element kElement>() { return survey_scales<kElement>(source, *this); });
  if (!info.has_free_groups()) return;
  scale_type = ScaleType::Float32;
  if (model_dtype == DType::Float16 && fits_float16) scale_type = ScaleType::Float16;
  if (model_dtype != DType::Float16 && fits_bfloat16) scale_type = ScaleType::BFloat16;
}

Format PackedMatrix::format() const { return quant::info_of(layout.encoding).format; }

bool PackedMatrix::is_quantized() const { return quant::info_of(layout.encoding).is_quantized(); }

Job PackedMatrix::unquantized_job() const {
  const i64 row_bytes = layout.columns * layout.encoding.code_bits() / 8;
  const quant::Element element = layout.encoding.element;
  const char* half = element == quant::Element::BFloat16 ? "BF16" : "F16";
  const i64 bytes = layout.rows * row_bytes;
  return {{{module + ".weight",
            element == quant::Element::Float32 ? "F32" : half,
            {layout.rows, layout.columns},
            bytes}},
          bytes,
          [rows = rows, layout = layout, row_bytes](std::span<const TensorSink> sinks) {
            const Weight weight = rows.read();
            const quant::RowSource source = detail::rows_of(weight);
            for_each_block(layout.rows, quant::kPanelRows, [&](i64 begin, i64 end) {
              std::vector<u8> values((end - begin) * row_bytes);
              for (i64 row = begin; row < end; ++row) {
                detail::read_row(source, layout, rows.first + row,
                                 {&values[(row - begin) * row_bytes]});
              }
              sinks[0].write(begin * row_bytes, std::ssize(values), values.data());
            });
          }};
}

const char* dtype_name_of(ScaleType type) {
  if (bytes_of(type) == 1) return type == ScaleType::E4M3 ? "F8_E4M3" : "U8";
  if (bytes_of(type) == 2) return type == ScaleType::Float16 ? "F16" : "BF16";
  return "F32";
}

}  // namespace turnout::checkpoint
