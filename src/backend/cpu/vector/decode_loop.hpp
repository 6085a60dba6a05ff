// Stores the values of a pair of rows, in the order of the columns. Here vectors run along the
// columns: a decoder gets the pair's own words, one in each lane, as its first word.
#pragma once

#include "backend/cpu/vector/decoders.hpp"
#include "backend/cpu/vector/group_scales.hpp"
#include "backend/cpu/vector/target.hpp"

namespace turnout::cpu {

template <class Isa, quant::Encoding kEncoding>
class PairDecoder {
 public:
  template <bool kBFloat16>
  static void run(const PairDecoding given) {
    constexpr i64 kOutBytes = quant::kChunkColumns * (kBFloat16 ? 2 : 4);
    constexpr unsigned kTilePairs = quant::kTileRows / 2;
    const unsigned pair = given.pair;
    for (i64 index = 0; index < given.chunks; ++index) {
      const u8* chunk = given.first_chunk + index * kEncoding.chunk_bytes();
      const u8* words = chunk + pair / kTilePairs * kEncoding.tile_code_bytes() +
                        pair % kTilePairs * kRunWords * sizeof(u32);
      TURNOUT_UNROLL
      for (int first = 0; first < kQuarters * kBits; first += kLanes<Isa>) {
        DecoderFor<Isa, kEncoding.element> decoder;
        decoder.words[0] = load<Words, Isa>(words + first / kRunWords * quant::kVectorBytes +
                                            first % kRunWords * sizeof(u32));
        TURNOUT_UNROLL
        for (int reg = 0; reg < kWordRegisters; ++reg) {
          const int row = reg % 2;
          Floats values[2];
          decoder.floats(0, reg, values);
          TURNOUT_UNROLL
          for (Floats& value : values)
            value = scaled(value, chunk, pair, row, first) * given.row_scales[row];
          store<kBFloat16>(values, first, reg, given.rows[row] + index * kOutBytes);
        }
      }
    }
  }

 private:
  using Floats = typename Isa::Floats;
  using Words = typename Isa::Words;
  static constexpr int kBits = kEncoding.code_bits();
  static constexpr int kRunWords = 4 * kQuarters;
  static constexpr int kWordRegisters = 16 / kBits;

  /// The first of the two columns in a register of one of the pair's words.
  static constexpr int column_of(int word, int reg) {
    return ((word / kRunWords * 4 + word % 4) * kWordRegisters + reg) / 2 * 8 +
           word % kRunWords / 4 * 2;
  }

  /// In every lane.
  [[gnu::always_inline]] static Floats scale_of(const u8* chunk, unsigned pair, int row,
                                                int group) {
    using quant::ScaleType;
    const u8* stored =
        chunk + pair * kEncoding.row_pair_scale_bytes() + kEncoding.scale_offset(row, group);
    if constexpr (kEncoding.scale_bytes() == 1) {
      return byte_scales<Isa, kEncoding.scale>(Words{} + u32{*stored}, 0);
    } else if constexpr (kEncoding.scale == ScaleType::Float16) {
      return Isa::widen(typename Isa::Halves{} + load<u16, Isa>(stored));
    } else if constexpr (kEncoding.scale == ScaleType::BFloat16) {
      return Floats(Words{} + (u32{load<u16, Isa>(stored)} << 16));
    } else {
      return kEncoding.scale == ScaleType::None ? Floats{} + 1 : broadcast<Isa>(stored);
    }
  }

  [[gnu::always_inline]] static Floats scaled(Floats codes, const u8* chunk, unsigned pair, int row,
                                              int first) {
    // Groups repeat every four lanes.
    Floats scales[4];
    Floats zeros[4] = {};
    TURNOUT_UNROLL
    for (int lane = 0; lane < 4; ++lane) {
      const int group =
          column_of(first + lane, 0) * kEncoding.chunk_groups() / quant::kChunkColumns;
      scales[lane] = scale_of(chunk, pair, row, group);
      if constexpr (kEncoding.chunk_zeros() > 0) {
        const int byte = chunk[kEncoding.zero_offset(0, group) + pair * kEncoding.chunk_zeros()];
        zeros[lane] += static_cast<float>((byte >> 4 * row & 15) - 8);
      }
    }
    if constexpr (kEncoding.chunk_zeros() > 0) codes -= in_turn(zeros);
    return codes * in_turn(scales);
  }

  [[gnu::always_inline]] static Floats in_turn(const Floats (&each)[4]) {
    if constexpr (kBits == 8 || kEncoding.chunk_groups() == 1) return each[0];
    return Isa::template shuffle<0, 2, 0, 2>(Isa::template shuffle<0, 0, 0, 0>(each[0], each[1]),
                                             Isa::template shuffle<0, 0, 0, 0>(each[2], each[3]));
  }

  template <bool kBFloat16>
  [[gnu::always_inline]] static void store(const Floats (&values)[2], int first, int reg,
                                           std::byte* out) {
    Words words[] = {Words(values[0]), Words(values[1])};
    if constexpr (kBFloat16) {
      // To nearest even. No weight is NaN.
      for (Words& word : words) word += 0x7fffU + (word >> 16 & 1U);
      words[0] = select<Isa>(0xffffU, words[0] >> 16, words[1]);
    }
    TURNOUT_UNROLL
    for (int lane = 0; lane < kLanes<Isa>; ++lane) {
      constexpr int kValueBytes = kBFloat16 ? 2 : 4;
      const u32 both[] = {words[0][lane], words[1][lane]};
      std::memcpy(out + column_of(first + lane, reg) * kValueBytes, both, 2 * kValueBytes);
    }
  }
};

template <class Isa, quant::Encoding kEncoding>
void decode_pair(const PairDecoding& given) {
  if (given.bfloat16) return PairDecoder<Isa, kEncoding>::template run<true>(given);
  PairDecoder<Isa, kEncoding>::template run<false>(given);
}

/// Unsigned codes are left out, since their words hold no whole registers.
template <class Isa, quant::Encoding kEncoding>
constexpr auto pair_decoder_for() -> void (*)(const PairDecoding&) {
  constexpr quant::ElementTraits kTraits = traits_of(kEncoding.element);
  if constexpr (kTraits.is_quantized() && !kTraits.is_unsigned) {
    return &decode_pair<Isa, kEncoding>;
  } else {
    return nullptr;
  }
}

}  // namespace turnout::cpu
