#pragma once

#include "emulator/machine.hpp"

namespace turnout::ptx {

inline void store_relaxed(void* place, u32 low, u32 high, bool wanted = true) {
  if (wanted) *static_cast<uint2*>(place) = {low, high};
}

inline u32 load_relaxed(const u32* place) { return *place; }

inline void load_relaxed(uint4& words, const float* array, u32 index, bool wanted) {
  if (wanted) words = *reinterpret_cast<const uint4*>(array + index);
}

inline void keep_polling() { emulator::wait_for_the_others(); }

}  // namespace turnout::ptx
