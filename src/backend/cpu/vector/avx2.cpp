#ifdef __x86_64__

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
  using Halves [[gnu::vector_size(16)]] = u16;
  using Bytes [[gnu::vector_size(8)]] = u8;
  using Unpacked = Avx2;

  static constexpr int kTileVectors = 2;
  static constexpr int kTileTokens = 6;
  static constexpr bool kKeepsSums = false;
  static constexpr int kFewTokens = 2;
  static constexpr int kPacking = 1;

  static Floats multiply_add(Floats a, Floats b, Floats sums) {
    return _mm256_fmadd_ps(a, b, sums);
  }

  template <int kI, int kJ, int kK, int kL>
  static Floats shuffle(Floats a, Floats b) {
    return _mm256_shuffle_ps(a, b, _MM_SHUFFLE(kL, kK, kJ, kI));
  }

  static Floats load_quads(const u8* first, int near, int /*far*/) {
    return _mm256_set_m128(load<__m128, Avx2>(first + near), load<__m128, Avx2>(first));
  }

  static Floats widen(Halves halves) { return _mm256_cvtph_ps(__m128i(halves)); }

  /// A rotation would take three instructions, so each field has a shift of its own.
  static void e2m1(Words words, int rotation, Floats* values) {
    const Floats table = {0, .5, 1, 1.5, 2, 3, 4, 6};
    TURNOUT_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int lowest = 6 + 16 * half + rotation;
      const auto magnitude = Words(_mm256_permutevar8x32_ps(table, __m256i(words >> lowest)));
      values[half] = Floats(magnitude | (words << (31 - (lowest + 9) % 32) & 0x80000000U));
    }
  }
};

/// Multiplies unsigned bytes by signed ones.
struct Avx2Bytes : Avx2 {
  static constexpr int kTileTokens = 5;
  static constexpr int kPacking = 4;
  /// Pairs of products are added in 16 bits.
  static constexpr int kByteBits = 7;

  static Ints multiply_add(Floats weights, Floats x, Ints sums) {
    const __m256i pairs = _mm256_maddubs_epi16(__m256i(weights), __m256i(x));
    sums = Ints(Words(sums) + Words(_mm256_madd_epi16(pairs, _mm256_set1_epi16(1))));
    // Otherwise the compiler reorders the additions, and spills their terms.
    asm volatile("" : "+x"(sums));
    return sums;
  }

  static Words look_up_nibbles(Shorts nibbles, const ByteTable& table) {
    const auto entries = load<__m128i, Avx2>(&table);
    return Words(_mm256_shuffle_epi8(_mm256_set_m128i(entries, entries), __m256i(nibbles)));
  }

  static Shorts swap_halves(Shorts a) {
    return __builtin_shufflevector(a, a, 1, 0, 3, 2, 5, 4, 7, 6, 9, 8, 11, 10, 13, 12, 15, 14);
  }

  static Shorts multiply_high(Shorts a, u16 b) {
    return Shorts(_mm256_mulhi_epu16(__m256i(a), __m256i(Shorts{} + b)));
  }
};

}  // namespace
}  // namespace turnout::cpu

TURNOUT_END_TARGET()

namespace turnout::cpu {

Kernel avx2_kernel(const quant::Encoding& encoding, DType /*activations*/) {
  return kernel_for<Avx2>(encoding);
}

Kernel avx2_byte_kernel(const quant::Encoding& encoding, const Kernel& exact) {
  return kernel_for<Avx2Bytes>(encoding, exact);
}

}  // namespace turnout::cpu

#endif
