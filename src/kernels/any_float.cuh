#pragma once

#include "base/float_bits.hpp"
#include "base/integers.hpp"

namespace turnout::kernels {

enum class FloatType : int { Float32, Float16, BFloat16 };

/// A small input whose type is not worth a kernel of its own.
struct AnyFloats {
  const void* data = nullptr;
  FloatType type = FloatType::Float32;

  float operator[](i64 index) const {
    if (type == FloatType::Float32) return static_cast<const float*>(data)[index];
    const u16 bits = static_cast<const u16*>(data)[index];
    return type == FloatType::Float16 ? fp16_to_float(bits) : bf16_to_float(bits);
  }
};

}  // namespace turnout::kernels
