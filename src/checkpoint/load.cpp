#include "checkpoint/load.hpp"

#include <cmath>
#include <memory>
#include <string>
#include <vector>

#include "base/float_bits.hpp"
#include "ops/weight_parts.hpp"

namespace turnout::checkpoint {
namespace {

float float_at(const Tensor& tensor, i64 position) {
  if (tensor.dtype() == DType::Float32) return static_cast<const float*>(tensor.data())[position];
  const u16 bits = static_cast<const u16*>(tensor.data())[position];
  return tensor.dtype() == DType::BFloat16 ? bf16_to_float(bits) : fp16_to_float(bits);
}

Array view_of(const Array& owner, DType dtype, const Dims& shape, const Dims& strides) {
  return {Tensor(owner.data(), dtype, shape, strides), std::make_shared<const Array>(owner)};
}

Array read_codes(const StoredMatrix& matrix) {
  const StoredWeight& weight = *matrix.weight;
  Array codes = weight.codes->read(matrix.index);
  if (weight.packing != Packing::Int8InWords) return codes;
  // The first code is in a word's low bits, so in memory the bytes are already in order.
  return view_of(codes, DType::UInt8, {weight.shape[-2], weight.shape[-1]},
                 {codes.shape()[1] * 4, 1});
}

Array read_scales(const StoredMatrix& matrix) {
  const StoredTensor& stored = *matrix.weight->scales;
  Array scales = stored.read(stored.element_count() == 1 ? std::nullopt : matrix.index);
  if (scales.element_count() != 1) return scales;
  return view_of(scales, scales.dtype(), {matrix.weight->shape[-2], 1}, {0, 1});
}

/// One factor for each row.
Array read_global_scale(const StoredMatrix& matrix) {
  const StoredWeight& weight = *matrix.weight;
  const StoredTensor& stored = *weight.global_scale;
  const bool sliced = stored.element_count() > 1 && weight.is_stack() && weight.shape[0] > 1;
  const Array values = load_floats(stored, sliced ? matrix.index : std::nullopt);
  const i64 rows = weight.shape[-2];
  Array factors(DType::Float32, {rows});
  for (i64 row = 0; row < rows; ++row) {
    const float value = float_at(values, row * values.element_count() / rows);
    const float factor = weight.packing == Packing::Nvfp4Divided ? 1 / value : value;
    if (!std::isfinite(factor)) stored.reject("is ", value, ", which no weight can be divided by");
    static_cast<float*>(factors.data())[row] = factor;
  }
  return factors;
}

/// How an error about the values of `tensor` starts.
std::string part_name(const StoredTensor& tensor, const StoredMatrix& matrix) {
  return tensor.path().string() + ": tensor '" + tensor.name + "'" +
         (matrix.index ? "[" + std::to_string(*matrix.index) + "]" : "");
}

Weight pack(std::span<const StoredMatrix> matrices, const Dims& shape) {
  std::vector<Array> held;
  std::vector<detail::CodedPart> parts;
  for (const StoredMatrix& matrix : matrices) {
    const StoredWeight& weight = *matrix.weight;
    CodesView codes{held.emplace_back(read_codes(matrix))};
    codes.scales = held.emplace_back(read_scales(matrix));
    if (weight.global_scale != nullptr) {
      codes.global_scale = held.emplace_back(read_global_scale(matrix));
    }
    // Any code is valid, so what the packer can still refuse is a scale.
    parts.push_back({part_name(*weight.codes, matrix), part_name(*weight.scales, matrix), codes});
  }
  return detail::pack_parts(matrices[0].weight->format, shape, parts);
}

Weight encode(std::span<const StoredMatrix> matrices, const Dims& shape, Format format,
              int group_size) {
  std::vector<Array> held;
  std::vector<detail::DensePart> parts;
  for (const StoredMatrix& matrix : matrices) {
    parts.push_back(
        {part_name(*matrix.weight->codes, matrix), held.emplace_back(read_codes(matrix))});
  }
  return detail::quantize_parts(format, {group_size}, shape, parts);
}

std::string describe_storage(const StoredWeight& weight) {
  if (weight.packing == Packing::Dense) return "unquantized " + weight.codes->dtype_name;
  const std::string scale =
      weight.group_size == kPerRow ? "row" : std::to_string(weight.group_size) + " columns";
  return std::string(to_string(weight.format)) + " in " + weight.codes->dtype_name + " with one " +
         weight.scales->dtype_name + " scale per " + scale;
}

void check_same_storage(std::span<const StoredMatrix> matrices) {
  const StoredWeight& first = *matrices[0].weight;
  const std::string expected = describe_storage(first);
  for (const StoredMatrix& matrix : matrices) {
    const std::string storage = describe_storage(*matrix.weight);
    if (storage != expected) {
      matrix.weight->codes->reject("is ", storage, ", but '", first.codes->name,
                                   "', with which it is stacked, is ", expected);
    }
  }
}

/// Raises what is wrong with the request, so that any later error is the file's.
void check_options(const StoredWeight& weight, const LoadOptions& options) {
  if (!options.quantize) {
    if (options.group_size == 0) return;
    fail(ErrorCode::InvalidArgument, "Checkpoint: group_size ", options.group_size,
         " needs a format to quantize to");
  }
  if (weight.packing != Packing::Dense) {
    const bool same_groups = options.group_size == 0 || options.group_size == weight.group_size;
    if (options.quantize == weight.format && same_groups) return;
    fail(ErrorCode::InvalidArgument, "Checkpoint: '", weight.module, "' is already ",
         describe_storage(weight), "; load it without quantizing it again to ", *options.quantize);
  }
  const float zero = 0;
  const Dims shape = {1, weight.shape[-1]};
  const detail::DensePart probe{"Checkpoint: '" + weight.module + "'",
                                Tensor(&zero, DType::Float32, shape, {0, 0})};
  (void)detail::quantize_parts(*options.quantize, {options.group_size}, shape, {&probe, 1});
}

Weight load_on_cpu(std::span<const StoredMatrix> matrices, const Dims& shape,
                   const LoadOptions& options) {
  const StoredWeight& first = *matrices[0].weight;
  try {
    if (first.packing != Packing::Dense) return pack(matrices, shape);
    return encode(matrices, shape, options.quantize.value_or(first.format), options.group_size);
  } catch (const Error& error) {
    if (error.code() != ErrorCode::InvalidArgument) throw;
    throw Error(ErrorCode::Checkpoint, error.what());
  }
}

}  // namespace

Weight load_weight(std::span<const StoredMatrix> matrices, const Dims& shape,
                   const LoadOptions& options) {
  check_same_storage(matrices);
  check_options(*matrices[0].weight, options);
  return load_on_cpu(matrices, shape, options).to(options.device);
}

Weight load_weight(const StoredWeight& weight, const LoadOptions& options) {
  std::vector<StoredMatrix> matrices;
  if (weight.is_stack()) {
    for (i64 index = 0; index < weight.shape[0]; ++index) matrices.push_back({&weight, index});
  } else {
    matrices.push_back({&weight});
  }
  return load_weight(matrices, weight.shape, options);
}

Array load_floats(const StoredTensor& tensor, std::optional<i64> index) {
  const Array stored = tensor.read(index);
  Array floats(DType::Float32, stored.shape());
  const i64 count = stored.element_count();
  for (i64 position = 0; position < count; ++position) {
    const float value = float_at(stored, position);
    if (!std::isfinite(value)) {
      tensor.reject("holds ", std::isnan(value) ? "NaN" : "infinity", " at element ",
                    index.value_or(0) * count + position);
    }
    static_cast<float*>(floats.data())[position] = value;
  }
  return floats;
}

}  // namespace turnout::checkpoint
