#include <algorithm>
#include <cmath>
#include <limits>
#include <span>
#include <vector>

#include "backend/dispatch.hpp"
#include "base/fail.hpp"
#include "quant/formats.hpp"
#include "weight/layout.hpp"
#include "weight/sources.hpp"
#include "weight/tensor_rows.hpp"
#include "weight/weight_data.hpp"

namespace turnout::detail {
namespace {

using quant::Element;
using quant::ScaleType;

/// The lowest magnitude whose code or scale would overflow.
float limit_of(Element element, ScaleType type) {
  constexpr float kFloat16Overflow = 65520;
  if (element == Element::Float16) return kFloat16Overflow;
  if (type == ScaleType::Float16 && traits_of(element).is_unsigned) return kFloat16Overflow;
  if (element == Element::BFloat16) return 0x1.ffp127F;
  if (type == ScaleType::Float16) return kFloat16Overflow * traits_of(element).largest;
  // Rounding a value up must not overflow, unless a global scale takes it.
  const bool any = element == Element::Float32 || type == ScaleType::E4M3;
  return any ? std::numeric_limits<float>::infinity() : 0x1p127F;
}

/// `band` counts runs of `rows` through all the matrices, and holds a value beyond `limit`.
[[noreturn]] void refuse_value(std::string_view name, const Tensor& values, i64 band, i64 rows,
                               const quant::FormatInfo& info, float limit, Stream stream) {
  const i64 bands = ceil_div(values.shape()[-2], rows);
  const i64 first = band % bands * rows;
  const i64 offset = first * values.strides()[-2] + band / bands * values.strides()[0];
  const Tensor part(
      static_cast<const u8*>(values.data()) + offset * static_cast<i64>(size_of(values.dtype())),
      values.dtype(), {std::min(rows, values.shape()[-2] - first), values.shape()[-1]},
      {values.strides()[-2], values.strides()[-1]}, values.device());
  const FoundNumber found =
      find_number(
          part, {}, [&](float value) { return !(std::abs(value) < limit); }, stream)
          .value();
  const i64 row = first + found.place[0];
  const bool finite = found.text != "NaN" && !found.text.ends_with("infinity");
  fail(ErrorCode::InvalidArgument, name, ": the value at ",
       values.rank() == 3 ? Dims{band / bands, row, found.place[1]} : Dims{row, found.place[1]},
       " is ", found.text, "; ",
       finite ? concat(info.name, " needs magnitudes below ", std::min(limit, 0x1.fffffep127F))
              : "every value must be finite");
}

/// No column counts for so little that fixed point would lose its error.
std::vector<short> importance_of(std::span<const float> sizes, std::size_t group_size) {
  constexpr float kLeastShare = 1.0F / 16;
  std::vector<short> importance;
  for (; !sizes.empty(); sizes = sizes.subspan(group_size)) {
    const float largest = std::ranges::max(sizes.first(group_size));
    for (const float size : sizes.first(group_size))
      importance.push_back(static_cast<short>(std::max(size / largest, kLeastShare) * 0x7fff));
  }
  return importance;
}

/// It compares bits, since the caller's thread may take subnormals for zero.
float largest_among(std::span<const float> magnitudes) {
  return std::ranges::max(magnitudes, {}, quant::magnitude_bits);
}

}  // namespace

float global_scale_over(Element element, std::span<const float> magnitudes) {
  const float largest = largest_among(magnitudes);
  // Every subnormal has the scale of the smallest normal number.
  return quant::global_scale_for(element,
                                 bits_of(largest) == 0 ? 0 : quant::at_least_normal(largest));
}

Scaling scaling_for(Format format, DType dtype) {
  const quant::FormatInfo& info = quant::info_of(format);
  const bool narrow = dtype == DType::BFloat16 || dtype == DType::Float16;
  return {info.has_free_groups() && narrow ? scale_type_of(dtype) : info.scale};
}

void DenseSource::check(std::string_view name, const Tensor& values) {
  if (!is_float(values.dtype())) {
    fail(ErrorCode::InvalidType, name, ": the dtype of the values is ", values.dtype(),
         "; expected float32, float16, bfloat16 or float64");
  }
  check_matrices(name, "values", values);
}

DenseSource::DenseSource(std::string_view name, const Tensor& values, const quant::Layout& layout,
                         const Scaling& scaling, Stream stream)
    : rows_{.kind = quant::RowSource::Kind::Dense,
            .values = rows_of(values),
            .rounding = scaling.type,
            .searches = scaling.rounding == Rounding::Search} {
  const quant::FormatInfo& info = quant::info_of(layout.encoding);
  if (values.dtype() == DType::Float64 && layout.encoding.code_bits() == 16) {
    rows_.values.first.type = quant::NumberType::Float64RoundedToOdd;
  }
  if (!scaling.input_sizes.empty() && layout.group_size > 0) {
    importance_ = importance_of(scaling.input_sizes, layout.group_size);
    rows_.importance = importance_.data();
  }
  const bool blocks = info.has_blocks() && layout.group_size > 0;
  rows_.scale_rows = blocks ? quant::kBlockSize : 1;
  const Dims tiles = {values.rank() == 3 ? values.shape()[0] : 1,
                      ceil_div(values.shape()[-2], rows_.scale_rows),
                      blocks ? std::max<i64>(layout.row_groups(), 1) : 1};
  const Device device = values.device();
  rows_.scales = rows_of(maxima_.emplace(parameter_memory(DType::Float32, tiles, device)));
  packing_of(device).find_maxima(rows_, maxima_->element_count(), stream);
  const Array host = device.is_cuda() ? Array(DType::Float32, tiles) : *maxima_;
  copy(*maxima_, host, stream);

  const std::span maxima(static_cast<const float*>(host.data()), host.element_count());
  const float limit = limit_of(info.element, scaling.type);
  const auto bad = std::ranges::find_if(maxima, [&](float largest) { return !(largest < limit); });
  if (bad != maxima.end()) {
    refuse_value(name, values, (bad - maxima.begin()) / tiles[2], rows_.scale_rows, info, limit,
                 stream);
  }
  if (maxima.empty()) return;
  largest_ = largest_among(maxima);

  if (!info.has_global_scale()) return;
  rows_.global_scale = scaling.global_scale;
  if (scaling.global_scale != 0) return;
  std::vector<float> own(tiles[0]);
  for (i64 matrix = 0; matrix < tiles[0]; ++matrix)
    own[matrix] = global_scale_over(info.element, maxima.subspan(matrix * tiles[1], tiles[1]));
  const Dims shape = {tiles[0], 1, 1};
  rows_.global_scales =
      rows_of(global_scales_.emplace(parameter_memory(DType::Float32, shape, device)));
  copy(Tensor(own.data(), DType::Float32, shape), *global_scales_, stream);
}

}  // namespace turnout::detail
