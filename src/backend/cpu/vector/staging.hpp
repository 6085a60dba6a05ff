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

template <int kDistance>
constexpr int partner(int lane, int /*lanes*/) {
  return lane ^ kDistance;
}

/// Puts the largest or the sum of each vector's lanes in all of them. The vectors take turns, since
/// each step waits for the one before.
template <class Isa, bool kLargest, int kDistance = kLanes<Isa> / 2, class Ints, int kCount>
[[gnu::always_inline]] inline void across_lanes(Ints (&vectors)[kCount]) {
  TURNOUT_UNROLL
  for (Ints& lanes : vectors) {
    const Ints others = permute<Isa, partner<kDistance>>(lanes, lanes);
    lanes = kLargest ? (lanes > others ? lanes : others) : lanes + others;
  }
  if constexpr (kDistance > 1) across_lanes<Isa, kLargest, kDistance / 2>(vectors);
}

/// Rounds a chunk to signed bytes. A code is (byte - `zero`) / `unit`.
template <class Isa, int kGroups>
[[gnu::always_inline]] inline void round_to_bytes(const float* values, int unit, int zero,
                                                  u8* bytes, ByteGroup* groups) {
  using Floats = typename Isa::Floats;
  using Ints = typename Isa::Ints;
  using Words = typename Isa::Words;
  constexpr int kCount = quant::kChunkColumns / kGroups;
  Ints fields[kGroups] = {};
  TURNOUT_UNROLL
  for (int i = 0; i < quant::kChunkColumns; i += kLanes<Isa>) {
    const Ints magnitudes = load<Ints, Isa>(values + i) & 0x7fffffff;
    Ints& largest = fields[i / kCount];
    largest = magnitudes > largest ? magnitudes : largest;
  }
  across_lanes<Isa, true>(fields);
  TURNOUT_UNROLL
  for (Ints& field : fields) {
    // The sum carries into the exponent just when the largest would round to 128 steps.
    field = Ints((Words(field) + 0x10000) >> 23) - 6;
    field = field > 2 ? field : 2;
  }
  Ints totals[kGroups] = {};
  TURNOUT_UNROLL
  for (int i = 0; i < quant::kChunkColumns; i += kLanes<Isa>) {
    const auto inverse = Floats((254 - fields[i / kCount]) << 23);
    const Ints steps = Ints(Words(load<Floats, Isa>(values + i) * inverse + 0x1.8p23F) << 24) >> 24;
    const auto narrow = Isa::narrow(steps);
    std::memcpy(bytes + i, &narrow, sizeof narrow);
    totals[i / kCount] += steps;
  }
  across_lanes<Isa, false>(totals);
  TURNOUT_UNROLL
  for (int group = 0; group < kGroups; ++group) {
    const int total = totals[group][0];
    const float step = quant::float_from_magnitude(fields[group][0] << 23);
    // Infinity and NaN overflow the base.
    const float base = step * (0x1.8p23F / static_cast<float>(unit));
    groups[group] = {static_cast<float>(total) * step, std::isinf(base) ? NAN : base,
                     bits_of(base) - static_cast<u32>(zero * total)};
  }
}

/// Half a chunk's bytes, whose order is the same in both halves.
template <class Isa, int kGroups, std::size_t... kAt>
[[gnu::always_inline]] inline void order_bytes(const u8* bytes, u32* operands,
                                               std::index_sequence<kAt...>) {
  using Half [[gnu::vector_size(quant::kChunkColumns / 2)]] = u8;
  const auto plain = load<Half, Isa>(bytes);
  const Half ordered = __builtin_shufflevector(plain, plain, kStagedColumns<Isa, kGroups>[kAt]...);
  std::memcpy(operands, &ordered, sizeof ordered);
}

template <class Isa, int kGroups, int kByteUnit, int kByteZero>
void stage_chunk(const float* values, std::byte* memory) {
  auto& staged = *reinterpret_cast<StagedChunk<Isa>*>(memory);
  if constexpr (Isa::kPacking == 4) {
    constexpr int kHalf = quant::kChunkColumns / 2;
    u8 bytes[quant::kChunkColumns];
    round_to_bytes<Isa, kGroups>(values, kByteUnit, kByteZero, bytes, staged.groups);
    for (int i = 0; i < quant::kChunkColumns; i += kHalf)
      order_bytes<Isa, kGroups>(bytes + i, staged.operands + i / 4,
                                std::make_index_sequence<kHalf>());
  } else {
    constexpr int kCount = quant::kChunkColumns / kGroups;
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
