// New weights from codes and from dense values.
#include <algorithm>
#include <deque>

#include "base/fail.hpp"
#include "quant/formats.hpp"
#include "weight/assemble.hpp"
#include "weight/column_orders.hpp"
#include "weight/layout.hpp"
#include "weight/parts.hpp"

namespace turnout {
namespace {

using detail::WeightData;
using quant::ScaleType;

/// The rows that a part of `part_shape` gives a weight of `shape`.
i64 part_rows(std::string_view name, const Dims& part_shape, const Dims& shape) {
  if (part_shape[-1] != shape[-1]) {
    fail(ErrorCode::InvalidArgument, name, ": it holds a weight of shape ", part_shape,
         "; expected K = ", shape[-1]);
  }
  return part_shape[-2] * (part_shape.size() == 3 ? part_shape[0] : 1);
}

void check_filled(const detail::Runs& runs, const quant::Layout& layout) {
  if (runs.next_row() == layout.experts * layout.rows) return;
  fail(ErrorCode::InvalidArgument, "Weight: the parts have ", runs.next_row(),
       " rows in all; expected ", layout.experts * layout.rows);
}

}  // namespace

Weight detail::pack_parts(Format format, const Dims& shape, std::span<const CodedPart> parts,
                          Stream stream) {
  std::deque<CodedSource> sources;
  LayoutOptions options;
  Runs runs;
  for (const auto& [name, scales_name, codes] : parts) {
    const CodedSource& source = sources.emplace_back(name, scales_name, format, codes, stream);
    if (source.group_size() != sources[0].group_size()) {
      fail(ErrorCode::InvalidArgument, name, ": its group size is ", source.group_size(),
           " and that of ", parts[0].name, " is ", sources[0].group_size(), "; they must agree");
    }
    if (quant::info_of(format).has_widths() &&
        (codes.bits != parts[0].codes.bits ||
         source.has_zero_points() != sources[0].has_zero_points())) {
      fail(ErrorCode::InvalidArgument, name,
           ": its bits or its kind of offset differ from those of ", parts[0].name,
           "; they must agree");
    }
    options.group_size = source.group_size();
    options.bits = codes.bits;
    options.zero_points |= source.has_zero_points();
    options.reordered |= codes.column_order.has_value();
    runs.add(source.rows(), 0, part_rows(name, source.shape(), shape));
  }
  quant::Layout layout = layout_for("Weight", format, options, shape);
  check_filled(runs, layout);
  ColumnOrders orders(layout);
  for (i64 index = 0, row = 0; options.reordered && index < std::ssize(parts); ++index) {
    const Dims& own = sources[index].shape();
    const std::string& name = parts[index].name;
    const auto given = checked_orders(name, parts[index].codes.column_order, own, stream);
    for (i64 matrix = 0; matrix < (own.size() == 3 ? own[0] : 1) && own[-2] > 0; ++matrix) {
      orders.add(name, given, row / layout.rows, 1, matrix);
      row += own[-2];
    }
  }
  const Device device = sources.empty() ? Device() : sources[0].device();
  // The memory comes first, so that an impossible size fails before its scales are read.
  std::optional data = WeightData::allocate(layout, shape.size() == 3, device);
  const quant::Findings found = runs.survey(layout, device, stream);
  if (found.bad_value != 0) {
    for (const CodedSource& source : sources) source.refuse_bad_value(stream);
  }
  layout.encoding.scale = narrowest_scale_type(layout, found);
  if (layout.bytes() != data->layout.bytes()) {
    data.reset();
    data = WeightData::allocate(layout, shape.size() == 3, device);
  }
  data->layout = layout;
  runs.pack_into(*data, stream);
  orders.write(*data, stream);
  return WeightData::wrap(*std::move(data));
}

quant::Layout detail::quantized_layout(std::string_view name, Format format,
                                       const QuantizeOptions& options, const Dims& shape) {
  const quant::Layout layout = layout_for(
      name, format,
      {.group_size = options.group_size, .zero_points = options.zero_points, .bits = options.bits},
      shape);
  if (options.zero_points && options.group_size == kPerRow) {
    fail(ErrorCode::InvalidArgument, name,
         ": zero points are chosen for groups of 32, 64 or 128, not for whole rows");
  }
  return layout;
}

Weight detail::quantize_parts(Format format, const QuantizeOptions& options, const Dims& shape,
                              std::span<const DensePart> parts, Scaling scaling, Stream stream) {
  scaling.rounding = options.rounding;
  for (const auto& [name, values] : parts) DenseSource::check(name, values);
  quant::Layout layout =
      quantized_layout(parts.empty() ? "quantize" : parts[0].name, format, options, shape);
  if (layout.group_size > 0) layout.encoding.scale = scaling.type;
  // Each matrix has its own blocks, which may then start within a panel.
  const auto splits_panels = [&](const DensePart& part) {
    const i64 rows = part.values.shape()[-2];
    return rows != layout.rows && rows % quant::kPanelRows != 0;
  };
  if (layout.encoding.scale == ScaleType::BlockFloat32 &&
      std::ranges::any_of(parts, splits_panels)) {
    layout.encoding.scale = ScaleType::Float32;
  }
  WeightData data = WeightData::allocate(layout, shape.size() == 3,
                                         parts.empty() ? Device() : parts[0].values.device());
  std::deque<DenseSource> sources;
  Runs runs;
  for (const auto& [name, values] : parts) {
    const i64 rows = part_rows(name, values.shape(), shape);
    runs.add(sources.emplace_back(name, values, layout, scaling, stream).rows(), 0, rows);
  }
  check_filled(runs, layout);
  runs.pack_into(data, stream);
  return WeightData::wrap(std::move(data));
}

Weight quantize(const Tensor& dense, Format format, const QuantizeOptions& options, Stream stream) {
  synchronize(dense.device(), stream);  // It refuses a capture before anything is queued.
  const detail::DensePart part = {"quantize", dense};
  return detail::quantize_parts(format, options, dense.shape(), {&part, 1},
                                detail::scaling_for(format, dense.dtype()), stream);
}

Weight Weight::from_codes(Format format, const CodesView& codes, Stream stream) {
  const std::string name = "Weight.from_codes";
  synchronize(codes.codes.device(), stream);
  if (!quant::info_of(format).is_quantized()) {
    detail::check_unquantized(name, format, codes);
    const detail::DensePart part = {name, codes.codes};
    return detail::quantize_parts(format, {}, codes.codes.shape(), {&part, 1}, {}, stream);
  }
  const detail::CodedPart part = {name, name, codes};
  const Dims shape = detail::CodedSource(name, name, format, codes, stream).shape();
  return detail::pack_parts(format, shape, {&part, 1}, stream);
}

}  // namespace turnout
