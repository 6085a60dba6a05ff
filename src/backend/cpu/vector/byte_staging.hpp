// Rounds a token's activations to signed bytes, with a step for each group.
#pragma once

#include "backend/cpu/vector/staging.hpp"
#include "backend/cpu/vector/target.hpp"

namespace turnout::cpu {

/// A code is (byte - `kByteZero`) / `kByteUnit`. Four vectors of columns make one of operands, in
/// which each group has neighbouring lanes.
template <class Isa, int kGroups, int kByteUnit, int kByteZero>
class ByteStaging {
 public:
  /// Each phase is one chain of dependent instructions. In loops of their own, the chains overlap.
  static void run(const float* values, i64 chunks, std::byte* memory) {
    auto* const staged = reinterpret_cast<StagedChunk<Isa>*>(memory);
    const i64 count = chunks * kChunkVectors;
    Floats steps[kStageChunks * kChunkVectors];
    Ints sums[kStageChunks * kChunkVectors];
    for (i64 i = 0; i < count; ++i) steps[i] = steps_for(values + i * kColumns);
    for (i64 i = 0; i < count; ++i) {
      const Words bytes = round(values + i * kColumns, steps[i]);
      std::memcpy(staged[i / kChunkVectors].operands + i % kChunkVectors * kLanes<Isa>, &bytes,
                  sizeof bytes);
      sums[i] = Isa::multiply_add(Floats(Words{} + 0x01010101U), Floats(bytes), Ints{});
    }
    for (i64 i = 0; i < count; ++i) {
      describe(steps[i], sums[i],
               staged[i / kChunkVectors].groups + i % kChunkVectors * (kGroups / kChunkVectors));
    }
  }

 private:
  using Floats = typename Isa::Floats;
  using Ints = typename Isa::Ints;
  using Words = typename Isa::Words;
  static constexpr int kColumns = 4 * kLanes<Isa>;
  static constexpr int kChunkVectors = quant::kChunkColumns / kColumns;
  static constexpr int kGroupLanes = kChunkOperands<Isa> / kGroups;

  /// Each lane has the largest magnitude of `kVectors` neighbours, as its bits.
  template <int kVectors>
  [[gnu::always_inline]] static Ints largest_of(const float* values) {
    if constexpr (kVectors == 1) {
      return load<Ints, Isa>(values) & 0x7fffffff;
    } else {
      const Ints a = largest_of<kVectors / 2>(values);
      const Ints b = largest_of<kVectors / 2>(values + kVectors / 2 * kLanes<Isa>);
      return largest_or_sum<Isa, true>(permute<Isa, every_other<0>>(a, b),
                                       permute<Isa, every_other<1>>(a, b));
    }
  }

  [[gnu::always_inline]] static Floats steps_for(const float* values) {
    const Ints largest = across_lanes<Isa, true, kGroupLanes>(largest_of<4>(values));
    // The sum carries into the exponent just when the largest would round to 128 steps.
    const Ints fields = Ints((Words(largest) + 0x10000) >> 23) - 6;
    return Floats((fields > 2 ? fields : 2) << 23);
  }

  template <int kVector>
  static constexpr int lane_of_column(int lane, int lanes) {
    return (kVector * lanes + lane) / 4;
  }

  /// That vector of the columns, in that byte of each lane.
  template <int kVector>
  [[gnu::always_inline]] static Words round_vector(const float* values, Floats inverses) {
    const Floats inverse = permute<Isa, lane_of_column<kVector>>(inverses, inverses);
    const Floats whole = load<Floats, Isa>(values + kVector * kLanes<Isa>) * inverse + 0x1.8p23F;
    return (Words(whole) & 0xffU) << 8 * kVector;
  }

  /// The order is the same in both halves of a chunk.
  template <std::size_t... kAt>
  [[gnu::always_inline]] static Words in_order(Words words, std::index_sequence<kAt...>) {
    using Bytes [[gnu::vector_size(sizeof...(kAt))]] = u8;
    constexpr auto kFrom = kStagedColumns<Isa, kGroups>;
    return Words(__builtin_shufflevector(
        Bytes(words), Bytes(words), (kFrom[kAt] % kLanes<Isa> * 4 + kFrom[kAt] / kLanes<Isa>)...));
  }

  [[gnu::always_inline]] static Words round(const float* values, Floats steps) {
    const auto inverses = Floats((254 << 23) - Ints(steps));
    return in_order(round_vector<0>(values, inverses) | round_vector<1>(values, inverses) |
                        round_vector<2>(values, inverses) | round_vector<3>(values, inverses),
                    std::make_index_sequence<kColumns>());
  }

  [[gnu::always_inline]] static Ints of_groups(Ints sums) {
    return across_lanes<Isa, false, kGroupLanes>(sums);
  }

  [[gnu::always_inline]] static void describe(Floats steps, Ints lane_sums, ByteGroup* groups) {
    // Infinity and NaN overflow the base.
    const Floats bases = steps * (0x1.8p23F / kByteUnit);
    const Floats marked = bases == INFINITY ? Floats{} + NAN : bases;
    Ints sums;
    Words starts;
    if constexpr (kSumsInHalves<Isa>) {
      sums = of_groups(Isa::join_halves(lane_sums));
      const Ints high = of_groups(lane_sums >> 16);
      starts =
          select<Isa>(0xffffU, Words((high - sums) * kByteZero), Words(high * -kByteZero) << 16);
    } else {
      sums = of_groups(lane_sums);
      starts = Words(bases) - Words(sums * kByteZero);
    }
    const Floats totals = __builtin_convertvector(sums, Floats) * steps;
    TURNOUT_UNROLL
    for (int lane = 0; lane < kLanes<Isa>; lane += kGroupLanes)
      groups[lane / kGroupLanes] = {totals[lane], marked[lane], starts[lane]};
  }
};

}  // namespace turnout::cpu
