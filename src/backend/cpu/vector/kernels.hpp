// Joins decoders and loops into the kernels of one instruction set, `Isa`, which gives:
//
//   Floats, Words, Ints, Shorts      one register of float, u32, int or u16
//   Halves, Bytes                    as many u16 or u8 as `Floats` has lanes
//   kTileVectors, kTileTokens        the tile of sums that its registers hold
//   kKeepsSums                       whether they also hold the tile's totals between groups
//   kFewTokens                       the most tokens for which it multiplies as it decodes
//   kPacking                         the values in each lane of an operand
//   multiply_add(weights, x, sums)   for two operands; the sums of bytes are integers
//   Unpacked                         the same instruction set with a `kPacking` of 1
//   shuffle<i, j, k, l>(a, b)        {a[i], a[j], b[k], b[l]} within every four lanes
//   load_quads(first, near, far)     four lanes each from first + {0, near, far, far + near}
//   widen(halves)                    fp16 to float
//   e2m1(pairs, values)              the codes of the low halves, then the high ones
//
// With a `kPacking` of 2, it also gives:
//
//   look_up(words, table)            for each half, the entry at its lowest five bits
//
// With a `kPacking` of 4, it gives the first of these, and the second or the last two:
//
//   kByteBits                        the widest codes that it can multiply as bytes
//   look_up_nibbles(words, table)    for each byte, the entry at its lowest four bits
//   look_up_bytes(words, table)      the same for six bits
//   pick_bytes(words, starts)        byte i of each word starts at the bit in byte i of `starts`
#pragma once

#include "backend/cpu/vector/decode_loop.hpp"
#include "backend/cpu/vector/decoders.hpp"
#include "backend/cpu/vector/float_loop.hpp"
#include "backend/cpu/vector/group_scales.hpp"
#include "backend/cpu/vector/loops.hpp"
#include "backend/cpu/vector/staging.hpp"
#include "backend/cpu/vector/target.hpp"

namespace turnout::cpu {

template <class Isa, quant::Encoding kEncoding>
void multiply_encoded(const PanelProduct& product) {
  multiply_panel<Isa, DecoderFor<Isa, kEncoding.element>, loop_groups(kEncoding.scale)>(
      {&read_scales<typename Isa::Unpacked, with_plain_element(kEncoding)>,
       kEncoding.chunk_code_bytes(), kEncoding.chunk_bytes(),
       kEncoding.offset != quant::Offset::None},
      product);
}

/// It is empty if the operands of `Isa` cannot hold the codes.
template <class Isa, quant::Encoding kEncoding>
consteval Kernel kernel_of() {
  using Decoder = DecoderFor<Isa, kEncoding.element>;
  constexpr int kGroups = loop_groups(kEncoding.scale);
  constexpr int kBytes = sizeof(StagedChunk<Isa>);
  static_assert(kBytes <= kMaxStagedChunkBytes);
  if constexpr (Isa::kPacking == 1) {
    return {kBytes, &stage_chunk<Isa, kGroups, 1, 0>, &multiply_encoded<Isa, kEncoding>,
            &multiply_floats<Isa>, pair_decoder_for<Isa, kEncoding>()};
  } else if constexpr (Isa::kPacking == 2) {
    if constexpr (Decoder::kBits <= 8 || kEncoding.element == quant::Element::BFloat16)
      return {kBytes, &stage_chunk<Isa, kGroups, 1, 0>, &multiply_encoded<Isa, kEncoding>};
  } else if constexpr (requires(Decoder decoder) { decoder.bytes(0, 0); }) {
    return {kBytes, &stage_chunk<Isa, kGroups, Decoder::kByteUnit, Decoder::kByteZero>,
            &multiply_encoded<Isa, kEncoding>};
  }
  return {};
}

template <class Isa, std::size_t... kIndices>
consteval std::array<Kernel, sizeof...(kIndices)> all_kernels(std::index_sequence<kIndices...>) {
  return {kernel_of<Isa, quant::kEncodings[kIndices]>()...};
}

template <class Isa>
Kernel kernel_for(const quant::Encoding& encoding) {
  static constexpr auto kAll =
      all_kernels<Isa>(std::make_index_sequence<quant::kEncodings.size()>());
  return kAll[quant::index_of(encoding)];
}

}  // namespace turnout::cpu
