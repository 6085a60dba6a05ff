#ifdef __x86_64__

#include <immintrin.h>

#include "backend/cpu/vector/target.hpp"

TURNOUT_BEGIN_TARGET("avx2,fma,f16c")

#include "backend/cpu/vector/kernels.hpp"

namespace turnout::cpu {
namespace {

struct Avx2 {
  using Floats [[gnu::vector_size(32)]] = float;
  using Words [[gnu::vector_size(32)]] = u32;
  using Ints [[gnu::vector_size(32)]] = int;
  using Shorts [[gnu::vector_size(32)]] = u16;
  using Longs [[gnu::vector_size(32)]] = u64;
  using Halves [[gnu::vector_size(16)]] = u16;
  using Unpacked = Avx2;

  static constexpr int kTileRows = 4;
  static constexpr int kPacking = 1;

  static Floats pack(const Floats* values) { return *values; }
  static Floats multiply_add(Floats a, Floats b, Floats sums) {
    return _mm256_fmadd_ps(a, b, sums);
  }

  template <int kI, int kJ, int kK, int kL>
  static Floats shuffle(Floats a, Floats b) {
    return _mm256_shuffle_ps(a, b, _MM_SHUFFLE(kL, kK, kJ, kI));
  }

  static __m128 add_quads(Floats values) {
    return _mm256_castps256_ps128(values) + _mm256_extractf128_ps(values, 1);
  }

  static Floats widen(Halves halves) { return _mm256_cvtph_ps(__m128i(halves)); }

  static void e2m1(Words pairs, float unit, Floats* values) {
    const Floats table = Floats{0, .5, 1, 1.5, 2, 3, 4, 6} * unit;
    const auto low = Words(_mm256_permutevar8x32_ps(table, __m256i(pairs >> 6)));
    const auto high = Words(_mm256_permutevar8x32_ps(table, __m256i(pairs >> 22)));
    values[0] = Floats(low | (pairs << 16 & 0x80000000U));
    values[1] = Floats(high | (pairs & 0x80000000U));
  }
};

}  // namespace
}  // namespace turnout::cpu

TURNOUT_END_TARGET()

namespace turnout::cpu {

Kernel avx2_kernel(const quant::Encoding& encoding, DType /*activations*/) {
  return kernel_for<Avx2>(encoding);
}

}  // namespace turnout::cpu

#endif
