// MLX's layout, which alone has codes with a float bias.
#include "base/fail.hpp"
#include "base/parallel.hpp"
#include "checkpoint/write/compressed.hpp"
#include "checkpoint/write/integer_rows.hpp"
#include "checkpoint/write/output_layout.hpp"
#include "quant/formats.hpp"
#include "weight/assemble.hpp"

namespace turnout::checkpoint {
namespace {

std::string mlx_misfit(const PackedMatrix& matrix) {
  const quant::Encoding& encoding = matrix.layout.encoding;
  const bool has_mode = matrix.format() == Format::Affine || !encoding.has_float_scales();
  if (!has_mode) return concat("is ", matrix.format());
  if (encoding.reordered) return "has a column order (GPTQ's desc_act)";
  if (encoding.offset == quant::Offset::ZeroPoint) return "has zero points";
  return matrix.global_scale == 1 ? "" : "has a global scale";
}

void write_affine(const PackedMatrix& matrix, std::span<const TensorSink> sinks) {
  const Weight weight = matrix.rows.read();
  const quant::RowSource source = detail::rows_of(weight);
  const int bits = matrix.layout.encoding.code_bits();
  const i64 width = matrix.layout.columns * bits / 32;
  for_each_block(matrix.layout.rows, quant::kPanelRows, [&](i64 begin, i64 end) {
    std::vector<u32> words((end - begin) * width);
    std::vector<u8> scales;
    std::vector<u8> biases;
    for (i64 index = begin; index < end; ++index) {
      const IntegerRow row(source, matrix, index, matrix.scale_type);
      for (i64 column = 0; column < std::ssize(row.codes); ++column)
        put_code(&words[(index - begin) * width], 1, bits, column, row.codes[column]);
      scales.insert(scales.end(), row.scales.begin(), row.scales.end());
      biases.insert(biases.end(), row.biases.begin(), row.biases.end());
    }
    const i64 start = std::ssize(scales) / (end - begin) * begin;
    sinks[0].write(begin * width * 4, std::ssize(words) * 4, words.data());
    sinks[1].write(start, std::ssize(scales), scales.data());
    sinks[2].write(start, std::ssize(biases), biases.data());
  });
}

Job mlx_job(const PackedMatrix& matrix) {
  const quant::Layout& layout = matrix.layout;
  const i64 width = layout.columns * layout.encoding.code_bits() / 32;
  const bool affine = matrix.format() == Format::Affine;
  const auto for_groups = [&](const char* suffix) {
    return PlannedTensor{matrix.module + suffix,
                         affine ? dtype_name_of(matrix.scale_type) : "U8",
                         {layout.rows, layout.row_groups()},
                         layout.rows * layout.row_groups() * bytes_of(matrix.scale_type)};
  };
  Job job = {{{matrix.module + ".weight", "U32", {layout.rows, width}, layout.rows * width * 4},
              for_groups(".scales")},
             0,
             std::bind_front(write_affine, matrix)};
  if (affine) {
    job.tensors.push_back(for_groups(".biases"));
  } else {
    // The float modes have the bytes of compressed-tensors.
    job.fill = compressed_job(matrix, std::nullopt).fill;
  }
  job.source_bytes = bytes_of(job);
  return job;
}

std::string mlx_scheme(const quant::Layout& layout) {
  return concat(R"("mode": )", json_string(quant::info_of(layout.encoding).name), R"(, "bits": )",
                layout.encoding.code_bits(), R"(, "group_size": )", layout.group_size);
}

std::string mlx_settings(const WrittenModules& modules, const Json& /*config*/) {
  std::vector<std::string> members = {mlx_scheme(modules.usual().layout)};
  for (const auto& [name, layout] : modules.quantized) {
    if (mlx_scheme(layout) != members[0])
      members.push_back(concat(json_string(name), ": {", mlx_scheme(layout), '}'));
  }
  for (const std::string& name : modules.plain) members.push_back(json_string(name) + ": false");
  return json_object(members, 1);
}

}  // namespace

const OutputLayout kMlxOutput = {"MLX", mlx_misfit, mlx_job, mlx_settings, "quantization"};

}  // namespace turnout::checkpoint
