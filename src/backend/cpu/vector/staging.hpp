// Puts a token's activations in the order and the precision of the operands that they multiply.
#pragma once

#include "backend/cpu/vector/decoders.hpp"
#include "backend/cpu/vector/target.hpp"

namespace turnout::cpu {

template <class Isa>
inline constexpr int kChunkOperands = quant::kChunkColumns / Isa::kPacking;

/// In 8 bits, a group's step is a power of two. Its integer sums are added to the bits of a float
/// whose last place is that step, so that one subtraction both converts and scales them.
struct StagedGroup {
  float total;  ///< Of its rounded activations, for the biases.
  float base;   ///< That float.
  u32 start;    ///< Its bits, less what the codes' zero adds to the sums.
};

template <class Isa>
struct StagedChunk {
  u32 operands[kChunkOperands<Isa>];  ///< By group, then quarter, then step.
  StagedGroup groups[quant::kChunkSteps];
};

template <class Isa, int kGroups>
constexpr int first_operand(int quarter, int step) {
  constexpr int kSteps = quant::kChunkSteps / kGroups;
  return ((step / kSteps * kQuarters + quarter) * kSteps + step % kSteps) * kStepOperands<Isa>;
}

/// For each staged value of a chunk, its column.
template <class Isa, int kGroups>
inline constexpr auto kStagedColumns = []() consteval {
  std::array<u8, quant::kChunkColumns> columns = {};
  for (int column = 0; column < quant::kChunkColumns; ++column) {
    const int later = column % 16 / 8;
    const int place = Isa::kPacking == 4 ? column % 2 * 2 + later : later * 2 + column % 2;
    columns[first_operand<Isa, kGroups>(column % 8 / 2, column / 16) * Isa::kPacking + place] =
        static_cast<u8>(column);
  }
  return columns;
}();

/// Rounds a group to signed bytes. A code is (byte - `zero`) / `unit`.
template <class Isa, int kCount>
[[gnu::always_inline]] inline StagedGroup round_to_bytes(const float* __restrict values, int unit,
                                                         int zero, u8* __restrict bytes) {
  int largest = 0;
  TURNOUT_KEEP_ROLLED
  for (int i = 0; i < kCount; ++i) largest = std::max(largest, quant::magnitude_bits(values[i]));
  // The sum carries into the exponent just when the largest would round to 128 steps.
  const int field = std::max(static_cast<int>((static_cast<u32>(largest) + 0x10000) >> 23) - 6, 2);
  const float inverse = quant::float_from_magnitude((254 - field) << 23);
  int steps[kCount];
  int total = 0;
  TURNOUT_KEEP_ROLLED
  for (int i = 0; i < kCount; ++i) {
    steps[i] = static_cast<int>(bits_of(values[i] * inverse + 0x1.8p23F) << 24) >> 24;
    total += steps[i];
  }
  for (int i = 0; i < kCount; ++i) bytes[i] = static_cast<u8>(steps[i]);
  const float step = quant::float_from_magnitude(field << 23);
  // Infinity and NaN overflow the base.
  const float base = step * (0x1.8p23F / static_cast<float>(unit));
  return {static_cast<float>(total) * step, std::isinf(base) ? NAN : base,
          bits_of(base) - static_cast<u32>(zero * total)};
}

template <class Isa, int kGroups, int kByteUnit, int kByteZero>
void stage_chunk(const float* values, std::byte* memory) {
  constexpr int kCount = quant::kChunkColumns / kGroups;
  auto& staged = *reinterpret_cast<StagedChunk<Isa>*>(memory);
  float ordered[quant::kChunkColumns];
  TURNOUT_PRAGMA(GCC unroll 64)
  for (int i = 0; i < quant::kChunkColumns; ++i)
    ordered[i] = values[kStagedColumns<Isa, kGroups>[i]];
  if constexpr (Isa::kPacking == 4) {
    for (int group = 0; group < kGroups; ++group) {
      staged.groups[group] =
          round_to_bytes<Isa, kCount>(ordered + group * kCount, kByteUnit, kByteZero,
                                      reinterpret_cast<u8*>(staged.operands) + group * kCount);
    }
  } else {
    std::conditional_t<Isa::kPacking == 2, u16, float> narrow[quant::kChunkColumns];
    for (int i = 0; i < quant::kChunkColumns; ++i) {
      if constexpr (Isa::kPacking == 2) {
        narrow[i] = float_to_bf16(ordered[i]);
        ordered[i] = bf16_to_float(narrow[i]);
      } else {
        narrow[i] = ordered[i];
      }
    }
    std::memcpy(staged.operands, narrow, sizeof narrow);
    for (int group = 0; group < kGroups; ++group) {
      float* own = ordered + group * kCount;
      TURNOUT_UNROLL
      for (int half = kCount / 2; half > 0; half /= 2) {
        for (int i = 0; i < half; ++i) own[i] += own[half + i];
      }
      staged.groups[group].total = own[0];
    }
  }
}

}  // namespace turnout::cpu
