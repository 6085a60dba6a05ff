// Relaxed accesses to global memory that other blocks use at the same time. Each 8 bytes are
// atomic.
#pragma once

#include "base/integers.hpp"

namespace turnout::ptx {

__device__ __forceinline__ void store_relaxed(void* place, u32 low, u32 high, bool wanted = true) {
  asm volatile(
      "{ .reg .pred wanted; .reg .b64 pair; setp.ne.u32 wanted, %3, 0; mov.b64 pair, {%1, %2};"
      "  @wanted st.relaxed.gpu.global.b64 [%0], pair; }" ::"l"(place),
      "r"(low), "r"(high), "r"(u32{wanted})
      : "memory");
}

__device__ __forceinline__ u32 load_relaxed(const u32* place) {
  u32 word;
  asm volatile("ld.relaxed.gpu.global.u32 %0, [%1];" : "=r"(word) : "l"(place) : "memory");
  return word;
}

/// Loads `array[index]` and the next three, if `wanted`. The address is made here, since the
/// compiler would keep one for each load of a polling loop.
__device__ __forceinline__ void load_relaxed(uint4& words, const float* array, u32 index,
                                             bool wanted) {
  asm volatile(
      "{ .reg .pred wanted; .reg .b64 place, low, high; setp.ne.u32 wanted, %6, 0;"
      "  mov.b64 low, {%0, %1}; mov.b64 high, {%2, %3}; mad.wide.u32 place, %5, 4, %4;"
      "  @wanted ld.relaxed.gpu.global.v2.b64 {low, high}, [place];"
      "  mov.b64 {%0, %1}, low; mov.b64 {%2, %3}, high; }"
      : "+r"(words.x), "+r"(words.y), "+r"(words.z), "+r"(words.w)
      : "l"(array), "r"(index), "r"(u32{wanted})
      : "memory");
}

/// Between two looks at memory that another block is to write.
__device__ __forceinline__ void keep_polling() {}

}  // namespace turnout::ptx
