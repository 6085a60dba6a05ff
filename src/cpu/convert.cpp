#include "cpu/convert.hpp"

#include <algorithm>

#include "base/float_bits.hpp"

namespace turnout::cpu {
namespace {

template <class T>
T* element(const Rows& rows, i64 row, i64 column) {
  return static_cast<T*>(rows.data) + row * rows.stride + column;
}

}  // namespace

void read_floats(const Rows& rows, i64 row, i64 column, std::span<float> values) {
  const i64 count = std::min<i64>(std::ssize(values), rows.width - column);
  if (rows.dtype == DType::Float32) {
    std::copy_n(element<float>(rows, row, column), count, values.begin());
  } else {
    const u16* first = element<u16>(rows, row, column);
    if (rows.dtype == DType::BFloat16) {
      std::transform(first, first + count, values.begin(), bf16_to_float);
    } else {
      std::transform(first, first + count, values.begin(), fp16_to_float);
    }
  }
  std::fill(values.begin() + count, values.end(), 0.0F);
}

void write_floats(const Rows& rows, i64 row, i64 column, std::span<const float> values) {
  const auto end = values.begin() + std::min<i64>(std::ssize(values), rows.width - column);
  if (rows.dtype == DType::Float32) {
    std::copy(values.begin(), end, element<float>(rows, row, column));
  } else if (rows.dtype == DType::BFloat16) {
    std::transform(values.begin(), end, element<u16>(rows, row, column), float_to_bf16);
  } else {
    std::transform(values.begin(), end, element<u16>(rows, row, column), float_to_fp16);
  }
}

}  // namespace turnout::cpu
