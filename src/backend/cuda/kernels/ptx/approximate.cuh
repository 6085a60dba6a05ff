// Functions that take one instruction.
#pragma once

namespace turnout::ptx {

/// A subnormal result becomes 0. `__expf` takes three more instructions to keep it.
__device__ __forceinline__ float exp2(float value) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(value));
  return result;
}

/// Its relative error is at most 2^-11.
__device__ __forceinline__ float tanh(float value) {
  float result;
  asm("tanh.approx.f32 %0, %1;" : "=f"(result) : "f"(value));
  return result;
}

}  // namespace turnout::ptx
