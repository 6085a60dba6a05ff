#pragma once

namespace turnout::ptx {

/// One instruction, with a relative error of at most 2^-11.
__device__ __forceinline__ float tanh(float value) {
  float result;
  asm("tanh.approx.f32 %0, %1;" : "=f"(result) : "f"(value));
  return result;
}

}  // namespace turnout::ptx
