#include "backend/cpu/convert.hpp"

#include <algorithm>

#include "backend/cpu/vectorized.hpp"

namespace turnout::cpu {
namespace {

template <class Type>
auto* element(const Rows& rows, i64 row, i64 column) {
  return static_cast<typename Type::Element*>(rows.data) + row * rows.stride + column;
}

#ifdef __x86_64__
template <auto kConvert, class From, class To>
[[gnu::target("avx512f,avx512bw"), gnu::flatten]] void convert_wide(const From* from, i64 count,
                                                                    To* to) {
  for (i64 i = 0; i < count; ++i) to[i] = kConvert(from[i]);
}
#endif

template <auto kConvert, class From, class To>
void convert(const From* from, i64 count, To* to) {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512bw")) return convert_wide<kConvert>(from, count, to);
#endif
  vectorized([=] {
    for (i64 i = 0; i < count; ++i) to[i] = kConvert(from[i]);
  });
}

}  // namespace

void read_floats(const Rows& rows, i64 row, i64 column, std::span<float> values) {
  const i64 count = std::min<i64>(std::ssize(values), rows.width - column);
  with_float_type(rows.dtype, [&]<class Type>(Type) {
    convert<Type::widen>(element<Type>(rows, row, column), count, values.data());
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
    convert<Type::narrow>(values.data(), count, element<Type>(rows, row, column));
  });
}

}  // namespace turnout::cpu
