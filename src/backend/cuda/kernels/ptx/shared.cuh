#pragma once

#include "base/integers.hpp"
#include "base/shared_memory.hpp"

namespace turnout::ptx {

/// The block's one shared-memory struct. `cuda::launch` passes the size of a dynamic one.
template <class Shared>
__device__ __forceinline__ Shared& shared_memory() {
  if constexpr (sizeof(Shared) <= kMaxStaticSharedBytes) {
    __shared__ Shared storage;
    return storage;  // NOLINT(clang-diagnostic-return-stack-address): it lives as long as the
                     // block.
  } else {
    extern __shared__ __align__(1024) u8 dynamic_storage[];
    return *reinterpret_cast<Shared*>(dynamic_storage);
  }
}

/// The 32-bit address that PTX's shared-memory instructions take.
__device__ __forceinline__ u32 shared_address(const void* pointer) {
  return static_cast<u32>(__cvta_generic_to_shared(pointer));
}

/// Reads 1, 2 or 4 words with one instruction.
template <int kWords>
__device__ __forceinline__ void load_shared(u32* words, u32 address) {
  if constexpr (kWords == 4) {
    asm volatile("ld.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "r"(address)
                 : "memory");
  } else if constexpr (kWords == 2) {
    asm volatile("ld.shared.v2.u32 {%0, %1}, [%2];"
                 : "=r"(words[0]), "=r"(words[1])
                 : "r"(address)
                 : "memory");
  } else {
    static_assert(kWords == 1);
    asm volatile("ld.shared.u32 %0, [%1];" : "=r"(words[0]) : "r"(address) : "memory");
  }
}

/// Reads one or two bytes.
template <int kBytes>
__device__ __forceinline__ u32 load_shared_bytes(u32 address) {
  u32 bits;
  if constexpr (kBytes == 1) {
    asm volatile("ld.shared.u8 %0, [%1];" : "=r"(bits) : "r"(address) : "memory");
  } else {
    asm volatile("ld.shared.u16 %0, [%1];" : "=r"(bits) : "r"(address) : "memory");
  }
  return bits;
}

__device__ __forceinline__ void store_shared(u32 address, u32 word) {
  asm volatile("st.shared.u32 [%0], %1;" ::"r"(address), "r"(word) : "memory");
}

__device__ __forceinline__ void store_shared(u32 address, const u32 (&words)[4]) {
  asm volatile("st.shared.v4.u32 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(words[0]),
               "r"(words[1]), "r"(words[2]), "r"(words[3])
               : "memory");
}

}  // namespace turnout::ptx
