// Joins decoders and loops into the kernels of one instruction set, `Isa`, which gives:
//
//   Floats, Words, Ints, Shorts, Longs   one register of float, u32, int, u16 or u64
//   Halves                               as many u16 as `Floats` has lanes
//   kTileRows                            the rows of a tile of sums, a multiple of 4
//   kPacking, pack(floats)               makes one operand of that many float vectors
//   multiply_add(a, b, sums)             for two operands
//   Unpacked                             the same instruction set with a `kPacking` of 1
//   shuffle<i, j, k, l>(a, b)            {a[i], a[j], b[k], b[l]} within every four lanes
//   add_quads(floats)                    the sum of its groups of four lanes
//   widen(halves)                        fp16 to float
//   e2m1(pairs, unit, values)            code x unit for the low halves, then the high ones
//   look_up_codes<bits>(words)           each word's lowest bits as a float, where a table is
//   faster
#pragma once

#include "backend/cpu/vector/decode_loop.hpp"
#include "backend/cpu/vector/decoders.hpp"
#include "backend/cpu/vector/float_loop.hpp"
#include "backend/cpu/vector/loops.hpp"
#include "backend/cpu/vector/target.hpp"

namespace turnout::cpu {

template <class Isa, class Decoder>
void stage_chunk(const float* values, std::byte* staged) {
  using S = Shape<Isa>;
  using Floats = typename Isa::Floats;
  auto* operands = reinterpret_cast<Floats*>(staged);
  TURNOUT_UNROLL
  for (int operand = 0; operand < S::kChunkOperands; ++operand) {
    Floats ordered[Isa::kPacking] = {};
    TURNOUT_UNROLL
    for (int part = 0; part < Isa::kPacking; ++part) {
      const int first_word = operand / S::kSliceOperands * S::kLanes;
      const int vector = operand % S::kSliceOperands * Isa::kPacking + part;
      TURNOUT_UNROLL
      for (int lane = 0; lane < S::kLanes; ++lane) {
        ordered[part][lane] = values[Decoder::column(first_word + lane, vector)];
      }
    }
    operands[operand] = Isa::pack(ordered);
  }
}

template <class Isa, quant::Encoding kEncoding>
void multiply_encoded(const PanelProduct& product) {
  constexpr auto kDecoder = decoder_for<Isa, kEncoding>();
  multiply_panel<Isa>(kDecoder, product);
}

template <class Isa, quant::Encoding kEncoding>
inline constexpr Kernel kKernel = {
    Shape<Isa>::kChunkOperands * sizeof(typename Isa::Floats),
    &stage_chunk<Isa, decltype(decoder_for<Isa, kEncoding>())>, &multiply_encoded<Isa, kEncoding>,
    Isa::kPacking == 1 ? &multiply_floats<Isa> : nullptr, pair_decoder_for<Isa, kEncoding>()};

template <class Isa, std::size_t... kIndices>
constexpr std::array<Kernel, sizeof...(kIndices)> all_kernels(std::index_sequence<kIndices...>) {
  return {kKernel<Isa, quant::kEncodings[kIndices]>...};
}

template <class Isa>
Kernel kernel_for(const quant::Encoding& encoding) {
  static constexpr auto kAll =
      all_kernels<Isa>(std::make_index_sequence<quant::kEncodings.size()>());
  return kAll[quant::index_of(encoding)];
}

}  // namespace turnout::cpu
