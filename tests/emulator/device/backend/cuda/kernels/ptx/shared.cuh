#pragma once

#include "base/shared_memory.hpp"
#include "emulator/machine.hpp"

namespace turnout::ptx {

template <class Shared>
Shared& shared_memory() {
  static_assert(sizeof(Shared) <= 227 * 1024);
  return *reinterpret_cast<Shared*>(emulator::current->shared);
}

inline u32 shared_address(const void* pointer) {
  return static_cast<const u8*>(pointer) - emulator::current->shared;
}

inline u8* shared_bytes(u32 address, u32 alignment) {
  if (address % alignment != 0 || address >= emulator::kSharedWindow) {
    emulator::fault("a shared address is misaligned or out of range");
  }
  return emulator::current->shared + address;
}

template <int kWords>
void load_shared(u32* words, u32 address) {
  __builtin_memcpy(words, shared_bytes(address, 4 * kWords), 4 * kWords);
}

template <int kBytes>
u32 load_shared_bytes(u32 address) {
  u32 bits = 0;
  __builtin_memcpy(&bits, shared_bytes(address, kBytes), kBytes);
  return bits;
}

inline void store_shared(u32 address, u32 word) {
  __builtin_memcpy(shared_bytes(address, 4), &word, 4);
}

inline void store_shared(u32 address, const u32 (&words)[4]) {
  __builtin_memcpy(shared_bytes(address, 16), words, 16);
}

}  // namespace turnout::ptx
