// What the AVX-512 kernels share. Each file includes it within its own target.
#pragma once

#include "backend/cpu/vector/kernels.hpp"

namespace turnout::cpu {

namespace {

struct Avx512 {
  using Floats [[gnu::vector_size(64)]] = float;
  using Words [[gnu::vector_size(64)]] = u32;
  using Ints [[gnu::vector_size(64)]] = int;
  using Shorts [[gnu::vector_size(64)]] = u16;
  using Halves [[gnu::vector_size(32)]] = u16;
  using Bytes [[gnu::vector_size(16)]] = u8;
  using Unpacked = Avx512;

  static constexpr int kTileVectors = 4;
  static constexpr int kTileTokens = 6;
  static constexpr bool kKeepsSums = false;
  static constexpr int kFewTokens = 2;
  static constexpr int kPacking = 1;

  static Floats multiply_add(Floats a, Floats b, Floats sums) {
    return _mm512_fmadd_ps(a, b, sums);
  }

  template <int kI, int kJ, int kK, int kL>
  static Floats shuffle(Floats a, Floats b) {
    return _mm512_shuffle_ps(a, b, _MM_SHUFFLE(kL, kK, kJ, kI));
  }

  static Floats load_quads(const u8* first, int near, int far) {
    Floats quads = _mm512_broadcast_f32x4(load<__m128, Avx512>(first));
    quads = _mm512_mask_broadcast_f32x4(quads, 0x00f0, load<__m128, Avx512>(first + near));
    quads = _mm512_mask_broadcast_f32x4(quads, 0x0f00, load<__m128, Avx512>(first + far));
    return _mm512_mask_broadcast_f32x4(quads, 0xf000, load<__m128, Avx512>(first + far + near));
  }

  static Words select(u32 mask, Words set, Words clear) {
    return Words(
        _mm512_ternarylogic_epi32(__m512i(clear), __m512i(set), __m512i(Words{} + mask), 0xd8));
  }

  static Floats widen(Halves halves) { return _mm512_cvtph_ps(__m256i(halves)); }

  static Words look_up(Words words, const HalfTable& table) {
    return Words(_mm512_permutexvar_epi16(__m512i(words), load<__m512i, Avx512>(&table)));
  }

  static Floats look_up_floats(Words words, const std::array<float, 16>& table) {
    return _mm512_permutexvar_ps(__m512i(words), load<Floats, Avx512>(&table));
  }

  static Floats look_up_floats(Words words, const std::array<float, 32>& table) {
    return _mm512_permutex2var_ps(load<Floats, Avx512>(&table), __m512i(words),
                                  load<Floats, Avx512>(&table[16]));
  }

  static void e2m1(Words words, int rotation, Floats* values) {
    const Words pairs = rotate_right<Avx512>(words, rotation) & quant::kE2M1Bits;
    const Floats table = {0, .5, 1, 1.5, 2, 3, 4, 6, 0, -.5, -1, -1.5, -2, -3, -4, -6};
    // One multiply shifts the magnitude down by 6 bits and the sign by 12, into a table index.
    const __m512i codes = _mm512_mulhi_epu16(__m512i(pairs), _mm512_set1_epi16(1 << 10 | 1 << 4));
    values[0] = _mm512_permutexvar_ps(codes, table);
    values[1] = _mm512_permutexvar_ps(__m512i(Words(codes) >> 16), table);
  }
};

}  // namespace
}  // namespace turnout::cpu
