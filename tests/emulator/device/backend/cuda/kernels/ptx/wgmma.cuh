// A wgmma completes as it is issued, so there is nothing to fence or wait for.
#pragma once

#include "emulator/machine.hpp"

namespace turnout::ptx {

inline u64 swizzled_operand(u32 address) { return address >> 4; }
inline void wgmma_fence() {}
inline void wgmma_commit() {}

template <int kPending>
void wgmma_wait() {}

template <int kFrom, int kTo>
void set_registers() {}

template <class Types, int kColumns>
void wgmma(float* acc, u32 (&a)[4], u64 b, bool adds = true) {
  using emulator::Number;
  if (!adds) __builtin_memset(acc, 0, kColumns / 2 * sizeof(float));
  emulator::Product product = {{}, kColumns, acc, a, nullptr, static_cast<u32>(b << 4)};
  if constexpr (requires { Types::kWideA; }) {
    product.type = Types::kWideA ? Number::E5M2 : Number::E4M3;
  } else {
    product.type = Types::kIsBFloat16 ? Number::BFloat16 : Number::Float16;
  }
  emulator::warp_collective(&product, emulator::multiply);
}

}  // namespace turnout::ptx
