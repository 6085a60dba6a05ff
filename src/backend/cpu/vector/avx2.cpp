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

  static Words under_ones(Words words) {
    return Words(_mm256_blend_epi16(__m256i(words), _mm256_set1_epi32(-1), 0xaa));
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

  /// A table of floats would cross lanes, which is slow. This one has bfloat16's two bytes apart.
  static void e2m1(Words words, int rotation, Floats* values) {
    static constexpr auto kBytes = table_of<ByteTable>([](u32 index) consteval {
      return exact_bf16(kE2M1Magnitudes[index & 7U]) >> (index & 8U);
    });
    const auto own = Shorts(words);
    // The product has the magnitude in both bytes.
    const Shorts twice = rotation == 6 ? multiply_high(own & 0x7000, 0x1010)
                                       : multiply_high(own << (3 - rotation) & 0xe00, 0x8080);
    const Shorts signs = rotation == 0 ? own : swap_halves(own) << (16 - rotation);
    widen_pairs<Avx2, false>(look_up_nibbles(twice | 0x800, kBytes) | Words(signs & 0x8000),
                             values);
  }
};

/// Multiplies unsigned bytes by signed ones, and adds each pair of products in 16 bits.
struct Avx2Bytes : Avx2 {
  static constexpr int kTileTokens = 5;
  static constexpr int kPacking = 4;
  static constexpr bool takes_bits(int bits) { return bits > 4 && bits < 8; }

  static Ints join_halves(Ints halves) {
    return Ints(_mm256_madd_epi16(__m256i(halves), _mm256_set1_epi16(1)));
  }

  static Ints multiply_add(Floats weights, Floats x, Ints sums) {
    return in_turn(Ints(Words(sums) + Words(join_halves(pairs(weights, x)))));
  }

 protected:
  static Ints pairs(Floats weights, Floats x) {
    return Ints(_mm256_maddubs_epi16(__m256i(weights), __m256i(x)));
  }

  /// Otherwise the compiler reorders the additions, and spills their terms.
  static Ints in_turn(Ints sums) {
    asm volatile("" : "+x"(sums));
    return sums;
  }
};

/// Half a group's products fit in 16 bits, so they are widened only once.
struct Avx2Nibbles : Avx2Bytes {
  static constexpr int kTileTokens = 6;
  static constexpr bool kSumsInHalves = true;
  static constexpr bool takes_bits(int bits) { return bits <= 4; }

  static Ints multiply_add(Floats weights, Floats x, Ints sums) {
    return in_turn(Ints(Shorts(sums) + Shorts(pairs(weights, x))));
  }
};

/// A pair of products with whole bytes could pass 16 bits, unless the signs move to `x`.
struct Avx2Signed : Avx2Bytes {
  static constexpr int kTileTokens = 4;
  static constexpr bool kSignedWeights = true;
  static constexpr bool takes_bits(int bits) { return bits == 8; }

  static Ints multiply_add(Floats weights, Floats x, Ints sums) {
    return Avx2Bytes::multiply_add(Floats(_mm256_abs_epi8(__m256i(weights))),
                                   Floats(_mm256_sign_epi8(__m256i(x), __m256i(weights))), sums);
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
  if (Avx2Nibbles::takes_bits(encoding.code_bits()))
    return kernel_for<Avx2Nibbles>(encoding, exact);
  if (Avx2Signed::takes_bits(encoding.code_bits())) return kernel_for<Avx2Signed>(encoding, exact);
  return kernel_for<Avx2Bytes>(encoding, exact);
}

}  // namespace turnout::cpu

#endif
