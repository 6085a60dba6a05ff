#include "backend/cpu/convert.hpp"

#include <algorithm>

#include "backend/cpu/vectorized.hpp"

namespace turnout::cpu {
namespace {

template <auto kConvert, class From, class To>
void convert(const From* from, i64 count, To* to) {
  vectorized([=] {
    for (i64 i = 0; i < count; ++i) to[i] = kConvert(from[i]);
  });
}

}  // namespace

void read_floats(const Rows& rows, i64 row, i64 column, std::span<float> values) {
  const i64 count = std::min<i64>(std::ssize(values), rows.width - column);
  with_float_type(rows.dtype, [&]<class Type>(Type) {
    convert<Type::widen>(element_of<Type>(rows, row, column), count, values.data());
  });
  std::fill(values.begin() + count, values.end(), 0.0F);
}

void read_floats_in_order(const Rows& rows, i64 row, const u32* order, i64 column,
                          std::span<float> values) {
  const i64 count = std::min<i64>(std::ssize(values), rows.width - column);
  with_float_type(rows.dtype, [&]<class Type>(Type) {
    const auto* first = element_of<Type>(rows, row, 0);
    for (i64 i = 0; i < count; ++i)
      values[i] = Type::widen(first[std::min<i64>(order[column + i], rows.width - 1)]);
  });
  std::fill(values.begin() + count, values.end(), 0.0F);
}

void write_floats(const Rows& rows, i64 row, i64 column, std::span<const float> values) {
  const i64 count = std::min<i64>(std::ssize(values), rows.width - column);
  with_float_type(rows.dtype, [&]<class Type>(Type) {
    convert<Type::narrow>(values.data(), count, element_of<Type>(rows, row, column));
  });
}

}  // namespace turnout::cpu
