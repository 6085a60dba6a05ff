// Adds 16-bit floats to global memory. L2 does the sum, so nothing waits for a load. Only one
// thread adds anything but -0 to each place, so the result is deterministic.
#pragma once

#include "backend/cuda/kernels/ptx/arch.cuh"
#include "base/integers.hpp"

namespace turnout::ptx {

#define TURNOUT_ADD(vector, suffix, operands, ...)                                                 \
  if constexpr (Half::kIsBFloat16) {                                                               \
    asm volatile("red.global.add.noftz" vector ".bf16" suffix " [%0], " operands ";" ::"l"(place), \
                 __VA_ARGS__                                                                       \
                 : "memory");                                                                      \
  } else {                                                                                         \
    asm volatile("red.global.add.noftz" vector ".f16" suffix " [%0], " operands ";" ::"l"(place),  \
                 __VA_ARGS__                                                                       \
                 : "memory");                                                                      \
  }

/// For one value (u16), two (u32) or, from sm_90 on, eight (uint4).
template <class Half, class Values>
__device__ __forceinline__ void add_to(Values* place, Values values) {
  if constexpr (!(TURNOUT_SM90)) {
    *place = static_cast<Values>(Half::fma(*place, Half::power_of_two(0), values));
  } else if constexpr (sizeof(Values) == 2) {
    TURNOUT_ADD("", "", "%1", "h"(values))
  } else if constexpr (sizeof(Values) == 4) {
    TURNOUT_ADD("", "x2", "%1", "r"(values))
  } else {
    TURNOUT_ADD(".v4", "x2", "{%1, %2, %3, %4}", "r"(values.x), "r"(values.y), "r"(values.z),
                "r"(values.w))
  }
}

#undef TURNOUT_ADD

}  // namespace turnout::ptx
