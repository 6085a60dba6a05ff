// Joins decoders and loops into the kernels of one instruction set, `Isa`, which gives:
//
//   Floats, Words, Ints, Shorts, Longs   one register of float, u32, int, u16 or u64
//   Halves                               as many u16 as `Floats` has lanes
//   kTileRows                            the rows of a tile of sums, a multiple of 4
//   kPacking, pack(floats)               makes one operand of that many float vectors
//   multiply_add(a, b, sums)             for two operands
//   shuffle<i, j, k, l>(a, b)            {a[i], a[j], b[k], b[l]} within every four lanes
//   add_quads(floats)                    the sum of its groups of four lanes
//   widen(halves)                        fp16 to float
//   e2m1(pairs, unit, values)            code x unit for the low halves, then the high ones
#pragma once

#include "cpu/vector/decoders.hpp"
#include "cpu/vector/float_loop.hpp"
#include "cpu/vector/loops.hpp"
#include "cpu/vector/target.hpp"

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

template <class Isa, class Decoder>
inline constexpr Kernel kKernel = {Shape<Isa>::kChunkOperands * sizeof(typename Isa::Floats),
                                   &stage_chunk<Isa, Decoder>, &multiply_panel<Isa, Decoder>,
                                   Isa::kPacking == 1 ? &multiply_floats<Isa> : nullptr};

template <class Isa, format::ScaleType kScale>
Kernel int8_kernel(int chunk_scales) {
  constexpr format::Encoding kOne = {format::CodeType::Int8, kScale, 1};
  constexpr format::Encoding kTwo = {format::CodeType::Int8, kScale, 2};
  return chunk_scales == 1 ? kKernel<Isa, Int8Decoder<Isa, kOne>>
                           : kKernel<Isa, Int8Decoder<Isa, kTwo>>;
}

template <class Isa>
Kernel kernel_for(const format::Encoding& encoding) {
  using format::CodeType, format::Encoding, format::ScaleType;
  switch (encoding.code) {
    case CodeType::E2M1:
      return kKernel<Isa, Nvfp4Decoder<Isa, Encoding{CodeType::E2M1, ScaleType::E5M3, 4}>>;
    case CodeType::BFloat16:
      return kKernel<Isa, Float16Decoder<Isa, Encoding{CodeType::BFloat16}>>;
    case CodeType::Float16:
      return kKernel<Isa, Float16Decoder<Isa, Encoding{CodeType::Float16}>>;
    case CodeType::Int8:
      break;
  }
  switch (encoding.scale) {
    case ScaleType::BFloat16:
      return int8_kernel<Isa, ScaleType::BFloat16>(encoding.chunk_scales);
    case ScaleType::Float16:
      return int8_kernel<Isa, ScaleType::Float16>(encoding.chunk_scales);
    case ScaleType::Float32:
      return int8_kernel<Isa, ScaleType::Float32>(encoding.chunk_scales);
    default:
      return kKernel<Isa, Int8Decoder<Isa, Encoding{CodeType::Int8}>>;
  }
}

}  // namespace turnout::cpu
