#include <algorithm>
#include <utility>

#include "base/fail.hpp"
#include "quant/formats.hpp"
#include "weight/layout.hpp"
#include "weight/sources.hpp"
#include "weight/tensor_rows.hpp"
#include "weight/weight_data.hpp"

namespace turnout::detail {
namespace {

using quant::FormatInfo;
using quant::NumberType;

void check_presence(std::string_view name, const FormatInfo& info, const CodesView& view) {
  if (info.is_quantized() != view.scales.has_value()) {
    fail(ErrorCode::InvalidArgument, name, ": ", info.name,
         view.scales ? " takes no scales, but some were given"
                     : " needs scales, but none were given");
  }
  if (!info.has_global_scale() && view.global_scale) {
    fail(ErrorCode::InvalidArgument, name, ": ", info.name,
         " takes no global scale, but one was given");
  }
  if (!info.zero_points && view.zero_points) {
    fail(ErrorCode::InvalidArgument, name, ": ", info.name,
         " takes no zero points, but some were given; only w4 and affine have them");
  }
  if (!info.has_free_groups() && view.column_order) {
    fail(ErrorCode::InvalidArgument, name, ": ", info.name,
         " takes no column order, but one was given; only w4, w8 and affine have one");
  }
  if (info.offset != quant::Offset::Bias && view.biases) {
    fail(ErrorCode::InvalidArgument, name, ": ", info.name,
         " takes no biases, but some were given; only affine has them");
  }
  if (info.offset == quant::Offset::Bias &&
      view.biases.has_value() == view.zero_points.has_value()) {
    fail(ErrorCode::InvalidArgument, name, ": ", info.name, " needs biases or zero points, but ",
         view.biases ? "both" : "neither", " were given");
  }
  if (info.has_widths() && view.bits == 0)
    fail(ErrorCode::InvalidArgument, name, ": ", info.name, " needs bits, the width of a code");
  static_cast<void>(quant::element_of(name, info, view.bits));
}

bool is_words(const Tensor& codes) {
  return codes.dtype() == DType::Int32 || codes.dtype() == DType::UInt32;
}

void check_dtypes(std::string_view name, const FormatInfo& info, const CodesView& view) {
  const auto check = [&](std::string_view role, const Tensor& tensor, bool allowed,
                         std::string_view expected) {
    if (allowed) return;
    fail(ErrorCode::InvalidType, name, ": the dtype of the ", info.name, ' ', role, " is ",
         tensor.dtype(), "; expected ", expected);
  };
  const auto check_bytes = [&](std::string_view role, const Tensor& tensor, DType other) {
    check(role, tensor, tensor.dtype() == other || tensor.dtype() == DType::UInt8,
          other == DType::UInt8 ? "uint8" : concat(other, " or uint8"));
  };
  if (info.has_widths()) {
    check("codes", view.codes, view.codes.dtype() == DType::UInt8 || is_words(view.codes),
          "uint8, or words of int32 or uint32");
  } else {
    check_bytes("codes", view.codes,
                info.element == quant::Element::E4M3 ? DType::Float8E4M3 : info.code_dtype());
  }
  if (view.biases) check("biases", *view.biases, is_float(view.biases->dtype()), "a float type");
  if (info.encoding().has_float_scales()) {
    check("scales", *view.scales, is_float(view.scales->dtype()), "a float type");
  } else {
    check_bytes("scales", *view.scales, info.has_global_scale() ? DType::Float8E4M3 : DType::UInt8);
  }
  if (const auto& zeros = view.zero_points) {
    check("zero points", *zeros, zeros->dtype() == info.code_dtype(), to_string(info.code_dtype()));
  }
  if (const auto& global = view.global_scale) {
    check("global scale", *global, is_float(global->dtype()), "a float type");
  }
}

void check_devices(std::string_view name, const CodesView& view) {
  const auto check = [&](std::string_view role, const std::optional<Tensor>& tensor) {
    if (!tensor || tensor->device() == view.codes.device()) return;
    fail(ErrorCode::InvalidArgument, name, ": the codes are on ", view.codes.device(), " and the ",
         role, " on ", tensor->device(), "; they must be on one device");
  };
  check("scales", view.scales);
  check("zero points", view.zero_points);
  check("biases", view.biases);
  if (view.global_scale && view.global_scale->device().is_cuda()) {
    check("global scale", view.global_scale);
  }
}

/// The scales, with one for each matrix as [1,1] or [E,1,1].
Tensor scale_matrices(const FormatInfo& info, const CodesView& view) {
  const Tensor& scales = *view.scales;
  const bool stacked = view.codes.rank() == 3;
  const i64 matrices = stacked ? view.codes.shape()[0] : 1;
  const bool scalar = scales.element_count() == 1;
  if (!info.has_blocks() || (!scalar && scales.shape() != Dims{matrices})) return scales;
  if (!stacked) return {scales.data(), scales.dtype(), {1, 1}, scales.device()};
  return {scales.data(),
          scales.dtype(),
          {matrices, 1, 1},
          {scalar ? 0 : scales.strides()[0], 0, 0},
          scales.device()};
}

struct Grouping {
  int columns;  ///< As in `LayoutOptions`.
  i64 rows = 1;
};

/// What the shape of the scales implies.
Grouping checked_grouping(std::string_view name, const FormatInfo& info, const Dims& shape,
                          const Dims& scales) {
  const auto shape_for = [&](Grouping grouping) {
    Dims expected = shape;
    expected[-1] = grouping.columns == kPerRow ? 1 : ceil_div(shape[-1], grouping.columns);
    expected[-2] = ceil_div(shape[-2], grouping.rows);
    return expected;
  };
  const auto refuse = [&](const auto&... needs) {
    fail(ErrorCode::InvalidArgument, name, ": the shape of the scales is ", scales, "; a ",
         info.name, " weight of shape ", shape, " needs ", needs...);
  };
  constexpr int kBlock = quant::kBlockSize;
  if (info.has_blocks()) {
    // Blocks that are as wide as the matrix have one scale a row.
    const int block_columns = shape[-1] <= kBlock ? kPerRow : kBlock;
    for (const Grouping grouping : {Grouping{kPerRow},
                                    {kPerRow, std::max<i64>(shape[-2], 1)},
                                    {block_columns, kBlock},
                                    {kBlock},
                                    {kBlock, kBlock}}) {
      if (scales == shape_for(grouping)) return grouping;
    }
    refuse(shape_for({kBlock, kBlock}), ", ", shape_for({kBlock}), ", ", shape_for({kPerRow}),
           " or one scale for each matrix");
  }
  if (info.has_free_groups()) {
    for (const int group : {kPerRow, 32, 64, 128}) {
      if (group == kPerRow && !info.takes_whole_rows()) continue;
      if (scales == shape_for({group}) && shape[-1] % group == 0) return {group};
    }
    refuse(info.takes_whole_rows() ? "one scale in each row, or one" : "one scale",
           " for every 32, 64 or 128 columns");
  }
  const Grouping own = {layout_for(name, info.format, {}, shape).group_size};
  if (scales != shape_for(own)) refuse(shape_for(own));
  return own;
}

void check_global_scale(std::string_view name, const Tensor& scale, const Dims& shape) {
  const Dims rows(std::span(shape.begin(), shape.end() - 1));
  if (scale.element_count() != 1 && scale.shape() != rows && scale.shape() != Dims{shape[0]}) {
    fail(ErrorCode::InvalidArgument, name, ": the shape of the global scale is ", scale.shape(),
         "; a weight of shape ", shape, " takes a scalar, ",
         shape.size() == 3 ? "one for each expert, " : "", "or one for each row, ", rows);
  }
  if (scale.data() == nullptr && scale.element_count() > 0) {
    fail(ErrorCode::InvalidArgument, name, ": the pointer to the global scale is null");
  }
}

/// The global scale broadcast to the rows of a weight of `shape`, as [N,1] or [E,N,1].
Tensor global_scale_column(const Tensor& scale, const Dims& shape) {
  Dims column = shape;
  column[-1] = 1;
  Dims strides = shape;
  for (int axis = 0; axis < shape.size(); ++axis) {
    strides[axis] = scale.element_count() != 1 && axis < scale.rank() ? scale.strides()[axis] : 0;
  }
  return {scale.data(), scale.dtype(), column, strides, scale.device()};
}

NumberType scale_bytes_type(const FormatInfo& info) {
  return info.has_global_scale() ? NumberType::E4M3 : NumberType::E8M0;
}

}  // namespace

void check_unquantized(std::string_view name, Format format, const CodesView& view) {
  const FormatInfo& info = quant::info_of(format);
  check_presence(name, info, view);
  if (view.codes.dtype() != info.code_dtype()) {
    fail(ErrorCode::InvalidType, name, ": the dtype of the codes is ", view.codes.dtype(),
         "; expected ", info.code_dtype());
  }
  check_matrices(name, "codes", view.codes);
}

CodedSource::CodedSource(std::string name, std::string scales_name, Format format,
                         const CodesView& view, Stream stream)
    : name_(std::move(name)), scales_name_(std::move(scales_name)), format_(format), view_(view) {
  const FormatInfo& info = quant::info_of(format);
  check_presence(name_, info, view);
  check_dtypes(name_, info, view);
  check_devices(name_, view);
  check_matrices(name_, "codes", view.codes);
  view_.scales = scale_matrices(info, view);
  check_matrices(name_, "scales", *view_.scales);

  shape_ = view.codes.shape();
  const bool words = is_words(view.codes);
  if (words && shape_[-1] % view.bits != 0) {
    fail(ErrorCode::InvalidArgument, name_, ": codes of shape ", view.codes.shape(), " have ",
         shape_[-1], " words a row, but every 32 codes of ", view.bits, " bits take ", view.bits);
  }
  if (words) shape_[-1] /= view.bits;
  const bool paired =
      !info.has_widths() && traits_of(info.element).bits == 4 && view.codes.dtype() == DType::UInt8;
  if ((paired || words) && __builtin_mul_overflow(shape_[-1], words ? 32 : 2, &shape_[-1])) {
    fail(ErrorCode::InvalidArgument, name_, ": codes of shape ", view.codes.shape(),
         " are too wide");
  }
  const Grouping grouping = checked_grouping(name_, info, shape_, view_.scales->shape());
  group_size_ = grouping.columns;
  rows_ = {.kind = quant::RowSource::Kind::Coded,
           .values = words ? rows_of(view.codes, NumberType::Words, 4)
                           : rows_of(view.codes, NumberType::UInt8, paired ? 8 : 16),
           .scales = rows_of(*view_.scales, scale_bytes_type(info), 4),
           .scale_rows = grouping.rows};

  if (const std::optional<Tensor>& offsets = view.biases ? view.biases : view.zero_points) {
    const std::string_view role = view.biases ? "biases" : "zero points";
    check_matrices(name_, role, *offsets);
    if (offsets->shape() != view.scales->shape()) {
      fail(ErrorCode::InvalidArgument, name_, ": the shape of the ", role, " is ", offsets->shape(),
           "; expected that of the scales, ", view.scales->shape());
    }
    rows_.offsets = rows_of(*offsets);
  }
  if (!view.global_scale) return;
  Tensor global = *view.global_scale;
  check_global_scale(name_, global, shape_);
  if (!global.device().is_cuda() && global.element_count() == 1) {
    rows_.global_scale = rows_of(global_scale_column(global, shape_)).first.number(0);
    return;
  }
  if (global.device() != device()) {
    global = global_scales_.emplace(parameter_memory(global.dtype(), global.shape(), device()));
    copy(*view.global_scale, global, stream);
  }
  rows_.global_scales = rows_of(global_scale_column(global, shape_));
}

void CodedSource::refuse_bad_value(Stream stream) const {
  const FormatInfo& info = quant::info_of(format_);
  const auto check = [&](const std::string& name, std::string_view role, const Tensor& tensor,
                         NumberType bytes, const std::function<bool(float)>& is_bad,
                         std::string_view rule) {
    if (const auto found = find_number(tensor, bytes, is_bad, stream)) {
      fail(ErrorCode::InvalidArgument, name, ": the ", role, " at ", found->place, " is ",
           found->text, "; ", rule);
    }
  };
  const auto not_finite = [](float value) { return !quant::is_finite(value); };
  check(scales_name_, "scale", *view_.scales, scale_bytes_type(info), not_finite,
        "scales must be finite in float32");
  if (view_.global_scale) {
    check(scales_name_, "global scale", global_scale_column(*view_.global_scale, shape_), {},
          not_finite, "it must be finite in float32");
  }
  if (traits_of(info.element).has_nan) {
    check(name_, "code", view_.codes, NumberType::E4M3, not_finite, "codes must be finite");
  }
  if (view_.biases) {
    check(scales_name_, "bias", *view_.biases, {}, not_finite, "biases must be finite in float32");
  }
  const quant::ElementTraits traits = traits_of(quant::element_of(name_, info, view_.bits));
  if (!traits.is_integer) return;
  const int lowest = -static_cast<int>(traits.zero());
  const int highest = lowest + (1 << traits.bits) - 1;
  const auto outside = [&](int value) { return value < lowest || value > highest; };
  const std::string range =
      concat(info.name, info.has_widths() ? concat(" at ", traits.bits, " bits") : "", " takes ",
             lowest, " to ", highest);
  if (view_.codes.dtype() == info.code_dtype())
    check(name_, "code", view_.codes, NumberType::UInt8, outside, range);
  if (view_.zero_points)
    check(name_, "zero point", *view_.zero_points, NumberType::UInt8, outside, range);
}

}  // namespace turnout::detail
