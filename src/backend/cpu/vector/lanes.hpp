// Loads that give each lane of a vector one pair of rows.
//
// A slice is as many pairs of a panel as a vector has lanes. It makes two vectors of anything: one
// for its even rows, and one for its odd rows.
#pragma once

#include "backend/cpu/vector/target.hpp"

namespace turnout::cpu {

template <class Isa>
inline constexpr int kLanes = sizeof(typename Isa::Floats) / sizeof(float);
template <class Isa>
inline constexpr int kSlices = quant::kPanelRows / 2 / kLanes<Isa>;

/// A value for each row of a panel: slice s has the vectors 2s and 2s + 1.
template <class Isa>
using PanelVectors = typename Isa::Floats[2 * kSlices<Isa>];

/// `Isa` keeps each instance local to its file.
template <class T, class Isa>
[[gnu::always_inline]] inline T load(const void* address) {
  T value;
  std::memcpy(&value, address, sizeof value);
  return value;
}

/// The word at `address` in every lane.
template <class Isa>
[[gnu::always_inline]] inline auto broadcast(const void* address) {
  return typename Isa::Floats(typename Isa::Words{} + load<u32, Isa>(address));
}

/// The bits of `set` under `mask`, and those of `clear` elsewhere.
template <class Isa, class Words = typename Isa::Words>
[[gnu::always_inline]] inline Words select(u32 mask, Words set, Words clear) {
  if constexpr (requires { Isa::select(mask, set, clear); }) return Isa::select(mask, set, clear);
  return (set & mask) | (clear & ~mask);
}

template <class Isa, class Words = typename Isa::Words>
[[gnu::always_inline]] inline Words rotate_right(Words words, int bits) {
  return words >> bits | words << (-bits & 31);
}

/// The low halves of `pairs` and then the high ones, which are fp16 or bfloat16, as floats.
template <class Isa, bool kFloat16>
[[gnu::always_inline]] inline void widen_pairs(typename Isa::Words pairs,
                                               typename Isa::Floats* values) {
  if constexpr (kFloat16) {
    values[0] = Isa::widen(__builtin_convertvector(pairs, typename Isa::Halves));
    values[1] = Isa::widen(__builtin_convertvector(pairs >> 16, typename Isa::Halves));
  } else {
    values[0] = typename Isa::Floats(pairs << 16);
    values[1] = typename Isa::Floats(pairs & 0xffff0000U);
  }
}

/// Lane i is lane `kIndex(i)` of `a` and then `b`.
template <class Isa, auto kIndex, class Vector, std::size_t... kAt>
[[gnu::always_inline]] inline Vector permute(Vector a, Vector b, std::index_sequence<kAt...>) {
  return __builtin_shufflevector(a, b, kIndex(kAt, kLanes<Isa>)...);
}
template <class Isa, auto kIndex, class Vector>
[[gnu::always_inline]] inline Vector permute(Vector a, Vector b) {
  return permute<Isa, kIndex>(a, b, std::make_index_sequence<kLanes<Isa>>());
}

template <int kParity>
constexpr int every_other(int lane, int /*lanes*/) {
  return 2 * lane + kParity;
}
template <int kHalf>
constexpr int alternately(int lane, int lanes) {
  return lane % 2 * lanes + kHalf * lanes / 2 + lane / 2;
}

template <int kDistance>
constexpr int partner(int lane, int /*lanes*/) {
  return lane ^ kDistance;
}

template <class Isa, bool kLargest, class Ints>
[[gnu::always_inline]] inline Ints largest_or_sum(Ints a, Ints b) {
  return kLargest ? (a > b ? a : b) : a + b;
}

/// Puts the largest or the sum of each `kWidth` neighbouring lanes in all of them.
template <class Isa, bool kLargest, int kWidth = kLanes<Isa>, class Ints>
[[gnu::always_inline]] inline Ints across_lanes(Ints lanes) {
  lanes = largest_or_sum<Isa, kLargest>(lanes, permute<Isa, partner<kWidth / 2>>(lanes, lanes));
  if constexpr (kWidth > 2) return across_lanes<Isa, kLargest, kWidth / 2>(lanes);
  return lanes;
}

/// Word `index` of each lane, from records of `kWords` words that follow each other.
template <class Isa, int kWords>
[[gnu::always_inline]] inline auto load_field(const u8* records, int index) {
  using Words = typename Isa::Words;
  if constexpr (kWords == 1) {
    return load<Words, Isa>(records);
  } else {
    constexpr int kHalf = kWords / 2;
    const Words a = load_field<Isa, kHalf>(records, index % kHalf);
    const Words b = load_field<Isa, kHalf>(records + kHalf * sizeof(Words), index % kHalf);
    return index < kHalf ? permute<Isa, every_other<0>>(a, b) : permute<Isa, every_other<1>>(a, b);
  }
}

/// Four words of each pair of a slice. Pairs are `kPairBytes` apart, and tiles `kTileBytes`.
template <class Isa, int kPairBytes, int kTileBytes>
[[gnu::always_inline]] inline void load_transposed(const u8* first, typename Isa::Words* words) {
  using Floats = typename Isa::Floats;
  Floats quads[4];
  TURNOUT_UNROLL
  for (int i = 0; i < 4; ++i)
    quads[i] = Isa::load_quads(first + i * kPairBytes, 4 * kPairBytes, kTileBytes);
  const Floats mixed[] = {Isa::template shuffle<0, 1, 0, 1>(quads[0], quads[1]),
                          Isa::template shuffle<0, 1, 0, 1>(quads[2], quads[3]),
                          Isa::template shuffle<2, 3, 2, 3>(quads[0], quads[1]),
                          Isa::template shuffle<2, 3, 2, 3>(quads[2], quads[3])};
  TURNOUT_UNROLL
  for (int i = 0; i < 4; i += 2) {
    words[i] = typename Isa::Words(Isa::template shuffle<0, 2, 0, 2>(mixed[i], mixed[i + 1]));
    words[i + 1] = typename Isa::Words(Isa::template shuffle<1, 3, 1, 3>(mixed[i], mixed[i + 1]));
  }
}

/// Turns `PanelVectors` into values in the order of the rows.
template <class Isa>
[[gnu::always_inline]] inline void put_rows_in_order(PanelVectors<Isa>& vectors) {
  for (int slice = 0; slice < kSlices<Isa>; ++slice) {
    const auto even = vectors[2 * slice];
    const auto odd = vectors[2 * slice + 1];
    vectors[2 * slice] = permute<Isa, alternately<0>>(even, odd);
    vectors[2 * slice + 1] = permute<Isa, alternately<1>>(even, odd);
  }
}

}  // namespace turnout::cpu
