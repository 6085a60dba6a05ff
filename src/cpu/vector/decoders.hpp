// Decoders turn packed codes into float vectors of code x group scale.
//
// The layout keeps two neighbouring rows together, in runs of 16 words. A slice is one vector's
// share of those words. Weights stay in whatever lanes they decode to, and `column` tells where
// that is, so that the activations can be put in the same order once.
#pragma once

#include "cpu/vector/target.hpp"

namespace turnout::cpu {

inline constexpr int kPairWords = 16;
inline constexpr int kSliceVectors = format::kChunkColumns / kPairWords;

/// One slice of a pair of rows. Vector 2h holds even columns, and 2h + 1 the odd ones after them.
template <class Isa>
struct Slice {
  typename Isa::Floats rows[2][kSliceVectors];
};

/// `Isa` keeps each instance local to its file.
template <class T, class Isa>
[[gnu::always_inline]] inline T load(const void* address) {
  T value;
  std::memcpy(&value, address, sizeof value);
  return value;
}

/// The slice's words in the `run`th run of a pair.
template <class Isa, format::Encoding kEncoding>
[[gnu::always_inline]] inline auto load_codes(const u8* chunk, unsigned pair, int slice, int run) {
  constexpr unsigned kTilePairs = format::kTileRows / 2;
  const u8* tile = chunk + pair / kTilePairs * kEncoding.tile_code_bytes();
  const u8* words = tile + run * format::kVectorBytes + pair % kTilePairs * kPairWords * 4;
  return load<typename Isa::Words, Isa>(words + slice * sizeof(typename Isa::Words));
}

template <class Isa, format::Encoding kEncoding>
struct Nvfp4Decoder {
  using Floats = typename Isa::Floats;
  using Words = typename Isa::Words;
  static constexpr int kChunkBytes = kEncoding.chunk_bytes();

  static constexpr int column(int word, int vector) {
    return word % 4 * 16 + vector / 2 * 8 + word / 4 * 2 + vector % 2;
  }

  /// `format::e2m1_pair` of every word.
  [[gnu::always_inline]] static Words e2m1_pairs(Words words, int reg) {
    if (reg == 0) return words & format::kE2M1Bits;
    if (reg == 3) {
      const auto leftover = typename Isa::Shorts(words & format::kLeftoverBits);
      return Words(leftover * u16{format::kLeftoverSpread}) & format::kE2M1Bits;
    }
    return (words >> 3 * reg | words << (32 - 3 * reg)) & format::kE2M1Bits;
  }

  [[gnu::always_inline]] static Slice<Isa> decode(const u8* chunk, int pair, int slice) {
    const Words codes = load_codes<Isa, kEncoding>(chunk, pair, slice, 0);
    // Word w belongs to step w % 4. This brings that step's scales to its bytes 0 and 2.
    const u8* stored = chunk + kEncoding.scale_offset(0, 0) + pair * sizeof(u64);
    const auto both = Floats(typename Isa::Longs{} + load<u64, Isa>(stored));
    const Words scales = Words(Isa::template shuffle<0, 0, 1, 1>(both, both)) >>
                         Words(typename Isa::Longs{} + (u64{8} << 32));
    Slice<Isa> result;
    TURNOUT_UNROLL
    for (int reg = 0; reg < 4; ++reg) {
      const int row = reg % 2;
      // In a float's place, an E5M3 byte is its scale x 2^-105, which `e2m1` makes up for.
      const auto scale = Floats(scales << (20 - 16 * row) & 0xffU << 20);
      Floats* values = &result.rows[row][reg / 2 * 2];
      Isa::e2m1(e2m1_pairs(codes, reg), 0x1p105F, values);
      values[0] *= scale;
      values[1] *= scale;
    }
    return result;
  }
};

/// The order of the encodings whose word w holds columns 8w and 8w + 1 of a lane's share.
template <class Isa>
struct WideCodeOrder {
  static constexpr int column(int word, int vector) {
    return vector / 2 * 32 + word % 4 * 8 + word / 4 * 2 + vector % 2;
  }
};

template <class Isa, format::Encoding kEncoding>
struct Int8Decoder : WideCodeOrder<Isa> {
  using Floats = typename Isa::Floats;
  using Words = typename Isa::Words;
  static constexpr int kChunkBytes = kEncoding.chunk_bytes();

  [[gnu::always_inline]] static Floats scale(const u8* chunk, int pair, int row, int run) {
    const u8* stored = chunk + pair * kEncoding.row_pair_scale_bytes() +
                       kEncoding.scale_offset(row, run * kEncoding.chunk_scales / 2);
    if constexpr (kEncoding.scale == format::ScaleType::Float16) {
      return Isa::widen(typename Isa::Halves{} + load<u16, Isa>(stored));
    } else if constexpr (kEncoding.scale == format::ScaleType::BFloat16) {
      return Floats(Words{} + (u32{load<u16, Isa>(stored)} << 16));
    } else {
      return Floats(Words{} + load<u32, Isa>(stored));
    }
  }

  [[gnu::always_inline]] static Slice<Isa> decode(const u8* chunk, int pair, int slice) {
    Slice<Isa> result;
    TURNOUT_UNROLL
    for (int run = 0; run < 2; ++run) {
      const Words codes = load_codes<Isa, kEncoding>(chunk, pair, slice, run) ^ 0x80808080U;
      TURNOUT_UNROLL
      for (int byte = 0; byte < 4; ++byte) {
        const auto code = typename Isa::Ints(codes << (24 - 8 * byte)) >> 24;
        Floats value = __builtin_convertvector(code, Floats);
        if constexpr (kEncoding.chunk_scales > 0) value *= scale(chunk, pair, byte % 2, run);
        result.rows[byte % 2][2 * run + byte / 2] = value;
      }
    }
    return result;
  }
};

template <class Isa, format::Encoding kEncoding>
struct Float16Decoder : WideCodeOrder<Isa> {
  using Floats = typename Isa::Floats;
  using Words = typename Isa::Words;
  static constexpr int kChunkBytes = kEncoding.chunk_bytes();

  [[gnu::always_inline]] static void widen(Words pairs, Floats* values) {
    if constexpr (kEncoding.code == format::CodeType::BFloat16) {
      values[0] = Floats(pairs << 16);
      values[1] = Floats(pairs & 0xffff0000U);
    } else {
      values[0] = Isa::widen(__builtin_convertvector(pairs, typename Isa::Halves));
      values[1] = Isa::widen(__builtin_convertvector(pairs >> 16, typename Isa::Halves));
    }
  }

  [[gnu::always_inline]] static Slice<Isa> decode(const u8* chunk, int pair, int slice) {
    Slice<Isa> result;
    TURNOUT_UNROLL
    for (int step = 0; step < format::kChunkSteps; step += 2) {
      // A step's words alternate between the two rows.
      const auto first = Floats(load_codes<Isa, kEncoding>(chunk, pair, slice, step));
      const auto second = Floats(load_codes<Isa, kEncoding>(chunk, pair, slice, step + 1));
      widen(Words(Isa::template shuffle<0, 2, 0, 2>(first, second)), &result.rows[0][step]);
      widen(Words(Isa::template shuffle<1, 3, 1, 3>(first, second)), &result.rows[1][step]);
    }
    return result;
  }
};

}  // namespace turnout::cpu
