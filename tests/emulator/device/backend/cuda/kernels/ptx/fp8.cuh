#pragma once

#include "quant/minifloat.hpp"

namespace turnout::ptx {

template <bool kE5M2>
struct Fp8Types {
  static constexpr bool kWideA = kE5M2;
};

inline u32 to_e4m3(float2 low, float2 high) {
  const auto byte = [](float value) -> u32 {
    return value != value ? 0x7f : quant::float_to_e4m3(value);
  };
  return byte(low.x) | byte(low.y) << 8 | byte(high.x) << 16 | byte(high.y) << 24;
}

inline u32 to_e4m3(u32 low, u32 high) {
  return to_e4m3(float2{fp16_to_float(low), fp16_to_float(low >> 16)},
                 float2{fp16_to_float(high), fp16_to_float(high >> 16)});
}

}  // namespace turnout::ptx
