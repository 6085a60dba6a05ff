// Rounds spans of codes and of activations that are bytes already, each group with its own scale.
#pragma once

#include "backend/cpu/vector/byte_tiles.hpp"
#include "backend/cpu/vector/target.hpp"

namespace turnout::cpu {

template <class Isa, int kWeightZero>
class ByteRounding : public RoundedSpans<Isa, kWeightZero> {
  using Base = RoundedSpans<Isa, kWeightZero>;

 public:
  using Base::kSpanChunks;

  ByteRounding(const Scaling<Isa>& scaling, const BlockProduct& product)
      : Base(product), scaling_(scaling) {
    for (int lane = 0; lane < kLanes<Isa>; ++lane) {
      const int group = lane * scaling.groups / kLanes<Isa>;
      base_places_[lane] = kLanes<Isa> - (quant::kChunkSteps - group) * kGroupWords + kBaseWord;
    }
  }

  void start_slab(i64 begin, i64 end) {
    this->template round_slab<Isa>(
        begin, end, [&](auto... piece) TURNOUT_INLINE { return round_token(piece...); });
  }

  /// Chooses each row's step, and turns the scales into what `expand_step` takes.
  void rescale(const u8* /*codes*/, ChunkScales<Isa>* scales, int chunks) {
    const auto lowest = static_cast<float>(-scaling_.byte_zero);
    const auto highest = static_cast<float>(scaling_.top_byte - scaling_.byte_zero);
    const std::size_t groups = scaling_.groups;
    const bool has_biases = scaling_.has_biases;
    for (int vector = 0; vector < 2 * kSlices<Isa>; ++vector) {
      Ints largest = Ints(Floats{} + 0x1p-100F);
      for (int chunk = 0; chunk < chunks; ++chunk) {
        for (const auto& group : std::span(scales[chunk], groups)) {
          const Floats biases = has_biases ? group.biases[vector] : Floats{};
          largest = larger(largest, group.scales[vector] * lowest + biases);
          largest = larger(largest, group.scales[vector] * highest + biases);
        }
      }
      this->row_steps_[vector] = Floats(largest) * (1 / kTop);
      const Floats inverse = kTop * kUnit / Floats(largest);
      for (int chunk = 0; chunk < chunks; ++chunk) {
        for (auto& group : std::span(scales[chunk], groups)) {
          const Shorts factors = to_shorts(group.scales[vector] * inverse);
          const Shorts terms = has_biases ? to_shorts(group.biases[vector] * inverse) : Shorts{};
          group.scales[vector] = Floats(factors);
          group.biases[vector] =
              Floats(terms + terms_for(factors, scaling_.byte_zero, chunk) + u16{kWeightZero << 8});
        }
      }
    }
  }

 private:
  using Base::larger;
  using Floats = typename Isa::Floats;
  using Ints = typename Isa::Ints;
  using Shorts = typename Isa::Shorts;
  using Words = typename Isa::Words;

  /// The largest magnitude becomes this, which leaves room for the rounding of the factors.
  static constexpr float kTop = 126;
  static constexpr float kUnit = 256;  ///< A factor of one.
  static constexpr int kGroupWords = sizeof(ByteGroup) / sizeof(u32);
  static constexpr int kBaseWord = offsetof(ByteGroup, base) / sizeof(u32);

  /// Rounded, and in both halves of each lane.
  [[gnu::always_inline]] static Shorts to_shorts(Floats values) {
    const auto bits = Words(values + 0x1.8p23F);
    return Shorts(select<Isa>(0xffffU, bits, bits << 16));
  }

  /// They take the zero away, and round to nearest. Ties are common, so they go up and down by
  /// turns.
  [[gnu::always_inline]] static Shorts terms_for(Shorts factors, int zero, int chunk) {
    const auto half = static_cast<u16>(128 - chunk % 2);
    return half - factors * static_cast<u16>(zero);
  }

  [[gnu::always_inline]] float round_token(const StagedChunk<Isa>* staged, int chunks,
                                           TokenLines<Isa>* lines, int row) const {
    // A base is its group's step x 1.5 x 2^23. This keeps a byte's multiple of it finite.
    constexpr float kShrink = 0x1p-7F;
    Floats steps[kSpanChunks];
    auto largest = Ints(Floats{} + 0x1p-100F);
    for (int i = 0; i < chunks; ++i) {
      const auto* last_words = reinterpret_cast<const u8*>(staged + i + 1) - sizeof(Floats);
      steps[i] =
          _mm512_permutexvar_ps(__m512i(base_places_), load<Floats, Isa>(last_words)) * kShrink;
      __m512i bytes = _mm512_abs_epi8(load<__m512i, Isa>(staged[i].operands));
      bytes = _mm512_max_epu8(bytes, __m512i(Words(bytes) << 16));
      bytes = _mm512_max_epu8(bytes, __m512i(Words(bytes) << 8));
      largest =
          larger(largest, __builtin_convertvector(Ints(Words(bytes) >> 24), Floats) * steps[i]);
    }
    const float top = Floats(across_lanes<Isa, true>(largest))[0];
    const float inverse = kTop * kUnit / top;
    for (int i = 0; i < chunks; ++i) {
      const Shorts factors = to_shorts(steps[i] * inverse);
      lines[i][row] = rescale_bytes<Isa>(load<Words, Isa>(staged[i].operands) ^ 0x80808080U,
                                         Words(factors), Words(terms_for(factors, 128, i)));
    }
    return top * (1 / (kTop * kShrink * 0x1.8p23F));
  }

  Ints base_places_ = {};  ///< For each operand of a staged chunk, where in its end its base is.
  Scaling<Isa> scaling_;
};

}  // namespace turnout::cpu
