#include "support/values.hpp"

#include <array>
#include <cmath>
#include <cstddef>
#include <cstring>
#include <limits>
#include <stdexcept>

#include "base/float_bits.hpp"

namespace turnout::test {
namespace {

constexpr double kNan = std::numeric_limits<double>::quiet_NaN();
constexpr double kInfinity = std::numeric_limits<double>::infinity();

/// The value of a sign, an exponent and a mantissa, in a format with no infinity or NaN.
double decode_finite(unsigned bits, int exponent_bits, int mantissa_bits) {
  const int one = 1 << mantissa_bits;
  const int mantissa = static_cast<int>(bits) % one;
  const int exponent = static_cast<int>(bits) / one % (1 << exponent_bits);
  const int shift = (1 << (exponent_bits - 1)) - 1 + mantissa_bits;
  const double magnitude = exponent == 0 ? std::ldexp(mantissa, 1 - shift)
                                         : std::ldexp(one + mantissa, exponent - shift);
  return bits >> (exponent_bits + mantissa_bits) != 0 ? -magnitude : magnitude;
}

/// The value of every pattern of a 16-bit IEEE format.
Values table_of_16_bit_floats(int exponent_bits) {
  const int mantissa_bits = 15 - exponent_bits;
  const unsigned infinity = ((1U << exponent_bits) - 1) << mantissa_bits;
  Values table(1U << 16);
  for (unsigned bits = 0; bits < table.size(); ++bits) {
    table[bits] = decode_finite(bits, exponent_bits, mantissa_bits);
    if ((bits & 0x7fffU) >= infinity)
      table[bits] *= (bits & 0x7fffU) == infinity ? kInfinity : kNan;
  }
  return table;
}

template <class T>
T load(const Tensor& tensor, std::int64_t offset) {
  T value;
  std::memcpy(&value,
              static_cast<const std::byte*>(tensor.data()) + offset * std::int64_t{sizeof(T)},
              sizeof(T));
  return value;
}

template <class T, class Encode>
void store_all(const Tensor& tensor, const Values& values, Encode encode) {
  T* elements = static_cast<T*>(tensor.data());
  for (const double value : values) *elements++ = static_cast<T>(encode(value));
}

void store_all(const Tensor& tensor, const Values& values) {
  const auto same = [](double value) { return value; };
  const auto bf16 = [](double value) { return float_to_bf16(static_cast<float>(value)); };
  const auto fp16 = [](double value) { return float_to_fp16(static_cast<float>(value)); };
  switch (tensor.dtype()) {
    case DType::Float64:
      return store_all<double>(tensor, values, same);
    case DType::Float32:
      return store_all<float>(tensor, values, same);
    case DType::BFloat16:
      return store_all<std::uint16_t>(tensor, values, bf16);
    case DType::Float16:
      return store_all<std::uint16_t>(tensor, values, fp16);
    case DType::Float8E4M3:
    case DType::UInt8:
      return store_all<std::uint8_t>(tensor, values, same);
    case DType::Int8:
      return store_all<std::int8_t>(tensor, values, same);
    case DType::Int16:
      return store_all<std::int16_t>(tensor, values, same);
    case DType::UInt16:
      return store_all<std::uint16_t>(tensor, values, same);
    case DType::UInt32:
      return store_all<std::uint32_t>(tensor, values, same);
    case DType::UInt64:
      return store_all<std::uint64_t>(tensor, values, same);
    case DType::Int32:
      return store_all<std::int32_t>(tensor, values, same);
    case DType::Int64:
      return store_all<std::int64_t>(tensor, values, same);
    default:
      throw std::logic_error("the tests cannot write this dtype");
  }
}

void append_elements(const Tensor& tensor, int axis, std::int64_t offset, Values& values) {
  if (axis == tensor.rank()) return values.push_back(element_at(tensor, offset));
  for (std::int64_t index = 0; index < tensor.shape()[axis]; ++index) {
    append_elements(tensor, axis + 1, offset + index * tensor.strides()[axis], values);
  }
}

}  // namespace

double decode_e2m1(unsigned code) {
  constexpr std::array kMagnitudes{0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0};
  return code < 8 ? kMagnitudes.at(code) : -kMagnitudes.at(code - 8);
}

double decode_e4m3(unsigned byte) { return byte % 128 == 127 ? kNan : decode_finite(byte, 4, 3); }

double element_at(const Tensor& tensor, std::int64_t offset) {
  static const Values bf16 = table_of_16_bit_floats(8);
  static const Values fp16 = table_of_16_bit_floats(5);
  switch (tensor.dtype()) {
    case DType::Float64:
      return load<double>(tensor, offset);
    case DType::Float32:
      return load<float>(tensor, offset);
    case DType::BFloat16:
      return bf16[load<std::uint16_t>(tensor, offset)];
    case DType::Float16:
      return fp16[load<std::uint16_t>(tensor, offset)];
    case DType::Float8E4M3:
      return decode_e4m3(load<std::uint8_t>(tensor, offset));
    case DType::UInt8:
      return load<std::uint8_t>(tensor, offset);
    case DType::Int8:
      return load<std::int8_t>(tensor, offset);
    case DType::Int32:
      return load<std::int32_t>(tensor, offset);
    case DType::Int64:
      return static_cast<double>(load<std::int64_t>(tensor, offset));
    default:
      throw std::logic_error("the tests cannot read this dtype");
  }
}

Values read(const Tensor& tensor) {
  if (tensor.device().is_cuda()) return read(copy_to(Device::cpu(), tensor));
  Values values;
  values.reserve(static_cast<std::size_t>(tensor.element_count()));
  append_elements(tensor, 0, 0, values);
  return values;
}

Array make_array(DType dtype, const Dims& shape, const Values& values, Device device) {
  const Array array(dtype, shape);
  if (array.element_count() != std::ssize(values)) {
    throw std::logic_error("the values do not fill " + to_string(shape));
  }
  store_all(array, values);
  return device.is_cuda() ? copy_to(device, array) : array;
}

Array copy_to(Device device, const Tensor& tensor) {
  Array result(tensor.dtype(), tensor.shape(), device);
  copy(tensor, result);
  if (device.is_cuda()) synchronize(device);
  return result;
}

Tensor slice(const Tensor& tensor, int axis, std::int64_t begin, std::int64_t end) {
  Dims shape = tensor.shape();
  shape[axis] = end - begin;
  const auto element_bytes = static_cast<std::int64_t>(size_of(tensor.dtype()));
  return {static_cast<std::byte*>(tensor.data()) + begin * tensor.strides()[axis] * element_bytes,
          tensor.dtype(), shape, tensor.strides(), tensor.device()};
}

}  // namespace turnout::test
