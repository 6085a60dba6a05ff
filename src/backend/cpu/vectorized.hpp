// Wider vectors for the plain loops around a product.
#pragma once

namespace turnout::cpu {

#ifdef __x86_64__
/// Without FMA, so that the bits are the same either way. The callees are inlined, so no wide copy
/// of them reaches the linker.
template <class Work>
[[gnu::target("avx2"), gnu::flatten]] void with_avx2(const Work& work) {
  work();
}
#endif

/// Calls `work`, which is compiled for AVX2 as well.
template <class Work>
void vectorized(const Work& work) {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2")) return with_avx2(work);
#endif
  work();
}

}  // namespace turnout::cpu
