#include "checkpoint/stored_matrix.hpp"

#include <cmath>
#include <memory>

#include "base/rows.hpp"
#include "format/scaling.hpp"

namespace turnout::checkpoint {
namespace {

Array view_of(const Array& owner, DType dtype, const Dims& shape, const Dims& strides,
              i64 first = 0) {
  const u8* start = static_cast<const u8*>(owner.data()) + first * static_cast<i64>(size_of(dtype));
  return {Tensor(start, dtype, shape, strides), std::make_shared<const Array>(owner)};
}

/// A contiguous array as `rows` rows, which are its last axis if it is `transposed`.
Array as_rows(const Array& array, DType dtype, i64 rows, bool transposed) {
  const i64 width =
      array.element_count() * static_cast<i64>(size_of(array.dtype()) / size_of(dtype)) / rows;
  return view_of(array, dtype, {rows, width}, transposed ? Dims{1, rows} : Dims{width, 1});
}

/// A companion that has one value serves every matrix of a stack.
std::optional<i64> slice_of(const StoredMatrix& matrix, const StoredTensor& tensor) {
  return matrix.weight->is_stack() && matrix.weight->shape[0] > 1 && tensor.element_count() > 1
             ? matrix.index
             : std::nullopt;
}

Array read_codes(const StoredMatrix& matrix) {
  const StoredWeight& weight = *matrix.weight;
  const Array stored = weight.codes->read(matrix.index);
  const i64 rows = weight.shape[-2];
  if (stored.dtype() != DType::Int32)
    return as_rows(stored, stored.dtype(), rows, weight.transposed);
  // The first code is in a word's low bits, so in memory the bytes are already in order.
  const Array bytes = as_rows(stored, DType::UInt8, rows, false);
  return view_of(bytes, DType::UInt8,
                 {rows, weight.shape[-1] / (weight.format == Format::W4 ? 2 : 1)}, bytes.strides());
}

/// A row of them for each row of the weight.
Array read_scales(const StoredMatrix& matrix) {
  const StoredWeight& weight = *matrix.weight;
  const StoredTensor& stored = *weight.scales;
  const i64 rows = weight.shape[-2];
  if (weight.format != Format::Fp8) {
    const Array scales = stored.read(slice_of(matrix, stored));
    if (scales.element_count() == 1) return view_of(scales, scales.dtype(), {rows, 1}, {0, 1});
    return as_rows(scales, scales.dtype(), rows, weight.transposed);
  }
  const Array values = load_floats(stored, slice_of(matrix, stored));
  const i64 shared_rows =
      weight.group_size == kPerRow ? rows / values.element_count() : format::kFp8Block;
  const Array given =
      as_rows(values, DType::Float32, ceil_div(rows, shared_rows), weight.transposed);
  const i64 width = given.shape()[1];
  Array scales(DType::Float32, {rows, width});
  for (i64 i = 0; i < rows * width; ++i) {
    static_cast<float*>(scales.data())[i] = static_cast<const float*>(
        given
            .data())[i / width / shared_rows * given.strides()[0] + i % width * given.strides()[1]];
  }
  return scales;
}

/// One factor for each row.
Array read_global_scale(const StoredMatrix& matrix) {
  const StoredWeight& weight = *matrix.weight;
  const StoredTensor& stored = *weight.global_scale;
  const Array values = load_floats(stored, slice_of(matrix, stored));
  const i64 rows = weight.shape[-2];
  const i64 count = values.element_count();
  Array factors(DType::Float32, {rows});
  for (i64 row = 0; row < rows; ++row) {
    const float value = static_cast<const float*>(
        values.data())[matrix.rows.step > 1 ? row % count : row * count / rows];
    const float factor = weight.divides ? 1 / value : value;
    if (!std::isfinite(factor)) stored.reject("is ", value, ", which no weight can be divided by");
    static_cast<float*>(factors.data())[row] = factor;
  }
  return factors;
}

/// A word holds those of eight rows.
Array read_zero_points(const StoredMatrix& matrix) {
  const Array words = matrix.weight->zero_points->read(matrix.index);
  const i64 groups = words.shape()[1];
  Array zeros(DType::Int8, {matrix.weight->shape[-2], groups});
  for (i64 i = 0; i < zeros.element_count(); ++i) {
    const i64 row = i / groups;
    const u32 word = static_cast<const u32*>(words.data())[row / 8 * groups + i % groups];
    static_cast<signed char*>(zeros.data())[i] = static_cast<signed char>(
        static_cast<int>(word >> row % 8 * 4 & 0xfU) - format::kInt4Offset);
  }
  return zeros;
}

}  // namespace

Array RowChoice::of(const Array& array) const {
  Dims shape = array.shape();
  Dims strides = array.strides();
  shape[0] = count;
  strides[0] *= step;
  return view_of(array, array.dtype(), shape, strides, first * array.strides()[0]);
}

Codes StoredMatrix::read() const {
  Codes codes = {rows.of(read_codes(*this))};
  if (weight->scales != nullptr) codes.scales = rows.of(read_scales(*this));
  if (weight->global_scale != nullptr) codes.global_scale = rows.of(read_global_scale(*this));
  if (weight->zero_points != nullptr) codes.zero_points = rows.of(read_zero_points(*this));
  return codes;
}

std::string StoredMatrix::name_of(const StoredTensor& tensor) const {
  std::string name = tensor.path().string() + ": tensor '" + tensor.name + "'";
  if (index) name.append("[").append(std::to_string(*index)).append("]");
  if (rows.count == weight->shape[-2]) return name;
  return name + ", rows " + std::to_string(rows.first) + ", " +
         std::to_string(rows.first + rows.step) + "...";
}

Array load_floats(const StoredTensor& tensor, std::optional<i64> index) {
  const Array stored = tensor.read(index);
  const AnyFloats values = any_floats({stored.data(), stored.dtype()});
  const auto exponent = [&](i64 position) {
    const u8 byte = static_cast<const u8*>(stored.data())[position];
    return byte == 0xff ? std::nanf("") : static_cast<float>(format::biased_power(byte));
  };
  Array floats(DType::Float32, stored.shape());
  const i64 count = stored.element_count();
  for (i64 position = 0; position < count; ++position) {
    const float value = stored.dtype() == DType::UInt8 ? exponent(position) : values[position];
    if (!std::isfinite(value)) {
      tensor.reject("holds ", std::isnan(value) ? "NaN" : "infinity", " at element ",
                    index.value_or(0) * count + position);
    }
    static_cast<float*>(floats.data())[position] = value;
  }
  return floats;
}

}  // namespace turnout::checkpoint
