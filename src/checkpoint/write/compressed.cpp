#include "checkpoint/write/compressed.hpp"

#include <algorithm>
#include <array>
#include <sstream>

#include "base/parallel.hpp"
#include "checkpoint/json.hpp"
#include "checkpoint/load.hpp"
#include "quant/formats.hpp"
#include "weight/public_rows.hpp"

namespace turnout::checkpoint {
namespace {

using quant::Layout;

/// The order of `compressed_tensors`. The third is the global scale or the shape.
enum : u8 { kCodes, kScales, kThird, kZeroPoints };

bool is_nvfp4(const Layout& layout) {
  return quant::info_of(layout.encoding).format == Format::Nvfp4;
}

i64 row_code_bytes(const Layout& layout) {
  const i64 bits = layout.columns * layout.encoding.code_bits();
  return is_nvfp4(layout) ? bits / 8 : ceil_div(bits, 32) * 4;
}

/// Consecutive rows as they go on disk. The first is a multiple of eight.
class Block {
 public:
  Block(const Layout& layout, quant::ScaleType type, i64 rows)
      : layout_(layout),
        type_(type),
        groups_(layout.row_groups()),
        scale_bytes_(bytes_of(type) * groups_),
        codes_(rows * row_code_bytes(layout)),
        scales_(rows * scale_bytes_),
        zero_points_(ceil_div(rows, 8) * groups_) {}

  /// Encodes row `index` of the source as this block's `row`, and gives its rounded values.
  void set(i64 row, const quant::RowSource& source, i64 index, float* rounded) {
    std::vector<signed char> zeros(layout_.encoding.offset == quant::Offset::ZeroPoint ? groups_
                                                                                       : 0);
    detail::read_row(
        source, layout_, index,
        {codes_.data() + row * row_code_bytes(layout_), false, scales_.data() + row * scale_bytes_,
         type_, zeros.empty() ? nullptr : zeros.data(), rounded});
    for (i64 group = 0; group < std::ssize(zeros); ++group) {
      zero_points_[row / 8 * groups_ + group] |= static_cast<u32>(zeros[group] + 8) << row % 8 * 4;
    }
  }

  void write(i64 first_row, std::span<const TensorSink> sinks) const {
    sinks[kCodes].write(first_row * row_code_bytes(layout_), std::ssize(codes_), codes_.data());
    sinks[kScales].write(first_row * scale_bytes_, std::ssize(scales_), scales_.data());
    if (layout_.encoding.offset == quant::Offset::ZeroPoint)
      sinks[kZeroPoints].write(first_row / 8 * groups_ * 4, std::ssize(zero_points_) * 4,
                               zero_points_.data());
  }

 private:
  const Layout& layout_;
  quant::ScaleType type_;
  i64 groups_;
  i64 scale_bytes_;
  std::vector<u8> codes_;
  std::vector<u8> scales_;
  std::vector<u32> zero_points_;
};

void add_squares(std::span<const float> values, std::span<const float> rounded,
                 SquaredNorms& norms) {
  // Several sums, so that each addition need not wait for the last.
  std::array<SquaredNorms, 4> lanes;
  for (std::size_t i = 0; i < values.size(); ++i) {
    const double error = rounded[i] - values[i];
    lanes[i % lanes.size()].error += error * error;
    lanes[i % lanes.size()].values += double{values[i]} * values[i];
  }
  for (const SquaredNorms& lane : lanes)
    norms = {norms.error + lane.error, norms.values + lane.values};
}

}  // namespace

std::vector<PlannedTensor> compressed_tensors(const std::string& module, const Layout& layout,
                                              quant::ScaleType type) {
  const i64 rows = layout.rows;
  const i64 groups = layout.row_groups();
  const i64 width = row_code_bytes(layout);
  if (is_nvfp4(layout)) {
    return {{module + ".weight_packed", "U8", {rows, width}, rows * width},
            {module + ".weight_scale", "F8_E4M3", {rows, groups}, rows * groups},
            {module + ".weight_global_scale", "F32", {1}, 4}};
  }
  std::vector<PlannedTensor> tensors = {
      {module + ".weight_packed", "I32", {rows, width / 4}, rows * width},
      {module + ".weight_scale",
       type == quant::ScaleType::Float16 ? "F16" : "BF16",
       {rows, groups},
       rows * groups * 2},
      {module + ".weight_shape", "I64", {2}, 16}};
  if (layout.encoding.offset == quant::Offset::ZeroPoint) {
    tensors.push_back({module + ".weight_zero_point",
                       "I32",
                       {ceil_div(rows, 8), groups},
                       ceil_div(rows, 8) * groups * 4});
  }
  return tensors;
}

SquaredNorms write_compressed(std::string_view name, const Tensor& dense, const Layout& layout,
                              const detail::Scaling& scaling, std::span<const TensorSink> sinks) {
  const detail::DenseSource source =
      blaming_the_file([&] { return detail::DenseSource(name, dense, layout, scaling); });
  std::vector<SquaredNorms> norms(ceil_div(layout.rows, quant::kPanelRows));
  for_each_block(layout.rows, quant::kPanelRows, [&](i64 begin, i64 end) {
    Block block(layout, scaling.type, end - begin);
    std::vector<float> values(round_up(layout.columns, quant::kStepColumns));
    std::vector<float> rounded(values.size());
    for (i64 row = begin; row < end; ++row) {
      block.set(row - begin, source.rows(), row, rounded.data());
      const quant::StridedRow own = source.rows().values.row(0, row);
      for (i64 column = 0; column < layout.columns; column += quant::kStepColumns) {
        std::ranges::copy(own.numbers(column).at, &values[column]);
      }
      add_squares(values, rounded, norms[begin / quant::kPanelRows]);
    }
    block.write(begin, sinks);
  });

  if (is_nvfp4(layout)) {
    const float divisor = 1 / scaling.global_scale;
    sinks[kThird].write(0, sizeof divisor, &divisor);
  } else {
    const std::array shape = {layout.rows, layout.columns};
    sinks[kThird].write(0, sizeof shape, shape.data());
  }
  SquaredNorms total;
  for (const SquaredNorms& part : norms)
    total = {total.error + part.error, total.values + part.values};
  return total;
}

std::string compressed_config(const Layout& layout, std::span<const std::string> ignored,
                              std::string_view more) {
  const bool nvfp4 = is_nvfp4(layout);
  const bool groups = layout.group_size > 0;
  const char* storage = nvfp4 ? "nvfp4-pack-quantized" : "pack-quantized";
  const char* strategy = groups ? "group" : "channel";
  std::ostringstream text;
  text << std::boolalpha << R"({
    "quant_method": "compressed-tensors",
    "quantization_status": "compressed",
    "format": ")"
       << storage << R"(",
    "config_groups": {
      "group_0": {
        "targets": ["Linear"],
        "format": ")"
       << storage << R"(",
        "weights": {
          "type": ")"
       << (nvfp4 ? "float" : "int") << R"(",
          "num_bits": )"
       << layout.encoding.code_bits() << R"(,
          "strategy": ")"
       << (nvfp4 ? "tensor_group" : strategy) << R"(",
          "group_size": )"
       << (groups ? std::to_string(layout.group_size) : "null") << R"(,
          "symmetric": )"
       << (layout.encoding.offset == quant::Offset::None)
       << (nvfp4 ? R"(,
          "scale_dtype": "torch.float8_e4m3fn")"
                 : "")
       << R"(,
          "dynamic": false
        }
      }
    },
    "ignore": [)";
  for (const std::string& module : ignored)
    text << (&module == ignored.data() ? "\n      " : ",\n      ") << json_string(module);
  text << "\n    ]" << (more.empty() ? "" : ",\n    ") << more << "\n  }";
  return text.str();
}

void check_writable(Format format) {
  if (format == Format::Nvfp4 || format == Format::W8 || format == Format::W4) return;
  fail(ErrorCode::InvalidArgument, "quantize: cannot write ", format,
       "; the formats are nvfp4, w8 and w4");
}

}  // namespace turnout::checkpoint
