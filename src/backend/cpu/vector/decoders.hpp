// Decoders turn packed codes into float vectors of code x group scale.
//
// The layout keeps two neighbouring rows together, in runs of 16 words. A slice is one vector's
// share of those words. Weights stay in whatever lanes they decode to, and `column` tells where
// that is, so that the activations can be put in the same order once.
#pragma once

#include "backend/cpu/vector/target.hpp"

namespace turnout::cpu {

inline constexpr int kPairWords = 16;
inline constexpr int kSliceVectors = quant::kChunkColumns / kPairWords;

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
template <class Isa, quant::Encoding kEncoding>
[[gnu::always_inline]] inline auto load_codes(const u8* chunk, unsigned pair, int slice, int run) {
  constexpr unsigned kTilePairs = quant::kTileRows / 2;
  const u8* tile = chunk + pair / kTilePairs * kEncoding.tile_code_bytes();
  const u8* words = tile + run * quant::kVectorBytes + pair % kTilePairs * kPairWords * 4;
  return load<typename Isa::Words, Isa>(words + slice * sizeof(typename Isa::Words));
}

/// The order of the 4-bit encodings, whose word w belongs to step w % 4.
template <class Isa>
struct NibbleOrder {
  static constexpr int column(int word, int vector) {
    return word % 4 * 16 + vector / 2 * 8 + word / 4 * 2 + vector % 2;
  }
};

template <class Isa, quant::Encoding kEncoding>
struct E2M1Decoder : NibbleOrder<Isa> {
  using Floats = typename Isa::Floats;
  using Words = typename Isa::Words;
  static constexpr int kChunkBytes = kEncoding.chunk_bytes();
  static constexpr bool kExponents = kEncoding.scale == quant::ScaleType::E8M0;

  /// Each word's two scales, in its bytes 0 and 2.
  [[gnu::always_inline]] static Words scale_bytes(const u8* chunk, int pair) {
    const u8* stored =
        chunk + kEncoding.scale_offset(0, 0) + pair * kEncoding.row_pair_scale_bytes();
    if constexpr (kExponents) {
      const Words both = Words{} + load<u32, Isa>(stored);
      return Words(Isa::template shuffle<0, 0, 0, 0>(Floats(both), Floats(both >> 8)));
    } else {
      const auto both = Floats(typename Isa::Longs{} + load<u64, Isa>(stored));
      return Words(Isa::template shuffle<0, 0, 1, 1>(both, both)) >>
             Words(typename Isa::Longs{} + (u64{8} << 32));
    }
  }

  /// `quant::e2m1_pair` of every word.
  [[gnu::always_inline]] static Words e2m1_pairs(Words words, int reg) {
    if (reg == 0) return words & quant::kE2M1Bits;
    if (reg == 3) {
      const auto leftover = typename Isa::Shorts(words & quant::kLeftoverBits);
      return Words(leftover * u16{quant::kLeftoverSpread}) & quant::kE2M1Bits;
    }
    return (words >> 3 * reg | words << (32 - 3 * reg)) & quant::kE2M1Bits;
  }

  [[gnu::always_inline]] static Slice<Isa> decode(const u8* chunk, int pair, int slice) {
    const Words codes = load_codes<Isa, kEncoding>(chunk, pair, slice, 0);
    const Words scales = scale_bytes(chunk, pair);
    Slice<Isa> result;
    TURNOUT_UNROLL
    for (int reg = 0; reg < 4; ++reg) {
      const int row = reg % 2;
      // In a float's place, a byte is its scale x 2^120 or 2^-105, which `e2m1` makes up for.
      constexpr int kPlace = kExponents ? 23 : 20;
      const auto scale = Floats(scales << (kPlace - 16 * row) & 0xffU << kPlace);
      Floats* values = &result.rows[row][reg / 2 * 2];
      Isa::e2m1(e2m1_pairs(codes, reg), kExponents ? 0x1p-120F : 0x1p105F, values);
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

/// In every lane, a row's float scale for one half of the chunk.
template <class Isa, quant::Encoding kEncoding>
[[gnu::always_inline]] inline auto float_scale(const u8* chunk, int pair, int row, int half) {
  using Floats = typename Isa::Floats;
  using Words = typename Isa::Words;
  const u8* stored = chunk + pair * kEncoding.row_pair_scale_bytes() +
                     kEncoding.scale_offset(row, half * kEncoding.chunk_scales / 2);
  if constexpr (kEncoding.scale == quant::ScaleType::Float16) {
    return Isa::widen(typename Isa::Halves{} + load<u16, Isa>(stored));
  } else if constexpr (kEncoding.scale == quant::ScaleType::E8M0) {
    return Floats(Words{} + (u32{*stored} << 23)) * 0x1p-120F;
  } else if constexpr (kEncoding.scale == quant::ScaleType::BFloat16) {
    return Floats(Words{} + (u32{load<u16, Isa>(stored)} << 16));
  } else {
    return Floats(Words{} + load<u32, Isa>(stored));
  }
}

template <class Isa, quant::Encoding kEncoding>
struct Int4Decoder : NibbleOrder<Isa> {
  using Floats = typename Isa::Floats;
  using Words = typename Isa::Words;
  static constexpr int kChunkBytes = kEncoding.chunk_bytes();
  /// With these bits above it, a nibble is the float 2^23 plus its value.
  static constexpr u32 kTwoTo23 = 0x4b000000U;

  [[gnu::always_inline]] static Floats zero_point(const u8* chunk, int pair, int row, int index) {
    const u32 byte = kEncoding.chunk_zeros() > 0
                         ? chunk[kEncoding.zero_offset(0, index) + pair * kEncoding.chunk_zeros()]
                         : 0x88U;
    return Floats(Words{} + ((byte >> 4 * row & 0xfU) | kTwoTo23));
  }

  /// A word belongs to the first half of the chunk or to the second.
  [[gnu::always_inline]] static Floats by_half(Floats first, Floats second) {
    return kEncoding.chunk_scales < 2 ? first : Isa::template shuffle<0, 0, 0, 0>(first, second);
  }

  [[gnu::always_inline]] static Slice<Isa> decode(const u8* chunk, int pair, int slice) {
    const Words codes = load_codes<Isa, kEncoding>(chunk, pair, slice, 0);
    Slice<Isa> result;
    TURNOUT_UNROLL
    for (int i = 0; i < 2 * kSliceVectors; ++i) {
      const int row = i / kSliceVectors;
      const int vector = i % kSliceVectors;
      const int shift = quant::code_shift(4, vector / 2 * 2 + row, vector % 2);
      Floats value = Floats((codes >> shift & 0xfU) | kTwoTo23) -
                     by_half(zero_point(chunk, pair, row, 0),
                             zero_point(chunk, pair, row, kEncoding.chunk_scales / 2));
      if constexpr (kEncoding.chunk_scales > 0) {
        value *= by_half(float_scale<Isa, kEncoding>(chunk, pair, row, 0),
                         float_scale<Isa, kEncoding>(chunk, pair, row, 1));
      }
      result.rows[row][vector] = value;
    }
    return result;
  }
};

/// Unsigned codes of any width. How the scales are stored is no template argument, since that would
/// compile twelve times the loops, and its branches are predicted.
template <class Isa, int kBits>
struct UnsignedDecoder : NibbleOrder<Isa> {
  using Floats = typename Isa::Floats;
  using Words = typename Isa::Words;
  /// With the most scales, for prefetching.
  static constexpr int kChunkBytes = (kBits + 2) * quant::kPanelRows * quant::kChunkColumns / 8;

  explicit constexpr UnsignedDecoder(const quant::Encoding& encoding)
      : chunk_bytes(encoding.chunk_bytes()),
        type_(encoding.scale),
        pair_bytes_(encoding.row_pair_scale_bytes()),
        second_group_(encoding.chunk_scales / 2 * 2 * encoding.scale_bytes()),
        zero_points_(encoding.offset == quant::Offset::ZeroPoint),
        offset_factor_(1 / quant::offset_unit(encoding.scale, encoding.offset)) {}

  [[gnu::always_inline]] Slice<Isa> decode(const u8* chunk, unsigned pair, int slice) const {
    constexpr int kTileBytes = kBits * quant::kTileRows * quant::kChunkColumns / 8;
    const u8* tile = chunk + pair / 8 * kTileBytes;
    const int lane = static_cast<int>(pair % 8) * 4 + slice * kLanes / 4;
    // A load may run on into the words of later lanes, or into the scales.
    const auto head = load<Words, Isa>(tile + quant::stream_word_offset(kBits, lane, 0));
    const auto tail =
        load<Words, Isa>(tile + quant::stream_word_offset(kBits, lane, kBits > kHead ? kHead : 0));
    const Words codes[] = {two_registers<0>(head, tail, std::make_index_sequence<kLanes>()),
                           two_registers<2>(head, tail, std::make_index_sequence<kLanes>())};
    const u8* stored = chunk + quant::kPanelTiles * kTileBytes + pair * pair_bytes_;
    Floats scales[2];
    Floats biases[2];
    load_rows(stored, scales);
    load_rows(stored + pair_bytes_ / 2, biases);
    Slice<Isa> result;
    TURNOUT_UNROLL
    for (int row = 0; row < 2; ++row) {
      const Floats offset = biases[row] * offset_factor_;
      const Floats bias = zero_points_ ? -offset * scales[row] : offset;
      TURNOUT_UNROLL
      for (int vector = 0; vector < kSliceVectors; ++vector) {
        const Words own = codes[vector / 2] >> (row * kBits + vector % 2 * 16);
        result.rows[row][vector] =
            Isa::Unpacked::multiply_add(lowest_codes(own), scales[row], bias);
      }
    }
    return result;
  }

  int chunk_bytes;

 private:
  static constexpr int kLanes = sizeof(Words) / 4;
  static constexpr int kHead = quant::head_words(kBits);

  /// Where a vector lane's two registers start, and where they go on if that word ends first.
  static constexpr quant::StreamPlace place_of(int lane, int reg, bool rest) {
    const int bit = (lane % 4 * 4 + reg) * kBits;
    const quant::StreamPlace first = quant::stream_place(kBits, bit);
    return rest && first.run < 2 * kBits ? quant::stream_place(kBits, bit + first.run) : first;
  }
  /// Among the words of `head` and then `tail`.
  static constexpr int index_of(int lane, int word) {
    return word < kHead ? lane / 4 * kHead + word
                        : kLanes + lane / 4 * (kBits - kHead) + word - kHead;
  }

  /// The codes of the registers `kReg` and `kReg + 1` of each lane's step, at the bottom of halves.
  template <int kReg, std::size_t... kAt>
  [[gnu::always_inline]] static Words two_registers(Words head, Words tail,
                                                    std::index_sequence<kAt...> /*lanes*/) {
    constexpr Words kShifts = {place_of(kAt, kReg, false).shift...};
    const Words first =
        __builtin_shufflevector(head, tail, index_of(kAt, place_of(kAt, kReg, false).word)...) >>
        kShifts;
    if constexpr (((place_of(kAt, kReg, false).run >= 2 * kBits) && ...)) return first;
    constexpr Words kRestShifts = {place_of(kAt, kReg, true).shift...};
    constexpr Words kRuns = {std::min(place_of(kAt, kReg, false).run, 2 * kBits)...};
    constexpr Words kOwn = {
        (((1U << std::min(place_of(kAt, kReg, false).run, 2 * kBits)) - 1) * 0x10001U)...};
    const Words rest =
        __builtin_shufflevector(head, tail, index_of(kAt, place_of(kAt, kReg, true).word)...);
    return (first & kOwn) | (rest >> kRestShifts << kRuns & ~kOwn);
  }

  [[gnu::always_inline]] static Floats lowest_codes(Words words) {
    if constexpr (requires { Isa::template look_up_codes<kBits>(words); })
      return Isa::template look_up_codes<kBits>(words);
    return __builtin_convertvector(typename Isa::Ints(words & ((1U << kBits) - 1)), Floats);
  }

  /// In each lane, the word for the group of its step.
  [[gnu::always_inline]] Words by_group(const u8* stored) const {
    if (second_group_ == 0) return Words{} + load<u32, Isa>(stored);
    return Words(Isa::template shuffle<0, 0, 0, 0>(
        Floats(Words{} + load<u32, Isa>(stored)),
        Floats(Words{} + load<u32, Isa>(stored + second_group_))));
  }

  [[gnu::always_inline]] void load_rows(const u8* stored, Floats (&rows)[2]) const {
    const Words first = by_group(stored);
    if (type_ == quant::ScaleType::BFloat16) {
      rows[0] = Floats(first << 16);
      rows[1] = Floats(first & 0xffff0000U);
    } else if (type_ == quant::ScaleType::Float16) {
      rows[0] = Isa::widen(__builtin_convertvector(first, typename Isa::Halves));
      rows[1] = Isa::widen(__builtin_convertvector(first >> 16, typename Isa::Halves));
    } else {
      rows[0] = Floats(first);
      rows[1] = Floats(by_group(stored + 4));
    }
  }

  quant::ScaleType type_;
  int pair_bytes_;
  int second_group_;
  bool zero_points_;
  float offset_factor_;
};

/// Int8 and E4M3.
template <class Isa, quant::Encoding kEncoding>
struct ByteDecoder : WideCodeOrder<Isa> {
  using Floats = typename Isa::Floats;
  using Words = typename Isa::Words;
  using Ints = typename Isa::Ints;
  static constexpr int kChunkBytes = kEncoding.chunk_bytes();

  [[gnu::always_inline]] static Floats value_of(Words codes, int byte) {
    if constexpr (kEncoding.element == quant::Element::E4M3) {
      // At a float's sign and lowest exponent bits, a code is its value x 2^-120.
      return Floats(Words(Ints(codes << (24 - 8 * byte)) >> 4) & 0x87f00000U) * 0x1p120F;
    } else {
      return __builtin_convertvector(Ints((codes ^ 0x80808080U) << (24 - 8 * byte)) >> 24, Floats);
    }
  }

  [[gnu::always_inline]] static Slice<Isa> decode(const u8* chunk, int pair, int slice) {
    Slice<Isa> result;
    TURNOUT_UNROLL
    for (int run = 0; run < 2; ++run) {
      const Words codes = load_codes<Isa, kEncoding>(chunk, pair, slice, run);
      TURNOUT_UNROLL
      for (int byte = 0; byte < 4; ++byte) {
        Floats value = value_of(codes, byte);
        if constexpr (kEncoding.chunk_scales > 0)
          value *= float_scale<Isa, kEncoding>(chunk, pair, byte % 2, run);
        result.rows[byte % 2][2 * run + byte / 2] = value;
      }
    }
    return result;
  }
};

template <class Isa, quant::Encoding kEncoding>
struct Float16Decoder : WideCodeOrder<Isa> {
  using Floats = typename Isa::Floats;
  using Words = typename Isa::Words;
  static constexpr int kChunkBytes = kEncoding.chunk_bytes();

  [[gnu::always_inline]] static void widen(Words pairs, Floats* values) {
    if constexpr (kEncoding.element == quant::Element::BFloat16) {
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
    for (int step = 0; step < quant::kChunkSteps; step += 2) {
      // A step's words alternate between the two rows.
      const auto first = Floats(load_codes<Isa, kEncoding>(chunk, pair, slice, step));
      const auto second = Floats(load_codes<Isa, kEncoding>(chunk, pair, slice, step + 1));
      widen(Words(Isa::template shuffle<0, 2, 0, 2>(first, second)), &result.rows[0][step]);
      widen(Words(Isa::template shuffle<1, 3, 1, 3>(first, second)), &result.rows[1][step]);
    }
    return result;
  }
};

template <class Isa, quant::Encoding kEncoding>
struct Float32Decoder {
  static constexpr int kChunkBytes = kEncoding.chunk_bytes();

  static constexpr int column(int word, int vector) {
    return vector * 16 + word % 4 / 2 * 8 + word / 4 * 2 + word % 2;
  }

  [[gnu::always_inline]] static Slice<Isa> decode(const u8* chunk, int pair, int slice) {
    Slice<Isa> result;
    TURNOUT_UNROLL
    for (int run = 0; run < 2 * quant::kChunkSteps; ++run) {
      result.rows[run % 2][run / 2] =
          typename Isa::Floats(load_codes<Isa, kEncoding>(chunk, pair, slice, run));
    }
    return result;
  }
};

template <class Isa, quant::Encoding kEncoding>
constexpr auto decoder_for() {
  if constexpr (traits_of(kEncoding.element).is_unsigned) {
    return UnsignedDecoder<Isa, kEncoding.code_bits()>(kEncoding);
  } else if constexpr (kEncoding.element == quant::Element::E2M1) {
    return E2M1Decoder<Isa, kEncoding>();
  } else if constexpr (kEncoding.element == quant::Element::Int4) {
    return Int4Decoder<Isa, kEncoding>();
  } else if constexpr (kEncoding.code_bits() == 8) {
    return ByteDecoder<Isa, kEncoding>();
  } else if constexpr (kEncoding.code_bits() == 16) {
    return Float16Decoder<Isa, kEncoding>();
  } else {
    return Float32Decoder<Isa, kEncoding>();
  }
}

template <class Decoder>
[[gnu::always_inline]] inline i64 chunk_bytes_of(const Decoder& decoder) {
  if constexpr (requires { decoder.chunk_bytes; }) return decoder.chunk_bytes;
  return Decoder::kChunkBytes;
}

}  // namespace turnout::cpu
