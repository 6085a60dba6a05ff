// Freestanding: NVRTC compiles this header too, and has no standard library.
#pragma once

namespace turnout {

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long;
using i64 = long;
static_assert(sizeof(i64) == 8);

template <class T, class U>
constexpr auto ceil_div(T value, U divisor) {
  return (value + divisor - 1) / divisor;
}

template <class T, class U>
constexpr auto round_up(T value, U multiple) {
  return ceil_div(value, multiple) * multiple;
}

}  // namespace turnout
