#include "weight/layout.hpp"

#include "base/fail.hpp"
#include "quant/formats.hpp"
#include "weight/weight_data.hpp"

namespace turnout {
namespace {

using quant::FormatInfo;
using quant::ScaleType;

/// 0 for one scale a row, or for none.
int checked_group_size(std::string_view name, const FormatInfo& info, int given) {
  const bool floats = info.takes_whole_rows();
  if (given == 0 || given == info.group_size) return info.group_size;
  if (given == kPerRow && floats) return 0;
  if (info.has_free_groups() && (given == 32 || given == 64 || given == 128)) return given;
  if (!info.is_quantized()) {
    fail(ErrorCode::InvalidArgument, name, ": group size ", given, " was given, but ", info.name,
         " has no groups; leave it out");
  }
  fail(ErrorCode::InvalidArgument, name, ": group size ", given, " is not one of ", info.name,
       "'s; expected ", info.has_free_groups() ? "32, 64, 128" : std::to_string(info.group_size),
       floats ? ", or -1 for one scale per row" : "");
}

ScaleType checked_scale_type(std::string_view name, const FormatInfo& info,
                             const LayoutOptions& options) {
  if (!options.blocks && !info.has_blocks()) {
    fail(ErrorCode::InvalidArgument, name, ": blocks is false, but ", info.name, " has none");
  }
  if (!options.scale_dtype) return options.blocks ? info.scale : ScaleType::Float32;
  const ScaleType type = detail::scale_type_of(*options.scale_dtype);
  if (type == ScaleType::None || !info.encoding().has_float_scales()) {
    fail(ErrorCode::InvalidType, name, ": scale_dtype is ", *options.scale_dtype, ", but ",
         info.name, type == ScaleType::None ? " has no such scales" : "'s scales have one type");
  }
  if (!info.has_blocks()) return type;
  return options.blocks ? info.scale : ScaleType::Float32;
}

}  // namespace

ScaleType detail::scale_type_of(DType dtype) {
  if (dtype == DType::BFloat16) return ScaleType::BFloat16;
  if (dtype == DType::Float16) return ScaleType::Float16;
  return dtype == DType::Float32 ? ScaleType::Float32 : ScaleType::None;
}

std::optional<DType> detail::dtype_of(ScaleType type) {
  for (const DType dtype : {DType::BFloat16, DType::Float16, DType::Float32}) {
    if (scale_type_of(dtype) == type) return dtype;
  }
  return std::nullopt;
}

quant::Layout detail::layout_for(std::string_view name, Format format, const LayoutOptions& options,
                                 const Dims& shape) {
  const FormatInfo& info = quant::info_of(format);
  if ((shape.size() != 2 && shape.size() != 3) || *std::ranges::min_element(shape) < 0) {
    fail(ErrorCode::InvalidArgument, name, ": the shape is ", shape,
         "; expected a matrix [N, K] or a stack [E, N, K]");
  }
  if (options.zero_points && !info.zero_points) {
    fail(ErrorCode::InvalidArgument, name, ": ", format,
         " takes no zero points; only w4 and affine have them");
  }
  const int group = checked_group_size(name, info, options.group_size);
  if (options.reordered && (!info.has_free_groups() || group == 0)) {
    fail(ErrorCode::InvalidArgument, name, ": ", format,
         info.has_free_groups() ? " with one scale a row" : "",
         " takes no column order; only w4, w8 and affine in groups have one");
  }
  const ScaleType scale = checked_scale_type(name, info, options);
  const quant::Layout layout = {
      {quant::element_of(name, info, options.bits), group > 0 ? scale : ScaleType::None,
       quant::chunk_scales_for(group), options.zero_points ? quant::Offset::ZeroPoint : info.offset,
       options.reordered},
      group,
      shape.size() == 3 ? shape[0] : 1,
      shape[-2],
      shape[-1]};
  if (!info.has_blocks() && group > 0 && layout.columns % group != 0) {
    fail(ErrorCode::InvalidArgument, name, ": the weight is ", shape, ", but K = ", layout.columns,
         " must be a multiple of the ", format, " group size, ", group);
  }
  // A view with zero strides can describe a weight whose padded size overflows.
  if (static_cast<double>(layout.experts) * (static_cast<double>(layout.rows) + quant::kPanelRows) *
          (static_cast<double>(layout.columns) + quant::kChunkColumns) >
      0x1p59) {
    fail(ErrorCode::OutOfMemory, name, ": out of memory for a weight of shape ", shape);
  }
  return layout;
}

quant::Layout detail::layout_of(const WeightLayout& layout) {
  return layout_for("WeightLayout", layout.format(), layout.options(), layout.shape());
}

WeightLayout::WeightLayout(Format format, const Dims& shape, const LayoutOptions& options)
    : format_(format), shape_(shape), options_(options) {
  const quant::Layout layout = detail::layout_of(*this);
  const quant::Encoding& encoding = layout.encoding;
  // In one spelling, so that equal layouts compare equal.
  options_ = {layout.group_size == 0 && encoding.has_float_scales() ? kPerRow : layout.group_size,
              options.zero_points};
  options_.bits = quant::chosen_bits(encoding);
  options_.reordered = encoding.reordered;
  if (quant::info_of(format).has_blocks()) {
    options_.blocks = encoding.scale != ScaleType::Float32;
    return;
  }
  options_.scale_dtype = detail::dtype_of(encoding.scale);
}

std::size_t WeightLayout::nbytes() const {
  return static_cast<std::size_t>(detail::layout_of(*this).bytes());
}

WeightLayout WeightLayout::slice(int axis, std::int64_t start, std::int64_t stop) const {
  const int rank = shape_.size();
  if (axis < -rank || axis >= rank) {
    fail(ErrorCode::InvalidArgument, "slice: a weight of shape ", shape_, " has no axis ", axis);
  }
  const i64 extent = shape_[axis];
  if (start < 0 || stop < start || stop > extent) {
    fail(ErrorCode::InvalidArgument, "slice: [", start, ", ", stop, ") is not within axis ", axis,
         " of ", shape_);
  }
  const quant::Layout layout = detail::layout_of(*this);
  const int from_end = axis < 0 ? -axis : rank - axis;
  if (from_end == 1 && options_.reordered && stop - start != extent) {
    fail(ErrorCode::InvalidArgument, "slice: [", start, ", ", stop,
         ") would split the groups of a weight with a column order, whose columns lie apart");
  }
  i64 unit = from_end == 1 ? std::max(layout.group_size, 1) : 1;
  if (from_end == 2 && layout.encoding.scale == ScaleType::BlockFloat32) unit = quant::kPanelRows;
  if (start % unit != 0 || (stop % unit != 0 && stop != extent)) {
    const auto nearest = [&](i64 value) {
      const i64 below = value / unit * unit;
      return below == value ? std::to_string(value) : concat(below, " or ", below + unit);
    };
    fail(ErrorCode::InvalidArgument, "slice: [", start, ", ", stop, ") would split the ", unit,
         from_end == 1 ? " columns" : " rows", " that share a ", format_,
         " scale; the nearest that work start at ", nearest(start), " and have a size of ",
         nearest(stop - start));
  }
  Dims shape = shape_;
  shape[axis] = stop - start;
  return {format_, shape, options_};
}

Weight WeightLayout::view(const Array& memory) const {
  return detail::WeightData::wrap(detail::WeightData::borrow(
      "WeightLayout.view: memory", detail::layout_of(*this), shape_.size() == 3, memory));
}

}  // namespace turnout
