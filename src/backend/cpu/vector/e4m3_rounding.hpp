// Rounds spans of E4M3 codes to bytes, and of activations that were staged for the exact loops.
#pragma once

#include "backend/cpu/vector/byte_tiles.hpp"
#include "backend/cpu/vector/kernels.hpp"
#include "backend/cpu/vector/target.hpp"

namespace turnout::cpu {

/// A lane of the staged activations has `kStagedPacking` values: a float, or two of bfloat16.
template <class Isa, int kStagedPacking>
class E4M3Rounding : public RoundedSpans<Isa, 128> {
  using Base = RoundedSpans<Isa, 128>;

 public:
  E4M3Rounding(const Scaling<Isa>& scaling, const BlockProduct& product)
      : Base(product), chunk_bytes_(scaling.chunk_bytes) {}

  void start_slab(i64 begin, i64 end) {
    this->template round_slab<Staging>(
        begin, end, [](auto... piece) TURNOUT_INLINE { return round_token(piece...); });
  }

  /// A scale may serve many rows, and says little of one. So a row's step follows its own codes.
  void rescale(const u8* codes, ChunkScales<Isa>* scales, int chunks) {
    Ints largest[kVectors];
    std::fill_n(largest, kVectors, Ints(Floats{} + kSmallest));
    for (int chunk = 0; chunk < chunks; ++chunk) {
      for (int slice = 0; slice < kSlices<Isa>; ++slice) {
        Floats tops[kGroups][2];
        largest_codes(codes + chunk * chunk_bytes_, slice, tops);
        for (int i = 0; i < 2 * kGroups; ++i) {
          const int vector = 2 * slice + i % 2;
          const Floats top = tops[i / 2][i % 2];
          Floats& scale = scales[chunk][i / 2].scales[vector];
          largest[vector] = Base::larger(largest[vector], scale * top);
          scale = top == 0 ? top : scale;  // That of zeros could overflow below.
        }
      }
    }
    for (int vector = 0; vector < kVectors; ++vector) {
      this->row_steps_[vector] = Floats(largest[vector]) * (1 / kTop);
      const Floats inverse = kTop / Floats(largest[vector]);
      for (int i = 0; i < chunks * kGroups; ++i) {
        auto& group = scales[i / kGroups][i % kGroups];
        group.scales[vector] *= inverse;
        group.biases[vector] = Floats{} + (kWhole + 128);
      }
    }
  }

 private:
  using Floats = typename Isa::Floats;
  using Ints = typename Isa::Ints;
  using Words = typename Isa::Words;

  struct Staging {
    static constexpr int kPacking = kStagedPacking;
  };

  static constexpr int kVectors = 2 * kSlices<Isa>;
  static constexpr int kGroups = loop_groups(quant::ScaleType::BlockFloat32);
  static constexpr float kTop = 127;
  static constexpr float kSmallest = 0x1p-100F;
  /// Adding it leaves the nearest whole number in the low bits.
  static constexpr float kWhole = 0x1.8p23F;

  /// The largest magnitude in each group, for a slice's even and odd rows.
  [[gnu::always_inline]] static void largest_codes(const u8* chunk, int slice,
                                                   Floats (&tops)[kGroups][2]) {
    constexpr int kGroupWords = 8 / kGroups;
    E4M3Decoder<Isa> codes;
    __m512i bytes[kGroups] = {};
    for (int quarter = 0; quarter < kQuarters; ++quarter) {
      codes.load_step(chunk, slice, quarter, 0);
      TURNOUT_UNROLL
      for (int word = 0; word < kGroups * kGroupWords; ++word) {
        __m512i& own = bytes[word / kGroupWords];
        own = _mm512_max_epu8(own, __m512i(codes.words[word] & 0x7f7f7f7fU));
      }
    }
    TURNOUT_UNROLL
    for (int i = 0; i < 2 * kGroups; ++i) {
      codes.words[0] = Words(_mm512_max_epu8(bytes[i / 2], __m512i(Words(bytes[i / 2]) >> 16)));
      Floats halves[2];
      codes.floats(0, i % 2, halves);
      tops[i / 2][i % 2] = halves[0];
    }
  }

  [[gnu::always_inline]] static Floats values_of(const StagedChunk<Staging>& staged, int vector) {
    const u32* first = staged.operands + vector * kLanes<Isa> / kStagedPacking;
    if constexpr (kStagedPacking == 1) return load<Floats, Isa>(first);
    return Floats(Words(_mm512_cvtepu16_epi32(load<__m256i, Isa>(first))) << 16);
  }

  [[gnu::always_inline]] static float round_token(const StagedChunk<Staging>* staged, int chunks,
                                                  TokenLines<Isa>* lines, int row) {
    static constexpr auto kOrder =
        table_of<ByteTable>([](u32 at) { return at % 16 * 4 + at / 16; });
    auto largest = Ints(Floats{} + kSmallest);
    for (int i = 0; i < chunks; ++i) {
      TURNOUT_UNROLL
      for (int vector = 0; vector < 4; ++vector)
        largest = Base::larger(largest, values_of(staged[i], vector));
    }
    const auto top = Floats(across_lanes<Isa, true>(largest));
    const Floats inverse = kTop / top;
    for (int i = 0; i < chunks; ++i) {
      Floats whole[4];
      TURNOUT_UNROLL
      for (int vector = 0; vector < 4; ++vector)
        whole[vector] =
            Isa::Unpacked::multiply_add(values_of(staged[i], vector), inverse, Floats{} + kWhole);
      lines[i][row] = Words(
          _mm512_permutexvar_epi8(load<__m512i, Isa>(&kOrder), __m512i(low_bytes<Isa>(whole))));
    }
    return top[0] * (1 / kTop);
  }

  int chunk_bytes_;
};

template <class Isa, int kStagedPacking, quant::Encoding kEncoding>
consteval auto e4m3_loop() {
  decltype(Kernel::multiply_expanded) loop = nullptr;
  if constexpr (kEncoding.element == quant::Element::E4M3)
    loop =
        &multiply_expanded<Isa, VectorByteTiles<Isa, E4M3Rounding<Isa, kStagedPacking>>, kEncoding>;
  return loop;
}

template <class Isa, int kStagedPacking, std::size_t... kIndices>
consteval auto e4m3_loops(std::index_sequence<kIndices...>) {
  return std::array{e4m3_loop<Isa, kStagedPacking, quant::kEncodings[kIndices]>()...};
}

/// Bytes cannot hold these codes, so few tokens keep the loops of `exact`, and all its staging.
template <class Isa>
Kernel with_e4m3_bytes(const quant::Encoding& encoding, Kernel exact) {
  using Indices = std::make_index_sequence<quant::kEncodings.size()>;
  static constexpr std::array kLoops = {e4m3_loops<Isa, 1>(Indices()),
                                        e4m3_loops<Isa, 2>(Indices())};
  const bool has_floats = exact.staged_chunk_bytes == sizeof(StagedChunk<typename Isa::Unpacked>);
  exact.multiply_expanded = kLoops[has_floats ? 0 : 1][quant::index_of(encoding)];
  exact.expanded_tokens = 16;
  exact.block_rows = kBlockRows;
  exact.reads_in_place = false;
  return exact;
}

}  // namespace turnout::cpu
