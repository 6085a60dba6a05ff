// 8-bit floats, four to a register.
#pragma once

#include "base/integers.hpp"

namespace turnout::ptx {

/// wgmma's 8-bit types: B is E4M3, and A is E4M3 or E5M2.
template <bool kE5M2>
struct Fp8Types {
  static constexpr bool kWideA = kE5M2;
};

// These round to nearest even, and saturate. The first value goes to the lowest byte.

/// From two pairs of float16.
__device__ __forceinline__ u32 to_e4m3(u32 low, u32 high) {
  u32 bytes;
  asm("{ .reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f16x2 low, %1;"
      "  cvt.rn.satfinite.e4m3x2.f16x2 high, %2; mov.b32 %0, {low, high}; }"
      : "=r"(bytes)
      : "r"(low), "r"(high));
  return bytes;
}

__device__ __forceinline__ u32 to_e4m3(float2 low, float2 high) {
  u32 bytes;
  asm("{ .reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low, %2, %1;"
      "  cvt.rn.satfinite.e4m3x2.f32 high, %4, %3; mov.b32 %0, {low, high}; }"
      : "=r"(bytes)
      : "f"(low.x), "f"(low.y), "f"(high.x), "f"(high.y));
  return bytes;
}

}  // namespace turnout::ptx
