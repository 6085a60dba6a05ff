#include "checkpoint/write/compressed.hpp"

#include <algorithm>
#include <array>

#include "backend/cpu/row_quantizer.hpp"
#include "base/parallel.hpp"
#include "checkpoint/load.hpp"
#include "checkpoint/write/packed_matrix.hpp"
#include "quant/formats.hpp"
#include "weight/assemble.hpp"
#include "weight/public_rows.hpp"

namespace turnout::checkpoint {
namespace {

using quant::Layout;

/// The order of `compressed_tensors`. The third is the global scale or the shape.
enum : u8 { kCodes, kScales, kThird, kZeroPoints };

bool is_nvfp4(const Layout& layout) {
  return quant::info_of(layout.encoding).format == Format::Nvfp4;
}

bool in_words(const Layout& layout) { return traits_of(layout.encoding.element).is_integer; }

i64 rows_per_scale(const Layout& layout) {
  const bool blocks = quant::info_of(layout.encoding).has_blocks() && layout.group_size > 0;
  return blocks ? quant::kBlockSize : 1;
}

void write_third(const Layout& layout, float divisor, std::span<const TensorSink> sinks) {
  const std::array shape = {layout.rows, layout.columns};
  if (is_nvfp4(layout)) sinks[kThird].write(0, sizeof divisor, &divisor);
  if (in_words(layout)) sinks[kThird].write(0, sizeof shape, shape.data());
}

i64 row_code_bytes(const Layout& layout) {
  const i64 bits = layout.columns * layout.encoding.code_bits();
  return in_words(layout) ? ceil_div(bits, 32) * 4 : bits / 8;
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

  /// Encodes row `index` of the source as this block's `row`, and gives any `rounded` values.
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
    if (const i64 shared = rows_per_scale(layout_); first_row % shared == 0) {
      sinks[kScales].write(first_row / shared * scale_bytes_,
                           shared > 1 ? scale_bytes_ : std::ssize(scales_), scales_.data());
    }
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
  const i64 scale_rows = ceil_div(rows, rows_per_scale(layout));
  const PlannedTensor scales = {module + ".weight_scale",
                                dtype_name_of(type),
                                {scale_rows, groups},
                                scale_rows * groups * bytes_of(type)};
  if (layout.encoding.element == quant::Element::E4M3)
    return {{module + ".weight", "F8_E4M3", {rows, width}, rows * width}, scales};
  if (!in_words(layout)) {
    std::vector<PlannedTensor> tensors = {
        {module + ".weight_packed", "U8", {rows, width}, rows * width}, scales};
    if (is_nvfp4(layout)) tensors.push_back({module + ".weight_global_scale", "F32", {1}, 4});
    return tensors;
  }
  std::vector<PlannedTensor> tensors = {
      {module + ".weight_packed", "I32", {rows, width / 4}, rows * width},
      scales,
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
    cpu::RowQuantizer quantizer(source.rows(), layout);
    const bool ahead = quantizer.applies();
    const quant::RowSource rows = ahead ? quantizer.quantize(begin, end - begin) : source.rows();
    for (i64 row = begin; row < end; ++row) {
      block.set(row - begin, rows, ahead ? row - begin : row, rounded.data());
      const quant::StridedRow own = source.rows().values.row(0, row);
      for (i64 column = 0; column < layout.columns; column += quant::kStepColumns) {
        std::ranges::copy(own.numbers(column).at, &values[column]);
      }
      add_squares(values, rounded, norms[begin / quant::kPanelRows]);
    }
    block.write(begin, sinks);
  });

  write_third(layout, 1 / scaling.global_scale, sinks);
  SquaredNorms total;
  for (const SquaredNorms& part : norms)
    total = {total.error + part.error, total.values + part.values};
  return total;
}

Job compressed_job(const PackedMatrix& matrix, std::optional<float> stored_global_scale) {
  Job job = {compressed_tensors(matrix.module, matrix.layout, matrix.scale_type), 0,
             [matrix, stored_global_scale](std::span<const TensorSink> sinks) {
               const Weight weight = matrix.rows.read();
               const quant::RowSource packed = detail::rows_of(weight);
               for_each_block(matrix.layout.rows, quant::kPanelRows, [&](i64 begin, i64 end) {
                 Block block(matrix.layout, matrix.scale_type, end - begin);
                 for (i64 row = begin; row < end; ++row)
                   block.set(row - begin, packed, matrix.rows.first + row, nullptr);
                 block.write(begin, sinks);
               });
               if (stored_global_scale) write_third(matrix.layout, *stored_global_scale, sinks);
             }};
  job.source_bytes = bytes_of(job);
  return job;
}

void check_writable(std::string_view name, Format format) {
  if (quant::info_of(format).is_quantized() && format != Format::Affine) return;
  fail(ErrorCode::InvalidArgument, name, ": cannot write ", format,
       "; the formats are nvfp4, mxfp4, w4, w8, fp8 and mxfp8");
}

}  // namespace turnout::checkpoint
