#pragma once

#include "backend/cuda/kernels/ptx/arch.cuh"
#include "quant/strided_rows.hpp"

namespace turnout::ptx {

template <bool kBFloat16>
struct HalfPairs {
  static constexpr bool kIsBFloat16 = kBFloat16;

  static constexpr u32 power_of_two(int exponent) {
    return kBFloat16 ? (exponent + 127) * 0x00800080U : (exponent + 15) * 0x04000400U;
  }
  static u32 pack(float low, float high) { return narrow(low) | narrow(high) << 16; }
  static float2 unpack(u32 pair) { return {widen(pair), widen(pair >> 16)}; }
  static u32 fma(u32 a, u32 b, u32 c) {
    const auto fused = [&](int shift) {
      return quant::round_to_odd(double{widen(a >> shift)} * widen(b >> shift) + widen(c >> shift));
    };
    return pack(fused(0), fused(16));
  }
  static u32 multiply(u32 a, u32 b) { return fma(a, b, 0x80008000U); }

 private:
  static u32 narrow(float value) {
    if (__builtin_isnan(value)) return 0x7fff;
    return kBFloat16 ? float_to_bf16(value) : float_to_fp16(value);
  }
  static float widen(u16 bits) { return kBFloat16 ? bf16_to_float(bits) : fp16_to_float(bits); }
};

using BFloat16 = HalfPairs<true>;
using Float16 = HalfPairs<false>;

inline float widen_fp16(u32 bits) { return fp16_to_float(bits); }

template <class To, class From>
u32 convert(u32 pair) {
  const float2 values = From::unpack(pair);
  return To::pack(values.x, values.y);
}

inline u32 broadcast(u32 pair, int half) { return (pair >> 16 * half & 0xffffU) * 0x10001U; }
inline u32 extend_bytes(u32 word, int high) {
  const u32 bytes = word >> 8 * high & 0x00ff00ffU;
  return bytes | (bytes & 0x00800080U) * 0x1feU;
}
inline u32 mask_and_set(u32 value, u32 mask, u32 bits) { return (value & mask) | bits; }

}  // namespace turnout::ptx
