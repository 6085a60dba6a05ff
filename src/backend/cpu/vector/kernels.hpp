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
//   e2m1(words, rotation, values)    the codes under `kE2M1Bits` after that rotation, low then high
//
// With a `kPacking` of 2, it also gives:
//
//   look_up(words, table)            for each half, the entry at its lowest five bits
//   round_to_pairs(low, high)        two floats as the bfloat16 halves of each lane
//
// With 16 lanes, it also gives:
//
//   look_up_floats(words, table)     for each lane, the entry at its lowest four or five bits
//
// With a `kPacking` of 4, it gives the first of these, and the next two or the last three:
//
//   takes_bits(bits)                 whether it multiplies codes of that width as bytes
//   look_up_bytes(words, table)      for each byte, the entry at its lowest six bits
//   pick_bytes(words, starts)        byte i of each word starts at the bit in byte i of `starts`
//   look_up_nibbles(shorts, table)   for each byte, which is below 16, its entry
//   swap_halves(shorts)              within each lane
//   multiply_high(shorts, factor)    the high halves of the products
//
// It may also give:
//
//   under_ones(words)                the low half of each lane, with every bit above it set
//   kSignedWeights                   if its weights are signed bytes
//   kSumsInHalves                    if each lane has two sums of 16 bits, which may wrap around
//   join_halves(sums)                the total of those two
#pragma once

#include "backend/cpu/vector/byte_staging.hpp"
#include "backend/cpu/vector/decode_loop.hpp"
#include "backend/cpu/vector/decoders.hpp"
#include "backend/cpu/vector/expanded_loop.hpp"
#include "backend/cpu/vector/float_loop.hpp"
#include "backend/cpu/vector/group_scales.hpp"
#include "backend/cpu/vector/loops.hpp"
#include "backend/cpu/vector/staging.hpp"
#include "backend/cpu/vector/target.hpp"

namespace turnout::cpu {

template <class Isa, quant::Encoding kEncoding>
consteval Scaling<Isa> scaling_of() {
  Scaling<Isa> scaling = {&read_scales<typename Isa::Unpacked, with_plain_element(kEncoding)>,
                          kEncoding.chunk_code_bytes(), kEncoding.chunk_bytes(),
                          kEncoding.offset != quant::Offset::None, loop_groups(kEncoding.scale)};
  if constexpr (Isa::kPacking == 4 && kEncoding.element != quant::Element::E4M3) {
    scaling.byte_zero = DecoderFor<Isa, kEncoding.element>::kByteZero;
    scaling.top_byte = DecoderFor<Isa, kEncoding.element>::kTopByte;
  }
  return scaling;
}

template <class Isa, quant::Encoding kEncoding>
void multiply_encoded(const PanelProduct& product) {
  multiply_panel<Isa, DecoderFor<Isa, kEncoding.element>, loop_groups(kEncoding.scale)>(
      scaling_of<Isa, kEncoding>(), product);
}

template <class Isa, class Tiles, quant::Encoding kEncoding>
void multiply_expanded(const BlockProduct& product) {
  run_expanded<Isa, Tiles>(
      scaling_of<Isa, kEncoding>(),
      &expand_chunk<Isa, DecoderFor<Isa, kEncoding.element>, loop_groups(kEncoding.scale)>,
      product);
}

template <class Isa, class Tiles, quant::Encoding kEncoding>
consteval void use_tiles(Kernel& kernel) {
  kernel.multiply_expanded = &multiply_expanded<Isa, Tiles, kEncoding>;
  kernel.expanded_tokens = Tiles::kFewestTokens;
  if (std::is_same_v<Tiles, VectorTiles<Isa>>) {
    kernel.block_rows = kMaxBlockRows;
    kernel.reads_in_place = Isa::kPacking == 2;
  }
}

/// It is empty if the operands of `Isa` cannot hold the codes. `Tiles` may be void for bytes.
template <class Isa, class Tiles, quant::Encoding kEncoding>
consteval Kernel kernel_of() {
  using Decoder = DecoderFor<Isa, kEncoding.element>;
  constexpr int kGroups = loop_groups(kEncoding.scale);
  static_assert(sizeof(StagedChunk<Isa>) <= kMaxStagedChunkBytes);
  Kernel kernel = {sizeof(StagedChunk<Isa>)};
  if constexpr (Isa::kPacking == 4) {
    if constexpr (kHasBytes<Decoder>) {
      kernel.stage = &ByteStaging<Isa, kGroups, Decoder::kByteUnit, Decoder::kByteZero>::run;
      kernel.multiply = &multiply_encoded<Isa, kEncoding>;
      if constexpr (requires { requires kGroups >= Tiles::kFewestGroups; })
        use_tiles<Isa, Tiles, kEncoding>(kernel);
    }
  } else if constexpr (Isa::kPacking == 1 || Decoder::kBits <= 8 ||
                       kEncoding.element == quant::Element::BFloat16) {
    kernel.stage = &stage_floats<Isa, kGroups>;
    if constexpr (Isa::kPacking == 2 && kEncoding.offset == quant::Offset::None)
      kernel.stage_bfloat16 = &stage_pairs<Isa, kGroups>;
    kernel.multiply = &multiply_encoded<Isa, kEncoding>;
    use_tiles<Isa, Tiles, kEncoding>(kernel);
  }
  if constexpr (Isa::kPacking == 1) {
    kernel.multiply_floats = &multiply_floats<Isa>;
    kernel.decode = pair_decoder_for<Isa, kEncoding>();
  }
  return kernel;
}

template <class Isa, class Tiles, std::size_t... kIndices>
consteval std::array<Kernel, sizeof...(kIndices)> all_kernels(std::index_sequence<kIndices...>) {
  return {kernel_of<Isa, Tiles, quant::kEncodings[kIndices]>()...};
}

template <class Isa, class Tiles = std::conditional_t<Isa::kPacking == 4, void, VectorTiles<Isa>>>
Kernel kernel_for(const quant::Encoding& encoding, const Kernel& otherwise = {}) {
  static constexpr auto kAll =
      all_kernels<Isa, Tiles>(std::make_index_sequence<quant::kEncodings.size()>());
  const Kernel& kernel = kAll[quant::index_of(encoding)];
  return kernel.multiply != nullptr ? kernel : otherwise;
}

}  // namespace turnout::cpu
