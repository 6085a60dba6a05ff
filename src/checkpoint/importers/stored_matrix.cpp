#include "checkpoint/importers/stored_matrix.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <memory>
#include <span>
#include <vector>

#include "base/rows.hpp"
#include "checkpoint/importers/importer.hpp"
#include "quant/scales.hpp"

namespace turnout::checkpoint {
namespace {

/// The index of a matrix's part of `tensor`. A single value serves every matrix of a stack.
std::optional<i64> slice_of(const StoredMatrix& matrix, const NamedTensor& tensor) {
  return tensor.element_count() > 1 && tensor.shape[0] == matrix.weight->shape[0] ? matrix.index
                                                                                  : std::nullopt;
}

/// `values` are the slice `index` of `tensor`. Bytes are E8M0 exponents.
Array to_floats(const NamedTensor& tensor, std::optional<i64> index, const Array& values) {
  const Array stored = contiguous_on(Device::cpu(), values);
  const AnyFloats numbers = any_floats({stored.data(), stored.dtype()});
  const auto power = [&](i64 position) {
    const u8 byte = static_cast<const u8*>(stored.data())[position];
    return byte == 0xff ? std::nanf("") : quant::e8m0_to_float(byte);
  };
  Array floats(DType::Float32, stored.shape());
  const i64 count = stored.element_count();
  for (i64 position = 0; position < count; ++position) {
    const float value = stored.dtype() == DType::UInt8 ? power(position) : numbers[position];
    if (!std::isfinite(value)) {
      tensor.reject("holds ", std::isnan(value) ? "NaN" : "infinity", " at element ",
                    index.value_or(0) * count + position);
    }
    static_cast<float*>(floats.data())[position] = value;
  }
  return floats;
}

/// Repeats each row of block scales for the rows of its block.
Array unblocked(const Array& scales) {
  const i64 blocks = scales.shape()[0];
  const i64 width = scales.shape()[1];
  const Array repeated =
      contiguous_on(scales.device(), view_of(scales, scales.dtype(), {blocks, kFp8Block, width},
                                             {scales.strides()[0], 0, scales.strides()[1]}));
  return view_of(repeated, scales.dtype(), {blocks * kFp8Block, width}, {width, 1});
}

/// The bits of the first element of an array on any device.
u32 first_bits(const Array& array) {
  u32 bits = 0;
  const Array first = contiguous_on(Device::cpu(), view_of(array, array.dtype(), {1}, {1}));
  std::memcpy(&bits, first.data(), size_of(array.dtype()));
  return bits;
}

/// Whether each element equals the first in the bits of `mask`.
bool is_uniform(const Array& array, u32 mask) {
  const Array values = contiguous_on(Device::cpu(), array);
  const std::size_t size = size_of(values.dtype());
  const u32 first = first_bits(values);
  for (i64 i = 0; i < values.element_count(); ++i) {
    u32 element = 0;
    std::memcpy(&element, static_cast<const u8*>(values.data()) + i * static_cast<i64>(size), size);
    if (((element ^ first) & mask) != 0) return false;
  }
  return true;
}

/// A matrix of zeros may have scales of zero. Over other codes they are a fault of the export,
/// which would silently switch the matrix off.
void check_scales(const StoredMatrix& matrix, const Codes& read) {
  const StoredWeight& weight = *matrix.weight;
  if (!read.scales || read.scales->dtype() == DType::UInt8) return;  // Exponents are never zero.
  // A float code's zero has either sign, and NVFP4's are two to a byte.
  u32 magnitude = weight.format == Format::Fp8 ? 0x7f : ~0U;
  if (weight.format == Format::Nvfp4) magnitude = 0x77;
  const auto check = [&](const NamedTensor& stored, const Array& scales, const Array& codes) {
    const u32 unsigned_bits = (u32{1} << (8 * size_of(scales.dtype()) - 1)) - 1;
    if ((first_bits(scales) & unsigned_bits) != 0 || !is_uniform(scales, unsigned_bits) ||
        is_uniform(codes, magnitude))
      return;
    fail(ErrorCode::Checkpoint, matrix.name_of(stored),
         " is 0, over codes that are not; the export is faulty");
  };
  // Each part, or each half of a fused gate and up, may have its own scalar scale.
  const i64 rows = matrix.rows.count;
  std::vector<i64> parts = weight.parts;
  if (parts.empty()) parts = {rows};
  if (weight.parts.empty() && read.global_scale && rows == weight.shape[-2] && rows % 2 == 0)
    parts = {rows / 2, rows / 2};
  RowChoice part;
  for (const i64 count : parts) {
    part = {part.first + part.count, 1, count};
    if (read.global_scale)
      check(*weight.global_scale, part.of(*read.global_scale), part.of(read.codes));
    if (!weight.parts.empty() && weight.group_size == kPerRow)
      check(*weight.scales, part.of(*read.scales), part.of(read.codes));
  }
  check(*weight.scales, *read.scales, read.codes);
}

}  // namespace

Array view_of(const Array& owner, DType dtype, const Dims& shape, const Dims& strides, i64 first) {
  const u8* start = static_cast<const u8*>(owner.data()) + first * static_cast<i64>(size_of(dtype));
  return {Tensor(start, dtype, shape, strides, owner.device()),
          std::make_shared<const Array>(owner)};
}

Array transposed_view(const Array& matrix) {
  return view_of(matrix, matrix.dtype(), {matrix.shape()[1], matrix.shape()[0]},
                 {matrix.strides()[1], matrix.strides()[0]});
}

Array contiguous_on(Device device, const Array& array) {
  if (array.device() == device && array.is_contiguous()) return array;
  Array result(array.dtype(), array.shape(), device);
  copy(array, result);
  return result;
}

Array load_floats(const NamedTensor& tensor, std::optional<i64> index) {
  return to_floats(tensor, index, tensor.read(index));
}

Array RowChoice::of(const Array& array) const {
  Dims shape = array.shape();
  Dims strides = array.strides();
  shape[0] = count;
  strides[0] *= step;
  return view_of(array, array.dtype(), shape, strides, first * array.strides()[0]);
}

Codes StoredMatrix::read(const Array& stored) const {
  Codes codes = weight->importer->convert(*this, stored);
  if (rows.count != weight->shape[-2]) {
    if (codes.scales && codes.scales->shape()[0] != weight->shape[-2])
      codes.scales = unblocked(*codes.scales);
    codes.codes = rows.of(codes.codes);
    for (std::optional<Array>* other :
         {&codes.scales, &codes.global_scale, &codes.zero_points, &codes.biases}) {
      if (*other) *other = rows.of(**other);
    }
  }
  check_scales(*this, codes);
  return codes;
}

std::string StoredMatrix::name_of(const NamedTensor& tensor) const {
  std::string name = without_controls(tensor.label());
  if (index) name += concat("[", *index, "]");
  if (rows.count == weight->shape[-2]) return name;
  return concat(name, ", rows ", rows.first, ", ", rows.first + rows.step, "...");
}

Array StoredMatrix::as_rows(const Array& stored) const {
  const Dims& shape = stored.shape();
  const Dims& strides = stored.strides();
  if (stored.rank() == 1) return view_of(stored, stored.dtype(), {shape[0], 1}, {strides[0], 1});
  return weight->transposed ? transposed_view(stored) : stored;
}

Array StoredMatrix::as_bytes(const Array& stored, i64 bytes) const {
  if (!RowChoice{0, 1, 1}.of(stored).is_contiguous())
    weight->codes->reject("has the strides ", stored.strides(), ", but a row must be contiguous");
  return view_of(stored, DType::UInt8, {stored.shape()[0], bytes},
                 {stored.strides()[0] * static_cast<i64>(size_of(stored.dtype())), 1});
}

Array StoredMatrix::scales() const {
  const NamedTensor& tensor = *weight->scales;
  const std::optional<i64> slice = slice_of(*this, tensor);
  const i64 count = tensor.element_count() / (slice ? tensor.shape[0] : 1);
  if (weight->group_size == kPerRow && (count == 1 || count == std::ssize(weight->parts)))
    return as_rows(per_row(tensor));
  Array stored = tensor.read(slice);
  if (weight->format == Format::Fp8 && stored.dtype() == DType::UInt8)
    stored = contiguous_on(stored.device(), to_floats(tensor, slice, stored));
  if (stored.rank() == 4) {  // [N/128,1,K/128,1]
    stored = view_of(stored, stored.dtype(), {stored.shape()[0], stored.shape()[2]},
                     {stored.strides()[0], stored.strides()[2]});
  }
  return count == 1 ? view_of(stored, stored.dtype(), {weight->shape[-2], 1}, {0, 1})
                    : as_rows(stored);
}

Array StoredMatrix::per_row(const NamedTensor& tensor, bool reciprocal) const {
  const std::optional<i64> slice = slice_of(*this, tensor);
  const Array stored = tensor.read(slice);
  const Array floats = to_floats(tensor, slice, stored);
  const std::span values(static_cast<float*>(floats.data()),
                         static_cast<std::size_t>(floats.element_count()));
  const i64 total = weight->shape[-2];
  if (values.size() == 1 && !reciprocal && stored.dtype() != DType::UInt8)
    return view_of(stored, stored.dtype(), {total}, {0});
  for (float& value : values) {
    if (!reciprocal) break;
    if (!std::isfinite(1 / value))
      tensor.reject("is ", value, ", which no weight can be divided by");
    value = 1 / value;
  }
  // Without `parts`, two values belong to the halves, or to alternate rows if those are read.
  std::vector<i64> parts = weight->parts;
  if (parts.size() != values.size()) parts.assign(values.size(), total / std::ssize(values));
  const Array factors(DType::Float32, {total});
  auto* factor = static_cast<float*>(factors.data());
  for (std::size_t part = 0, row = 0; part < parts.size(); ++part) {
    for (i64 i = 0; i < parts[part]; ++i, ++row)
      factor[row] = values[rows.step > 1 ? row % values.size() : part];
  }
  return contiguous_on(stored.device(), factors);
}

}  // namespace turnout::checkpoint
