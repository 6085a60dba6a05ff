// A weight's properties, and the ways to read it back.
#include "turnout/weight.hpp"

#include <utility>
#include <vector>

#include "backend/dispatch.hpp"
#include "base/parallel.hpp"
#include "quant/formats.hpp"
#include "weight/assemble.hpp"
#include "weight/column_orders.hpp"
#include "weight/layout.hpp"
#include "weight/public_rows.hpp"

namespace turnout {
namespace {

using detail::WeightData;

Array array_of_width(DType dtype, Dims shape, i64 width) {
  shape[-1] = width;
  return {dtype, shape};
}

template <class Byte = u8>
Byte* row_of(const std::optional<Array>& array, i64 row) {
  if (!array) return nullptr;
  return static_cast<Byte*>(array->data()) +
         row * array->shape()[-1] * static_cast<i64>(size_of(array->dtype()) / sizeof(Byte));
}

/// Whether the values are the same within each run of `length`.
bool constant_in_runs(std::span<const float> values, i64 length) {
  for (std::size_t i = 0; i < values.size(); ++i) {
    if (bits_of(values[i]) != bits_of(values[i - i % length])) return false;
  }
  return true;
}

/// One scale for a matrix, or one for each expert, unless rows need their own.
Array compact_global_scales(std::span<const float> row_scales, const WeightData& data) {
  const quant::Layout& layout = data.layout;
  const bool per_matrix = constant_in_runs(row_scales, layout.rows);
  Dims shape = data.stacked ? Dims{layout.experts, layout.rows} : Dims{layout.rows};
  if (per_matrix) shape = data.stacked ? Dims{layout.experts} : Dims{};
  Array scales(DType::Float32, shape);
  auto* values = static_cast<float*>(scales.data());
  for (i64 i = 0; i < scales.element_count(); ++i) {
    values[i] = row_scales.empty() ? 1.0F : row_scales[per_matrix ? i * layout.rows : i];
  }
  return scales;
}

}  // namespace

Weight::Weight(std::shared_ptr<const WeightData> data) : data_(std::move(data)) {}

Dims Weight::shape() const {
  const quant::Layout& layout = data_->layout;
  if (data_->stacked) return {layout.experts, layout.rows, layout.columns};
  return {layout.rows, layout.columns};
}

Format Weight::format() const noexcept { return quant::info_of(data_->layout.encoding).format; }

int Weight::group_size() const noexcept {
  const int columns = data_->layout.group_size;
  return data_->layout.encoding.has_float_scales() && columns == 0 ? kPerRow : columns;
}

WeightLayout Weight::layout() const {
  const quant::Encoding& encoding = data_->layout.encoding;
  LayoutOptions options = {group_size(), encoding.offset == quant::Offset::ZeroPoint,
                           detail::dtype_of(encoding.scale)};
  options.bits = quant::chosen_bits(encoding);
  options.reordered = encoding.reordered;
  options.blocks = !quant::info_of(encoding).has_blocks() || !options.scale_dtype;
  return {format(), shape(), options};
}

Device Weight::device() const noexcept { return data_->bytes.device(); }

std::size_t Weight::nbytes() const noexcept {
  return static_cast<std::size_t>(data_->layout.bytes());
}

Weight Weight::to(Device device) const {
  if (device == this->device()) return *this;
  WeightData moved = WeightData::allocate(data_->layout, data_->stacked, device);
  copy(data_->bytes, moved.bytes);
  return WeightData::wrap(std::move(moved));
}

Codes Weight::to_codes() const {
  const Weight host = to(Device::cpu());
  const quant::Layout& layout = data_->layout;
  const quant::FormatInfo& info = quant::info_of(layout.encoding);
  const bool floats = layout.encoding.has_float_scales();
  const bool paired = info.element == quant::Element::E2M1;
  const auto per_group = [&](DType dtype) {
    return array_of_width(dtype, shape(), layout.row_groups());
  };
  Codes result{array_of_width(info.code_dtype(), shape(), layout.columns / (paired ? 2 : 1))};
  if (info.is_quantized()) result.scales = per_group(floats ? DType::Float32 : DType::UInt8);
  const quant::Offset offset = layout.encoding.offset;
  if (offset == quant::Offset::ZeroPoint) result.zero_points = per_group(info.code_dtype());
  if (offset == quant::Offset::Bias) result.biases = per_group(DType::Float32);
  result.bits = quant::chosen_bits(layout.encoding);
  if (const std::optional<Array> orders = detail::orders_of(WeightData::of(host))) {
    const Dims own = data_->stacked ? orders->shape() : Dims{layout.columns};
    result.column_order =
        Array(Tensor(orders->data(), DType::Int32, own), std::make_shared<const Array>(*orders));
  }
  const std::optional<Array> codes = result.codes;
  const quant::RowSource source = detail::rows_of(host);
  std::vector<float> global_scales(layout.experts * layout.rows);
  for_each_block(std::ssize(global_scales), quant::kPanelRows, [&](i64 begin, i64 end) {
    for (i64 row = begin; row < end; ++row) {
      global_scales[row] = detail::read_row(source, layout, row,
                                            {row_of(codes, row), true, row_of(result.scales, row),
                                             floats ? quant::ScaleType::Float32 : info.scale,
                                             row_of<signed char>(result.zero_points, row), nullptr,
                                             row_of<float>(result.biases, row)});
    }
  });
  if (info.has_global_scale()) result.global_scale = compact_global_scales(global_scales, *data_);
  return result;
}

Array Weight::dequantize() const {
  Array dense(DType::Float32, shape(), device());
  packing_of(device()).dequantize(data_->packed(), static_cast<float*>(dense.data()), nullptr);
  synchronize(device());
  const std::optional<Array> orders = detail::orders_of(*data_);
  if (!orders) return dense;
  const Array host = device().is_cuda() ? Array(DType::Float32, shape()) : dense;
  if (device().is_cuda()) copy(dense, host);
  detail::restore_columns(*orders, host);
  if (device().is_cuda()) copy(host, dense);
  synchronize(device());
  return dense;
}

}  // namespace turnout
