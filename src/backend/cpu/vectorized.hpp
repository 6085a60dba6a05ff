// Wider vectors for the plain loops around a product.
#pragma once

#include "backend/cpu/backend.hpp"

namespace turnout::cpu {

#ifdef __x86_64__
// The callees are inlined, so no wide copy of them reaches the linker.
template <class Work>
[[gnu::target("avx2"), gnu::flatten]] void with_avx2(const Work& work) {
  work();
}

template <class Work>
[[gnu::target("avx512f,avx512bw,avx512dq,avx512vl"), gnu::flatten]] void with_avx512(
    const Work& work) {
  work();
}
#endif

/// Calls `work`, compiled for the vectors of the chosen path. Values that it hands to a kernel then
/// have the kernel's width: a load that spans two recent stores stalls.
template <class Work>
void vectorized(const Work& work) {
#ifdef __x86_64__
  const int bytes = chosen_path().vector_bytes;
  if (bytes == 64) return with_avx512(work);
  if (bytes == 32) return with_avx2(work);
#endif
  work();
}

}  // namespace turnout::cpu
