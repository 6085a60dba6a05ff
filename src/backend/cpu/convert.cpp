#include "backend/cpu/convert.hpp"

#include <algorithm>

namespace turnout::cpu {
namespace {

template <class Type>
auto* element(const Rows& rows, i64 row, i64 column) {
  return static_cast<typename Type::Element*>(rows.data) + row * rows.stride + column;
}

}  // namespace

void read_floats(const Rows& rows, i64 row, i64 column, std::span<float> values) {
  const i64 count = std::min<i64>(std::ssize(values), rows.width - column);
  with_float_type(rows.dtype, [&]<class Type>(Type) {
    const auto* first = element<Type>(rows, row, column);
    for (i64 i = 0; i < count; ++i) values[i] = Type::widen(first[i]);
  });
  std::fill(values.begin() + count, values.end(), 0.0F);
}

void read_floats_in_order(const Rows& rows, i64 row, const u32* order, i64 column,
                          std::span<float> values) {
  const i64 count = std::min<i64>(std::ssize(values), rows.width - column);
  with_float_type(rows.dtype, [&]<class Type>(Type) {
    const auto* first = element<Type>(rows, row, 0);
    for (i64 i = 0; i < count; ++i)
      values[i] = Type::widen(first[std::min<i64>(order[column + i], rows.width - 1)]);
  });
  std::fill(values.begin() + count, values.end(), 0.0F);
}

void write_floats(const Rows& rows, i64 row, i64 column, std::span<const float> values) {
  const i64 count = std::min<i64>(std::ssize(values), rows.width - column);
  with_float_type(rows.dtype, [&]<class Type>(Type) {
    auto* first = element<Type>(rows, row, column);
    for (i64 i = 0; i < count; ++i) first[i] = Type::narrow(values[i]);
  });
}

}  // namespace turnout::cpu
