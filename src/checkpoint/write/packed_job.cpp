#include "checkpoint/write/packed_job.hpp"

#include <cmath>

#include "base/parallel.hpp"
#include "checkpoint/write/compressed.hpp"
#include "quant/formats.hpp"
#include "weight/assemble.hpp"
#include "weight/public_rows.hpp"

namespace turnout::checkpoint {
namespace {

using quant::ScaleType;

struct ScaleSurvey {
  float global_scale = 1;
  bool one_global_scale = true;
  bool in_blocks = true;  ///< Whether each block's rows have the same scales.
  bool fits = true;       ///< Whether the narrow type holds them all.
};

template <quant::Element kElement>
ScaleSurvey survey_scales(const quant::RowSource& source, i64 first, const quant::Layout& layout,
                          ScaleType narrow) {
  using Row = quant::PackedRow<kElement>;
  ScaleSurvey found = {Row(source, layout, first).global_scale()};
  const i64 groups = layout.encoding.has_float_scales() ? layout.row_groups() : 0;
  const bool blocks = quant::info_of(layout.encoding).has_blocks() && layout.group_size > 0;
  for (i64 index = 0; index < layout.rows; ++index) {
    const Row row(source, layout, first + index);
    const Row leader(source, layout, first + index - index % quant::kBlockSize);
    found.one_global_scale &= row.global_scale() == found.global_scale;
    for (i64 group = 0; group < groups; ++group) {
      const float scale = row.group(group * layout.group_size).scale;
      found.fits &= quant::load_scale(narrow, quant::scale_bits(narrow, scale), 1) == scale;
      if (blocks) found.in_blocks &= leader.group(group * layout.group_size).scale == scale;
    }
  }
  return found;
}

/// The float whose reciprocal rounds to `scale`. Some have none.
std::optional<float> divisor_for(float scale) {
  const float nearest = 1 / scale;
  for (const float divisor :
       {nearest, std::nextafter(nearest, 0.0F), std::nextafter(nearest, 2 * nearest)}) {
    if (std::isfinite(divisor) && 1 / divisor == scale) return divisor;
  }
  return std::nullopt;
}

Job unquantized_job(const std::string& module, const PackedMatrix& matrix,
                    const quant::Layout& layout) {
  const i64 row_bytes = layout.columns * layout.encoding.code_bits() / 8;
  const quant::Element element = layout.encoding.element;
  const char* half = element == quant::Element::BFloat16 ? "BF16" : "F16";
  const i64 bytes = layout.rows * row_bytes;
  return {{{module + ".weight",
            element == quant::Element::Float32 ? "F32" : half,
            {layout.rows, layout.columns},
            bytes}},
          bytes,
          [matrix, layout, row_bytes](std::span<const TensorSink> sinks) {
            const Weight weight = matrix.read();
            const quant::RowSource source = detail::rows_of(weight);
            for_each_block(layout.rows, quant::kPanelRows, [&](i64 begin, i64 end) {
              std::vector<u8> values((end - begin) * row_bytes);
              for (i64 row = begin; row < end; ++row) {
                detail::read_row(source, layout, matrix.first + row,
                                 {&values[(row - begin) * row_bytes]});
              }
              sinks[0].write(begin * row_bytes, std::ssize(values), values.data());
            });
          }};
}

}  // namespace

Job packed_job(const std::string& module, const PackedMatrix& matrix,
               std::optional<DType> model_dtype, WrittenModules& modules) {
  const Weight weight = matrix.read();
  const quant::RowSource source = detail::rows_of(weight);
  quant::Layout layout = source.packed.layout;
  layout.experts = 1;
  layout.rows = matrix.rows;
  const quant::FormatInfo& info = quant::info_of(layout.encoding);
  if (!info.is_quantized()) {
    modules.add_plain(module + ".weight", {layout.rows, layout.columns});
    return unquantized_job(module, matrix, layout);
  }

  const std::string name = concat('\'', without_controls(module), '\'');
  check_writable(name, info.format);
  const auto refuse = [&](const auto&... cause) {
    fail(ErrorCode::InvalidArgument, name,
         ": cannot be written exactly as compressed-tensors: ", cause...);
  };
  if (layout.encoding.reordered) refuse("it has a column order (GPTQ's desc_act)");
  const ScaleType narrow = model_dtype == DType::Float16 ? ScaleType::Float16 : ScaleType::BFloat16;
  const ScaleSurvey found =
      quant::with_element(layout.encoding.element, [&]<quant::Element kElement>() {
        return survey_scales<kElement>(source, matrix.first, layout, narrow);
      });
  if (!found.one_global_scale) refuse("its rows have different global scales");
  if (!found.in_blocks) refuse("its scales are not those of 128x128 blocks");
  const std::optional<float> divisor = divisor_for(found.global_scale);
  if (!divisor) refuse("its global scale, ", found.global_scale, ", is the reciprocal of no float");

  ScaleType type = info.scale;
  if (info.has_free_groups()) type = found.fits ? narrow : ScaleType::Float32;
  modules.quantized.push_back({module, layout});
  Job job = {compressed_tensors(module, layout, type), 0,
             [matrix, layout, type, divisor = divisor.value()](std::span<const TensorSink> sinks) {
               const Weight again = matrix.read();
               write_compressed(detail::rows_of(again), matrix.first, layout, type, divisor, sinks);
             }};
  job.source_bytes = bytes_of(job);
  return job;
}

}  // namespace turnout::checkpoint
