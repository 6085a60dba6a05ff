// Stores what a decoder gives, in the order of the columns.
#pragma once

#include "backend/cpu/vector/decoders.hpp"
#include "backend/cpu/vector/target.hpp"

namespace turnout::cpu {

/// One slice of one row, to its places in the row's chunk at `out`.
template <class Isa, class Decoder, bool kBFloat16>
[[gnu::always_inline]] inline void store_slice(const typename Isa::Floats* values, float scale,
                                               int slice, std::byte* out) {
  using Words = typename Isa::Words;
  constexpr int kLanes = sizeof(Words) / sizeof(u32);
  constexpr int kStep = kBFloat16 ? 2 : 1;
  TURNOUT_UNROLL
  for (int vector = 0; vector < kSliceVectors; vector += kStep) {
    auto words = Words(values[vector] * scale);
    if constexpr (kBFloat16) {
      // To nearest even. No weight is NaN.
      const auto odd = Words(values[vector + 1] * scale);
      words = (words + 0x7fffU + (words >> 16 & 1U)) >> 16 |
              ((odd + 0x7fffU + (odd >> 16 & 1U)) & 0xffff0000U);
    }
    TURNOUT_UNROLL
    for (int lane = 0; lane < kLanes; ++lane) {
      const u32 word = words[lane];
      std::memcpy(out + Decoder::column(slice * kLanes + lane, vector) * (4 / kStep), &word, 4);
    }
  }
}

template <class Isa, quant::Encoding kEncoding, bool kBFloat16>
void decode_pair_as(const PairDecoding given) {
  using Decoder = decltype(decoder_for<Isa, kEncoding>());
  constexpr int kSlices = kPairWords * sizeof(u32) / sizeof(typename Isa::Words);
  constexpr i64 kOutBytes = quant::kChunkColumns * (kBFloat16 ? 2 : 4);
  for (i64 chunk = 0; chunk < given.chunks; ++chunk) {
    TURNOUT_UNROLL
    for (int slice = 0; slice < kSlices; ++slice) {
      const Slice<Isa> decoded =
          Decoder::decode(given.first_chunk + chunk * Decoder::kChunkBytes, given.pair, slice);
      TURNOUT_UNROLL
      for (int row = 0; row < 2; ++row) {
        store_slice<Isa, Decoder, kBFloat16>(decoded.rows[row], given.row_scales[row], slice,
                                             given.rows[row] + chunk * kOutBytes);
      }
    }
  }
}

template <class Isa, quant::Encoding kEncoding>
void decode_pair(const PairDecoding& given) {
  if (given.bfloat16) return decode_pair_as<Isa, kEncoding, true>(given);
  decode_pair_as<Isa, kEncoding, false>(given);
}

/// Unsigned codes are left out, since their decoder does not round as `dequantize` does.
template <class Isa, quant::Encoding kEncoding>
constexpr auto pair_decoder_for() -> void (*)(const PairDecoding&) {
  constexpr quant::ElementTraits kTraits = traits_of(kEncoding.element);
  if constexpr (Isa::kPacking == 1 && kTraits.is_quantized() && !kTraits.is_unsigned) {
    return &decode_pair<Isa, kEncoding>;
  } else {
    return nullptr;
  }
}

}  // namespace turnout::cpu
