// Puts a token's activations in the order and the precision of the operands that they multiply.
#pragma once

#include "backend/cpu/vector/decoders.hpp"
#include "backend/cpu/vector/target.hpp"

namespace turnout::cpu {

template <class Isa>
inline constexpr int kChunkOperands = quant::kChunkColumns / Isa::kPacking;

/// In 8 bits, a group's step is a power of two. Its integer sums are added to the bits of a float
/// whose last place is that step, so that one subtraction both converts and scales them.
struct ByteGroup {
  float total;  ///< Of its rounded activations, for the biases.
  float base;   ///< That float.
  u32 start;    ///< Its bits, less what the codes' zero adds to the sums.
};

/// Such sums get the float's bits only when they are joined, so `start` is without them.
template <class Isa>
inline constexpr bool kSumsInHalves = requires { Isa::kSumsInHalves; };

struct FloatGroup {
  float total;
};

template <class Isa>
using StagedGroup = std::conditional_t<Isa::kPacking == 4, ByteGroup, FloatGroup>;

template <class Isa>
struct StagedChunk {
  u32 operands[kChunkOperands<Isa>];  ///< By group, then quarter, then step.
  StagedGroup<Isa> groups[quant::kChunkSteps];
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

template <class Isa, int kGroups>
void stage_floats(const float* values, i64 chunks, std::byte* memory) {
  constexpr int kCount = quant::kChunkColumns / kGroups;
  for (auto& staged : std::span(reinterpret_cast<StagedChunk<Isa>*>(memory), chunks)) {
    float ordered[quant::kChunkColumns];
    TURNOUT_PRAGMA(GCC unroll 64)
    for (int i = 0; i < quant::kChunkColumns; ++i)
      ordered[i] = values[kStagedColumns<Isa, kGroups>[i]];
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
    values += quant::kChunkColumns;
  }
}

template <class Isa, int kGroups>
constexpr int staged_pair(int lane, int /*lanes*/) {
  return kStagedColumns<Isa, kGroups>[2 * lane] / 2;
}

/// For operands of bfloat16, where it only moves pairs. It leaves out the totals.
template <class Isa, int kGroups>
void stage_pairs(const u16* values, i64 chunks, std::byte* memory) {
  for (auto& staged : std::span(reinterpret_cast<StagedChunk<Isa>*>(memory), chunks)) {
    for (int i = 0; i < kChunkOperands<Isa>; i += kLanes<Isa>, values += 2 * kLanes<Isa>) {
      const auto pairs = load<typename Isa::Words, Isa>(values);
      const auto ordered = permute<Isa, staged_pair<Isa, kGroups>>(pairs, pairs);
      std::memcpy(staged.operands + i, &ordered, sizeof ordered);
    }
  }
}

}  // namespace turnout::cpu
