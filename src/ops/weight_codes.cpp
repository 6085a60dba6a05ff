// Weights made from codes and scales in their public form.
#include <algorithm>
#include <deque>
#include <utility>
#include <vector>

#include "base/fail.hpp"
#include "format/coded_rows.hpp"
#include "format/scaling.hpp"
#include "ops/weight_data.hpp"
#include "ops/weight_parts.hpp"
#include "ops/weight_shape.hpp"
#include "turnout/weight.hpp"

namespace turnout {
namespace {

using detail::WeightData;

constexpr std::string_view kFromCodes = "Weight.from_codes";

bool is_quantized(Format format) { return format == Format::Nvfp4 || format == Format::W8; }

void check_dtype(std::string_view name, std::string_view role, DType dtype, bool allowed,
                 std::string_view expected) {
  if (!allowed) {
    fail(ErrorCode::InvalidType, name, ": the dtype of the ", role, " is ", dtype, "; expected ",
         expected);
  }
}

void check_presence(std::string_view name, Format format, const CodesView& view) {
  if (is_quantized(format) != view.scales.has_value()) {
    fail(ErrorCode::InvalidArgument, name, ": ", format,
         view.scales ? " takes no scales, but some were given"
                     : " needs scales, but none were given");
  }
  if (format != Format::Nvfp4 && view.global_scale) {
    fail(ErrorCode::InvalidArgument, name, ": ", format,
         " takes no global scale, but one was given; only nvfp4 has one");
  }
}

void check_dtypes(std::string_view name, Format format, const CodesView& view) {
  const DType codes = view.codes.dtype();
  if (!is_quantized(format)) {
    const DType expected = format == Format::BFloat16 ? DType::BFloat16 : DType::Float16;
    return check_dtype(name, "codes", codes, codes == expected, to_string(expected));
  }
  const DType scales = view.scales->dtype();
  if (format == Format::W8) {
    check_dtype(name, "w8 codes", codes, codes == DType::Int8 || codes == DType::UInt8, "int8");
    return check_dtype(name, "w8 scales", scales, format::is_float(scales), "a float type");
  }
  check_dtype(name, "nvfp4 codes", codes, codes == DType::UInt8, "uint8");
  check_dtype(name, "nvfp4 scales", scales, scales == DType::Float8E4M3 || scales == DType::UInt8,
              "float8_e4m3fn, or its bytes as uint8");
  if (view.global_scale) {
    const DType global = view.global_scale->dtype();
    check_dtype(name, "global scale", global, format::is_float(global), "a float type");
  }
}

void check_devices(std::string_view name, const CodesView& view) {
  const Device device = view.codes.device();
  if (view.scales && view.scales->device() != device) {
    fail(ErrorCode::InvalidArgument, name, ": the codes are on ", device, " and the scales on ",
         view.scales->device(), "; they must be on one device");
  }
  if (view.global_scale && view.global_scale->device().is_cuda() &&
      view.global_scale->device() != device) {
    fail(ErrorCode::InvalidArgument, name, ": the codes are on ", device,
         " and the global scale on ", view.global_scale->device(),
         "; it must be on their device or on cpu");
  }
}

/// Checks everything but the extents and the values, and returns the weight's shape.
Dims checked_shape(std::string_view name, Format format, const CodesView& view) {
  check_presence(name, format, view);
  check_dtypes(name, format, view);
  check_devices(name, view);
  detail::check_matrices(name, "codes", view.codes);
  if (view.scales) detail::check_matrices(name, "scales", *view.scales);
  Dims shape = view.codes.shape();
  if (format == Format::Nvfp4 && __builtin_mul_overflow(shape[-1], 2, &shape[-1])) {
    fail(ErrorCode::InvalidArgument, name, ": codes of shape ", view.codes.shape(),
         " are too wide");
  }
  return shape;
}

/// The group size, as in `QuantizeOptions`, that the shape of the scales implies.
int checked_group_size(std::string_view name, Format format, const Dims& shape,
                       const Dims& scales) {
  Dims expected = shape;
  if (format == Format::Nvfp4) {
    expected[-1] = scales_per_row(detail::layout_for(name, format, 0, shape));
    if (scales == expected) return format::kNvfp4Group;
    fail(ErrorCode::InvalidArgument, name, ": the shape of the scales is ", scales,
         "; an nvfp4 weight of shape ", shape, " needs ", expected);
  }
  for (const int group : {kPerRow, 32, 64, 128}) {
    expected[-1] = group == kPerRow ? 1 : shape[-1] / group;
    if (scales == expected && shape[-1] % group == 0) return group;
  }
  fail(ErrorCode::InvalidArgument, name, ": the shape of the scales is ", scales,
       "; each row of a w8 weight of shape ", shape,
       " needs one scale, or one for every 32, 64 or 128 columns");
}

/// The global scale spread over the rows of a weight of `shape`, as [N,1] or [E,N,1].
Tensor global_scale_column(std::string_view name, const std::optional<Tensor>& given,
                           const Dims& shape) {
  static constexpr float kOne = 1;
  const Tensor scale = given.value_or(Tensor(&kOne, DType::Float32, {}));
  const bool is_scalar = scale.element_count() == 1;
  const Dims rows(std::span(shape.begin(), shape.end() - 1));
  if (!is_scalar && scale.shape() != rows && scale.shape() != Dims{shape[0]}) {
    fail(ErrorCode::InvalidArgument, name, ": the shape of the global scale is ", scale.shape(),
         "; a weight of shape ", shape, " takes a scalar, ",
         shape.size() == 3 ? "one for each expert, " : "", "or one for each row, ", rows);
  }
  if (scale.data() == nullptr && scale.element_count() > 0) {
    fail(ErrorCode::InvalidArgument, name, ": the pointer to the global scale is null");
  }
  Dims column = shape;
  column[-1] = 1;
  Dims strides = shape;
  for (int axis = 0; axis < shape.size(); ++axis) {
    strides[axis] = !is_scalar && axis < scale.rank() ? scale.strides()[axis] : 0;
  }
  return {scale.data(), scale.dtype(), column, strides};
}

Weight pack_unquantized(Format format, const Dims& shape,
                        std::span<const detail::CodedPart> parts) {
  std::vector<detail::DensePart> dense;
  for (const auto& [name, view] : parts) {
    checked_shape(name, format, view);
    dense.push_back({name, view.codes});
  }
  return detail::quantize_parts(format, {}, shape, dense);
}

/// The group size that all the parts share.
int check_parts(Format format, const Dims& shape, std::span<const detail::CodedPart> parts) {
  int first = 0;
  for (const auto& [name, view] : parts) {
    const Dims part_shape = checked_shape(name, format, view);
    detail::check_part(name, part_shape, view.codes.device(), shape);
    const int group_size = checked_group_size(name, format, part_shape, view.scales->shape());
    if (first == 0) first = group_size;
    if (group_size != first) {
      fail(ErrorCode::InvalidArgument, name, ": its group size is ", group_size, " and that of ",
           parts[0].name, " is ", first, "; they must agree");
    }
  }
  return first;
}

}  // namespace

Weight detail::pack_parts(Format format, const Dims& shape, std::span<const CodedPart> parts) {
  if (!is_quantized(format)) return pack_unquantized(format, shape, parts);
  format::Layout layout = layout_for("Weight", format, check_parts(format, shape, parts), shape);
  std::deque<format::CodedRows> sources;
  std::vector<format::RowRun> runs;
  for (const auto& [name, view] : parts) {
    if (format == Format::W8) {
      sources.emplace_back(name, view.codes, *view.scales);
    } else {
      sources.emplace_back(
          name, view.codes, *view.scales,
          global_scale_column(name, view.global_scale, checked_shape(name, format, view)));
    }
    runs.push_back({&sources.back(), 0, format::TensorRows(view.codes).count()});
  }
  check_part_rows(runs, layout);
  WeightData data = WeightData::allocate(layout, shape.size() == 3);
  if (format == Format::W8 && layout.group_size > 0) {
    layout.encoding.scale = narrowest_scale_type(runs, layout);
    // The memory came first, so that an impossible size fails before its scales are read.
    if (layout.bytes() != data.layout.bytes()) data = WeightData::allocate(layout, data.stacked);
    data.layout = layout;
  }
  assemble(runs, layout, data.writable());
  return WeightData::wrap(std::move(data));
}

Weight Weight::from_codes(Format format, const CodesView& codes, Stream stream) {
  const Dims shape = checked_shape(kFromCodes, format, codes);
  if (format == Format::W8) {
    check_dtype(kFromCodes, "w8 codes", codes.codes.dtype(), codes.codes.dtype() == DType::Int8,
                "int8");
  }
  std::vector<Array> copies;
  const auto fetch = [&](const Tensor& tensor) -> Tensor {
    return copies.emplace_back(detail::on_host(tensor, stream));
  };
  detail::CodedPart part{std::string(kFromCodes), {fetch(codes.codes)}};
  if (codes.scales) part.codes.scales = fetch(*codes.scales);
  if (codes.global_scale) part.codes.global_scale = fetch(*codes.global_scale);
  return detail::pack_parts(format, shape, {&part, 1}).to(codes.codes.device());
}

}  // namespace turnout
