// GPTQ's layout, which alone has an order of columns. Its first version stores each zero less one,
// and more loaders read it.
#include <algorithm>
#include <cstring>
#include <numeric>

#include "base/fail.hpp"
#include "base/parallel.hpp"
#include "checkpoint/contents.hpp"
#include "checkpoint/write/integer_rows.hpp"
#include "checkpoint/write/output_layout.hpp"
#include "quant/formats.hpp"
#include "weight/assemble.hpp"
#include "weight/column_orders.hpp"

namespace turnout::checkpoint {
namespace {

template <int kVersion>
std::string gptq_misfit(const PackedMatrix& matrix) {
  const quant::Layout& layout = matrix.layout;
  const int bits = layout.encoding.code_bits();
  if (!quant::info_of(matrix.format()).has_free_groups()) return concat("is ", matrix.format());
  if (layout.encoding.offset == quant::Offset::Bias) return "has biases";
  if (bits == 5 || bits == 6) return concat("has ", bits, " bits");
  if (!is_in_a_layer(matrix.module) && !matrix.module.ends_with("lm_head"))
    return "is outside the layers";
  if (layout.rows * bits % 32 != 0 || layout.columns * bits % 32 != 0)
    return concat("has the shape ", Dims{layout.rows, layout.columns}, ", which is no whole words");
  return kVersion == 1 && matrix.has_lowest_zero ? "has a zero point of 0" : "";
}

void write_gptq(const PackedMatrix& matrix, quant::ScaleType type, int version,
                std::span<const TensorSink> sinks) {
  const Weight weight = matrix.rows.read();
  const quant::RowSource source = detail::rows_of(weight);
  const i64 rows = matrix.layout.rows;
  const i64 columns = matrix.layout.columns;
  const i64 groups = matrix.layout.row_groups();
  const int bits = matrix.layout.encoding.code_bits();
  const int scale_bytes = bytes_of(type);

  std::vector<int> order(columns);
  std::iota(order.begin(), order.end(), 0);
  if (const std::optional<Array> orders = detail::orders_of(detail::WeightData::of(weight))) {
    const i64 own = matrix.rows.first / source.packed.layout.rows;
    std::copy_n(static_cast<const int*>(orders->data()) + own * columns, columns, order.begin());
  }
  std::vector<int> group_of(columns);
  for (i64 at = 0; at < columns; ++at)
    group_of[order[at]] = static_cast<int>(at / (columns / groups));

  std::vector<u32> codes(columns * bits / 32 * rows);
  std::vector<u32> zeros(rows * bits / 32 * groups);
  std::vector<u8> scales(groups * rows * scale_bytes);
  // A panel's zeros are whole words, so no two threads share one.
  for_each_block(rows, quant::kPanelRows, [&](i64 begin, i64 end) {
    for (i64 index = begin; index < end; ++index) {
      const IntegerRow row(source, matrix, index, type);
      for (i64 at = 0; at < columns; ++at)
        put_code(&codes[index], rows, bits, order[at], row.codes[at]);
      for (i64 group = 0; group < groups; ++group) {
        put_code(&zeros[rows * bits / 32 * group], 1, bits, index,
                 row.zero_points[group] - (version == 1 ? 1 : 0));
        std::memcpy(&scales[(group * rows + index) * scale_bytes], &row.scales[group * scale_bytes],
                    scale_bytes);
      }
    }
  });
  sinks[0].write(0, std::ssize(codes) * 4, codes.data());
  sinks[1].write(0, std::ssize(zeros) * 4, zeros.data());
  sinks[2].write(0, std::ssize(scales), scales.data());
  sinks[3].write(0, columns * 4, group_of.data());
}

template <int kVersion>
Job gptq_job(const PackedMatrix& matrix) {
  const quant::ScaleType type = matrix.fits_float16 ? quant::ScaleType::Float16 : matrix.scale_type;
  const i64 rows = matrix.layout.rows;
  const i64 columns = matrix.layout.columns;
  const i64 groups = matrix.layout.row_groups();
  const int bits = matrix.layout.encoding.code_bits();
  const std::string& module = matrix.module;
  Job job = {
      {{module + ".qweight", "I32", {columns * bits / 32, rows}, columns * bits / 8 * rows},
       {module + ".qzeros", "I32", {groups, rows * bits / 32}, rows * bits / 8 * groups},
       {module + ".scales", dtype_name_of(type), {groups, rows}, groups * rows * bytes_of(type)},
       {module + ".g_idx", "I32", {columns}, columns * 4}},
      0,
      std::bind_front(write_gptq, matrix, type, kVersion)};
  job.source_bytes = bytes_of(job);
  return job;
}

std::string gptq_scheme(const quant::Layout& layout) {
  return concat(R"("bits": )", layout.encoding.code_bits(), R"(, "group_size": )",
                layout.group_size > 0 ? layout.group_size : -1, R"(, "sym": )",
                layout.encoding.offset == quant::Offset::None ? "true" : "false");
}

template <int kVersion>
std::string gptq_settings(const WrittenModules& modules, const Json& /*config*/) {
  const std::string usual = gptq_scheme(modules.usual().layout);
  std::vector<std::string> dynamic;
  for (const std::string& pattern : ignore_patterns(modules.plain, modules.quantized))
    dynamic.push_back(json_string("-:" + pattern.substr(3)) + ": {}");
  bool reordered = false;
  bool has_head = false;
  for (const auto& [name, layout] : modules.quantized) {
    reordered |= layout.encoding.reordered;
    has_head |= name.ends_with("lm_head");
    if (gptq_scheme(layout) == usual) continue;
    dynamic.push_back(
        concat(json_string("+:" + as_pattern(name) + "$"), ": {", gptq_scheme(layout), '}'));
  }
  return json_object(
      {R"("quant_method": "gptq")",
       concat(R"("checkpoint_format": )", json_string(kVersion == 1 ? "gptq" : "gptq_v2")), usual,
       concat(R"("desc_act": )", reordered ? "true" : "false"),
       concat(R"("lm_head": )", has_head ? "true" : "false"),
       R"("dynamic": )" + json_object(dynamic, 2)},
      1);
}

}  // namespace

const OutputLayout kGptqOutput = {"GPTQ", gptq_misfit<1>, gptq_job<1>, gptq_settings<1>};
const OutputLayout kGptqV2Output = {"GPTQ", gptq_misfit<2>, gptq_job<2>, gptq_settings<2>};

}  // namespace turnout::checkpoint
