// Small inputs whose element type is not worth a kernel of its own. Freestanding: NVRTC compiles
// this header too.
#pragma once

#include "base/float_bits.hpp"
#include "base/integers.hpp"

namespace turnout {

enum class FloatType : int { Float32, Float16, BFloat16 };

struct AnyFloats {
  const void* data = nullptr;
  FloatType type = FloatType::Float32;

  [[nodiscard]] const void* place(i64 index) const {
    return static_cast<const u16*>(data) + (type == FloatType::Float32 ? 2 : 1) * index;
  }
  float operator[](i64 index) const {
    if (type == FloatType::Float32) return static_cast<const float*>(data)[index];
    const u16 bits = static_cast<const u16*>(data)[index];
    return type == FloatType::Float16 ? fp16_to_float(bits) : bf16_to_float(bits);
  }
};

struct AnyInts {
  const void* data = nullptr;
  int bytes = 4;
  bool is_signed = true;

  /// An unsigned value from 2^63 on comes out negative.
  i64 operator[](i64 index) const {
    if (bytes == 4) return widen<int, u32>(index);
    if (bytes == 8) return widen<i64, u64>(index);
    return bytes == 2 ? widen<short, u16>(index) : widen<signed char, u8>(index);
  }

 private:
  template <class Signed, class Unsigned>
  [[nodiscard]] i64 widen(i64 index) const {
    const Unsigned bits = static_cast<const Unsigned*>(data)[index];
    return is_signed ? i64{static_cast<Signed>(bits)} : static_cast<i64>(bits);
  }
};

}  // namespace turnout
