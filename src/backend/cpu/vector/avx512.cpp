#ifdef __x86_64__

// GCC 12 warns of the undefined vectors that its own intrinsics pass along.
#pragma GCC diagnostic push
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#pragma GCC diagnostic ignored "-Wuninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop

#include "backend/cpu/vector/target.hpp"

// Compilers emit the bf16 instructions only where they are asked for by name, in `Avx512Bf16`.
TURNOUT_BEGIN_TARGET("avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl,avx512bf16")

#include "backend/cpu/vector/kernels.hpp"

namespace turnout::cpu {
namespace {

struct Avx512 {
  using Floats [[gnu::vector_size(64)]] = float;
  using Words [[gnu::vector_size(64)]] = u32;
  using Ints [[gnu::vector_size(64)]] = int;
  using Shorts [[gnu::vector_size(64)]] = u16;
  using Longs [[gnu::vector_size(64)]] = u64;
  using Halves [[gnu::vector_size(32)]] = u16;
  using Unpacked = Avx512;

  static constexpr int kTileRows = 8;
  static constexpr int kPacking = 1;

  static Floats pack(const Floats* values) { return *values; }
  static Floats multiply_add(Floats a, Floats b, Floats sums) {
    return _mm512_fmadd_ps(a, b, sums);
  }

  template <int kI, int kJ, int kK, int kL>
  static Floats shuffle(Floats a, Floats b) {
    return _mm512_shuffle_ps(a, b, _MM_SHUFFLE(kL, kK, kJ, kI));
  }

  static __m128 add_quads(Floats values) {
    const __m256 half = _mm512_extractf32x8_ps(values, 0) + _mm512_extractf32x8_ps(values, 1);
    return _mm256_castps256_ps128(half) + _mm256_extractf128_ps(half, 1);
  }

  static Floats widen(Halves halves) { return _mm512_cvtph_ps(__m256i(halves)); }

  template <int kBits>
    requires(kBits <= 5)
  static Floats look_up_codes(Words words) {
    constexpr Ints kLanes = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    const auto table = __builtin_convertvector(kLanes & ((1 << kBits) - 1), Floats);
    return kBits <= 4 ? _mm512_permutexvar_ps(__m512i(words), table)
                      : _mm512_permutex2var_ps(table, __m512i(words), table + 16);
  }

  static void e2m1(Words pairs, float unit, Floats* values) {
    const Floats table = Floats{0, .5, 1, 1.5, 2, 3, 4, 6, 0, -.5, -1, -1.5, -2, -3, -4, -6} * unit;
    // One multiply shifts the magnitude down by 6 bits and the sign by 12, into a table index.
    const __m512i codes = _mm512_mulhi_epu16(__m512i(pairs), _mm512_set1_epi16(1 << 10 | 1 << 4));
    values[0] = _mm512_permutexvar_ps(codes, table);
    values[1] = _mm512_permutexvar_ps(__m512i(Words(codes) >> 16), table);
  }
};

/// Multiplies twice as many values at once, as bfloat16 with float32 sums.
struct Avx512Bf16 : Avx512 {
  static constexpr int kPacking = 2;

  static Floats pack(const Floats* values) {
    return Floats(_mm512_cvtne2ps_pbh(values[1], values[0]));
  }
  static Floats multiply_add(Floats a, Floats b, Floats sums) {
    return _mm512_dpbf16_ps(sums, __m512bh(a), __m512bh(b));
  }
};

}  // namespace
}  // namespace turnout::cpu

TURNOUT_END_TARGET()

namespace turnout::cpu {

Kernel avx512_kernel(const quant::Encoding& encoding, DType /*activations*/) {
  return kernel_for<Avx512>(encoding);
}

Kernel avx512bf16_kernel(const quant::Encoding& encoding, DType activations) {
  // Unquantized weights keep the bits that they have beyond bfloat16.
  const bool exact = encoding.code_bits() < 16 || encoding.element == quant::Element::BFloat16;
  const bool narrow = activations == DType::BFloat16 && exact;
  return narrow ? kernel_for<Avx512Bf16>(encoding) : kernel_for<Avx512>(encoding);
}

}  // namespace turnout::cpu

#endif
