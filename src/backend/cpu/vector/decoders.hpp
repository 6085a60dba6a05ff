// Decoders turn packed codes into operands, without their scales.
//
// An operand is what one multiply-add takes. In each lane, it has `Isa::kPacking` codes of one row:
// a float, two bfloat16 values or four bytes. All of those hold a code exactly.
//
// A pair of rows lies in four quarters, the shares of four lanes of a GPU. Register r of step s of
// quarter q has the columns 16s + r / 2 x 8 + 2q and the next, of row r % 2.
#pragma once

#include "backend/cpu/vector/lanes.hpp"
#include "backend/cpu/vector/target.hpp"

namespace turnout::cpu {

inline constexpr int kQuarters = 4;

using HalfTable = std::array<u16, 32>;
using ByteTable = std::array<u8, 64>;

template <class Table, class Entry>
consteval Table table_of(Entry entry) {
  Table table = {};
  for (u32 index = 0; index < table.size(); ++index)
    table[index] = static_cast<typename Table::value_type>(entry(index));
  return table;
}

inline constexpr float kE2M1Magnitudes[] = {0, .5, 1, 1.5, 2, 3, 4, 6};

consteval u32 exact_bf16(float value) { return std::bit_cast<u32>(value) >> 16; }

/// Two floats that bfloat16 holds exactly, as the halves of one word.
template <class Isa, class Floats = typename Isa::Floats>
[[gnu::always_inline]] inline auto as_bf16_pair(Floats low, Floats high) {
  return typename Isa::Words(low) >> 16 | typename Isa::Words(high);
}

/// A quarter's words, for every pair of a slice.
template <class Isa, int kCodeBits>
struct Quarter {
  static constexpr int kBits = kCodeBits;
  static constexpr int kTileBytes = kBits * quant::kTileRows * quant::kChunkColumns / 8;

  /// Loads what `step` needs, if the steps before it have not.
  [[gnu::always_inline]] void load_step(const u8* chunk, int slice, int quarter, int step) {
    constexpr int kHead = quant::head_words(kBits);
    constexpr unsigned kTilePairs = quant::kTileRows / 2;
    const unsigned pair = slice * kLanes<Isa>;
    const u8* tile = chunk + pair / kTilePairs * kTileBytes;
    const int lane = static_cast<int>(pair % kTilePairs) * kQuarters + quarter;
    if constexpr (kBits > 8) {
      TURNOUT_UNROLL
      for (int run = step * kBits / 16; run < (step + 1) * kBits / 16; ++run) {
        load_transposed<Isa, 64, kTileBytes>(tile + run * quant::kVectorBytes + lane * 16,
                                             words + 4 * run);
      }
    } else if (step == 0) {
      // A load may run on into the words of later lanes, or into the scales.
      load_transposed<Isa, 16 * kHead, kTileBytes>(tile + lane * kHead * 4, words);
      if constexpr (kBits > kHead) {
        load_transposed<Isa, 16 * (kBits - kHead), kTileBytes>(
            tile + quant::stream_word_offset(kBits, lane, kHead), words + kHead);
      }
    }
  }

  typename Isa::Words words[kBits + 4];
};

// A decoder has `floats`, and may have `halves` and `bytes`. The first two give one register. The
// last gives the registers `row` and `row + 2`, interleaved, as (code x `kByteUnit` + `kByteZero`).

template <class Isa>
struct E2M1Decoder : Quarter<Isa, 4> {
  using Words = typename Isa::Words;
  using Shorts = typename Isa::Shorts;
  static constexpr int kByteUnit = 2;
  static constexpr int kByteZero = 12;
  static constexpr int kTopByte = 24;
  static constexpr bool kScalesExactly = true;  ///< bfloat16 holds a code times any of its scales.

  [[gnu::always_inline]] void floats(int step, int reg, typename Isa::Floats* values) const {
    Words word = this->words[step];
    if constexpr (kLanes<Isa> == 16) {
      if (reg == 3) {
        for (int half = 0; half < 2; ++half)
          values[half] = Isa::look_up_floats(word >> 16 * half, kLeftoverFloats);
        return;
      }
    }
    if (reg == 3) word = Words(Shorts(word & quant::kLeftoverBits) * u16{quant::kLeftoverSpread});
    Isa::e2m1(word, reg % 3 * 3, values);
  }

  [[gnu::always_inline]] Words halves(int step, int reg) const {
    if (reg == 3) return Isa::look_up(this->words[step], kHalves<true>);
    return Isa::look_up(joined(step, reg % 2) >> (6 + 3 * reg), kHalves<false>);
  }

  [[gnu::always_inline]] Words bytes(int step, int row) const
    requires(Isa::takes_bits(4))
  {
    if constexpr (requires { Isa::pick_bytes(Words{}, 0); }) {
      constexpr u32 kLow = 0x00ff00ffU;
      const Words word = joined(step, row);
      if (row == 0) return Isa::look_up_bytes(Isa::pick_bytes(word, 0x1c160c06U), kBytes<>);
      const Words picked = Isa::pick_bytes(word, 0x10190009U);
      return Isa::look_up_bytes(select<Isa>(0x20202020U, Words{} + ~kLow, picked), kBytes<32>);
    } else {
      // The signs of registers 1 and 2 are the bits 2 and 5 of the other half.
      const auto own = Shorts(this->words[step]);
      const Shorts other = Isa::swap_halves(own);
      if (row == 0) {
        const Shorts first = Isa::multiply_high(own & 0x81c0, 1 << 10 | 1 << 4) & 15;
        return Isa::look_up_nibbles(first | (own >> 4 & 0x700) | (other << 6 & 0x800), kBytes<>);
      }
      return Isa::look_up_nibbles((own >> 9 & 7) | (other << 1 & 8), kBytes<>) ^
             Isa::look_up_nibbles((own << 8 & 0x300) | (own << 7 & 0xc00), kLeftoverNibbles);
    }
  }

 private:
  /// A sign is nine bits above its magnitude's lowest. This moves a row's to just above the
  /// highest, so that register r below 3 has its code at bit 6 + 3r of each half.
  [[nodiscard, gnu::always_inline]] Words joined(int step, int row) const {
    const Words word = this->words[step];
    return select<Isa>(row == 0 ? 0x82008200U : 0x10001000U, rotate_right<Isa>(word, 6), word);
  }

  /// `bits` end in a code, or in the leftover bits that give the last register's.
  static consteval float value_at(u32 bits, bool leftover) {
    const u32 code = leftover ? quant::e2m1_code(bits, 3, 0) : bits;
    return (code & 8U) == 0 ? kE2M1Magnitudes[code & 7U] : -kE2M1Magnitudes[code & 7U];
  }
  static constexpr auto kLeftoverFloats =
      table_of<std::array<float, 32>>([](u32 index) consteval { return value_at(index, true); });
  template <bool kLeftover>
  static constexpr auto kHalves = table_of<HalfTable>(
      [](u32 index) consteval { return exact_bf16(value_at(index, kLeftover)); });
  template <u32 kFirstLeftover = 64>
  static constexpr auto kBytes = table_of<ByteTable>([](u32 index) consteval {
    return value_at(index, index >= kFirstLeftover) * kByteUnit + kByteZero;
  });
  /// For leftover bits without the gap between them. An entry flips the byte of a zero to its own.
  static constexpr auto kLeftoverNibbles = table_of<ByteTable>([](u32 index) consteval {
    return static_cast<int>(value_at(index + (index & 12U), true) * kByteUnit + kByteZero) ^
           kByteZero;
  });
};

/// Signed codes lie as unsigned ones of their width do, plus `kZero`.
template <class Isa, int kBits, int kZero>
struct IntegerDecoder : Quarter<Isa, kBits> {
  using Floats = typename Isa::Floats;
  using Words = typename Isa::Words;
  static constexpr int kByteUnit = 1;
  static constexpr u32 kFlip = requires { Isa::kSignedWeights; } ? 0x80 : 0;
  static constexpr int kByteZero = kZero - int{kFlip};
  static constexpr int kTopByte = (1 << kBits) - 1;

  [[gnu::always_inline]] void floats(int step, int reg, Floats* values) const {
    if constexpr (requires { Isa::under_ones(Words{}); }) {
      const quant::StreamPlace place = quant::stream_place(kBits, (step * 4 + reg) * kBits);
      if (place.run >= kBits) return floats_in_place(this->words[place.word], place.shift, values);
    }
    const Words both = codes(step, reg);
    TURNOUT_UNROLL
    for (int half = 0; half < 2; ++half) {
      if constexpr (kBits <= 4 && kLanes<Isa> == 16) {
        static constexpr auto kValues = table_of<std::array<float, 16>>(
            [](u32 index) consteval { return static_cast<int>(index & kMask) - kZero; });
        values[half] = Isa::look_up_floats(both >> 16 * half, kValues);
        continue;
      }
      // With these bits above it, a code is the float 2^23 plus its value.
      values[half] = Floats((both >> 16 * half & kMask) | 0x4b000000U) - (0x1p23F + kZero);
    }
  }

  [[gnu::always_inline]] Words halves(int step, int reg) const
    requires(kBits <= 5)
  {
    static constexpr auto kTable = table_of<HalfTable>([](u32 index) consteval {
      return exact_bf16(static_cast<float>(static_cast<int>(index & kMask) - kZero));
    });
    return Isa::look_up(codes(step, reg), kTable);
  }

  [[gnu::always_inline]] Words bytes(int step, int row) const
    requires(Isa::takes_bits(kBits))
  {
    const Words low = codes(step, row);
    const Words both = kBits == 4 ? low : select<Isa>(0x00ff00ffU, low, codes(step, row + 2) << 8);
    return (both & kMask * 0x01010101U) ^ kFlip * 0x01010101U;
  }

 private:
  static constexpr u32 kMask = (1U << kBits) - 1;

  /// One mask leaves a code, and the exponent under which its lowest bit counts as one.
  [[gnu::always_inline]] static void floats_in_place(Words both, int shift, Floats* values) {
    const auto base = static_cast<float>(1 << (23 - shift));
    const u32 mask = std::bit_cast<u32>(base) | kMask << shift;
    TURNOUT_UNROLL
    for (int half = 0; half < 2; ++half)
      values[half] = Floats(Isa::under_ones(both >> 16 * half) & mask) - (base + kZero);
  }

  /// At the bottom of each half, under other bits.
  [[nodiscard, gnu::always_inline]] Words codes(int step, int reg) const {
    const int bit = (step * 4 + reg) * kBits;
    const quant::StreamPlace place = quant::stream_place(kBits, bit);
    const Words first = this->words[place.word] >> place.shift;
    if (place.run >= kBits) return first;
    const quant::StreamPlace rest = quant::stream_place(kBits, bit + place.run);
    return select<Isa>(((1U << place.run) - 1) * 0x10001U, first,
                       this->words[rest.word] >> rest.shift << place.run);
  }
};

template <class Isa>
struct E4M3Decoder : Quarter<Isa, 8> {
  using Floats = typename Isa::Floats;
  using Words = typename Isa::Words;

  [[gnu::always_inline]] void floats(int step, int reg, Floats* values) const {
    TURNOUT_UNROLL
    for (int half = 0; half < 2; ++half) {
      // At a float's sign and lowest exponent bits, a code is its value x 2^-120.
      const Words top = this->words[2 * step + reg / 2] << (24 - quant::code_shift(8, reg, half));
      values[half] = Floats(Words(typename Isa::Ints(top) >> 4) & 0x87f00000U) * 0x1p120F;
    }
  }

  [[gnu::always_inline]] Words halves(int step, int reg) const {
    using Shorts = typename Isa::Shorts;
    static constexpr auto kSubnormals = table_of<HalfTable>(
        [](u32 index) consteval { return exact_bf16(static_cast<float>(index) / 512); });
    const auto word = Shorts(this->words[2 * step + reg / 2]);
    const Shorts magnitude = (reg % 2 == 0 ? word : word >> 8) & 0x7f;
    const Shorts value = magnitude < 8 ? Shorts(Isa::look_up(Words(magnitude), kSubnormals))
                                       : (magnitude << 4) + (120 << 7);
    return Words(value) | (Words(reg % 2 == 0 ? word << 8 : word) & 0x80008000U);
  }
};

/// For the elements that are not quantized.
template <class Isa, quant::Element kElement>
struct FloatDecoder : Quarter<Isa, traits_of(kElement).bits> {
  using Floats = typename Isa::Floats;

  [[gnu::always_inline]] void floats(int step, int reg, Floats* values) const {
    if constexpr (kElement == quant::Element::Float32) {
      values[0] = Floats(this->words[step * 8 + reg % 2 * 4 + reg / 2 * 2]);
      values[1] = Floats(this->words[step * 8 + reg % 2 * 4 + reg / 2 * 2 + 1]);
    } else {
      widen_pairs<Isa, kElement == quant::Element::Float16>(this->words[step * 4 + reg], values);
    }
  }

  [[gnu::always_inline]] auto halves(int step, int reg) const {
    return this->words[step * 4 + reg];
  }
};

template <class Isa, quant::Element kElement>
consteval auto decoder_type() {
  constexpr quant::ElementTraits kTraits = traits_of(kElement);
  if constexpr (kElement == quant::Element::E2M1) {
    return std::type_identity<E2M1Decoder<Isa>>();
  } else if constexpr (kElement == quant::Element::E4M3) {
    return std::type_identity<E4M3Decoder<Isa>>();
  } else if constexpr (kTraits.is_integer) {
    return std::type_identity<IntegerDecoder<Isa, kTraits.bits, kTraits.zero()>>();
  } else {
    return std::type_identity<FloatDecoder<Isa, kElement>>();
  }
}
template <class Isa, quant::Element kElement>
using DecoderFor = typename decltype(decoder_type<Isa, kElement>())::type;

template <class Decoder>
inline constexpr bool kHasBytes = requires(Decoder decoder) { decoder.bytes(0, 0); };

/// The operands that a row has in one step of one quarter.
template <class Isa>
inline constexpr int kStepOperands = 4 / Isa::kPacking;

template <class Isa, class Decoder, class Floats = typename Isa::Floats>
[[gnu::always_inline]] inline void decode_step(const Decoder& decoder, int step, int row,
                                               Floats (&operands)[kStepOperands<Isa>]) {
  if constexpr (Isa::kPacking == 4) {
    operands[0] = Floats(decoder.bytes(step, row));
  } else {
    TURNOUT_UNROLL
    for (int i = 0; i < 2; ++i) {
      if constexpr (Isa::kPacking == 1) {
        decoder.floats(step, row + 2 * i, operands + 2 * i);
      } else if constexpr (requires { decoder.halves(0, 0); }) {
        operands[i] = Floats(decoder.halves(step, row + 2 * i));
      } else {
        Floats values[2];
        decoder.floats(step, row + 2 * i, values);
        operands[i] = Floats(as_bf16_pair<Isa>(values[0], values[1]));
      }
    }
  }
}

}  // namespace turnout::cpu
