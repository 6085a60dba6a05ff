#pragma once

#include "base/integers.hpp"
#include "base/shared_memory.hpp"

namespace turnout::ptx {

/// The block's one shared-memory struct. `cuda::launch` passes the size of a dynamic one.
template <class Shared>
__device__ __forceinline__ Shared& shared_memory() {
  if constexpr (sizeof(Shared) <= kMaxStaticSharedBytes) {
    __shared__ Shared storage;
    return storage;
  } else {
    extern __shared__ __align__(1024) u8 dynamic_storage[];
    return *reinterpret_cast<Shared*>(dynamic_storage);
  }
}

/// The 32-bit address that PTX's shared-memory instructions take.
__device__ __forceinline__ u32 shared_address(const void* pointer) {
  return static_cast<u32>(__cvta_generic_to_shared(pointer));
}

}  // namespace turnout::ptx
