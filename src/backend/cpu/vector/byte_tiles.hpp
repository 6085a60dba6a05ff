// The expanded loop in 8 bits, for AVX-512.
//
// The scales of small groups would take much of the time. So a span of each row of weights, and of
// each token, is rounded again, to bytes that share one step.
#pragma once

#include "backend/cpu/vector/slab_copy.hpp"
#include "backend/cpu/vector/target.hpp"

namespace turnout::cpu {

/// The weights' bytes are `kWeightZero` more than their values, and the tokens' are signed.
template <class Isa, int kWeightZero>
class ByteRounding : public SlabCopy<Isa> {
 public:
  static constexpr int kSpanChunks = 4;

  ByteRounding(const Scaling<Isa>& scaling, const BlockProduct& product)
      : SlabCopy<Isa>(product), scaling_(scaling) {
    for (int lane = 0; lane < kLanes<Isa>; ++lane) {
      const int group = lane * scaling.groups / kLanes<Isa>;
      base_places_[lane] = kLanes<Isa> - (quant::kChunkSteps - group) * kGroupWords + kBaseWord;
    }
  }

  void start_slab(i64 begin, i64 end) {
    this->copy_slab(begin, end, kSpanChunks, [&](int token, i64 chunk, int chunks) TURNOUT_INLINE {
      rounded_[(chunk - begin) / kSpanChunks][token] =
          round_token(&staged_chunk<Isa>(this->tokens_[token], chunk), chunks,
                      this->lines_of(token / kCopyTokens, chunk), token % kCopyTokens);
    });
  }

  /// Chooses each row's step, and turns the scales into what `expand_step` takes.
  void rescale(ChunkScales<Isa>* scales, int chunks) {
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
      row_steps_[vector] = Floats(largest) * (1 / kTop);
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

 protected:
  using Floats = typename Isa::Floats;
  using Ints = typename Isa::Ints;

  struct RoundedToken {
    float step;
    int start;  ///< What takes `kWeightZero` out of its sums.
  };

  [[nodiscard]] const RoundedToken* tokens_in(const Span<Isa>& span) const {
    return rounded_[(span.first_chunk - this->begin_) / kSpanChunks];
  }

  /// Adds one vector of a token's integer sums to `total`, unless the span is the first.
  [[gnu::always_inline]] static void add(const Span<Isa>& span, Ints sums, Floats row_steps,
                                         const RoundedToken& token, Floats& total) {
    total = Isa::Unpacked::multiply_add(__builtin_convertvector(sums, Floats) * row_steps,
                                        broadcast<Isa>(&token.step),
                                        span.first_chunk > 0 ? total : Floats{});
  }

  PanelVectors<Isa> row_steps_;

 private:
  using Shorts = typename Isa::Shorts;
  using Words = typename Isa::Words;

  /// The largest magnitude becomes this, which leaves room for the rounding of the factors.
  static constexpr float kTop = 126;
  static constexpr float kUnit = 256;  ///< A factor of one.
  static constexpr int kGroupWords = sizeof(ByteGroup) / sizeof(u32);
  static constexpr int kBaseWord = offsetof(ByteGroup, base) / sizeof(u32);

  /// Of magnitudes, as their bits, so that NaN is the largest.
  [[gnu::always_inline]] static Ints larger(Ints largest, Floats values) {
    const Ints magnitudes = Ints(values) & 0x7fffffff;
    return magnitudes > largest ? magnitudes : largest;
  }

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

  [[gnu::always_inline]] RoundedToken round_token(const StagedChunk<Isa>* staged, int chunks,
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
    Ints total = {};
    for (int i = 0; i < chunks; ++i) {
      const Shorts factors = to_shorts(steps[i] * inverse);
      lines[i][row] = rescale_bytes<Isa>(load<Words, Isa>(staged[i].operands) ^ 0x80808080U,
                                         Words(factors), Words(terms_for(factors, 128, i)));
      if constexpr (kWeightZero > 0)
        total = Isa::multiply_add(Floats(Words{} + kWeightZero * 0x01010101U),
                                  Floats(lines[i][row]), total);
    }
    return {top * (1 / (kTop * kShrink * 0x1.8p23F)), -across_lanes<Isa, false>(total)[0]};
  }

  Ints base_places_ = {};  ///< For each operand of a staged chunk, where in its end its base is.
  RoundedToken rounded_[SlabCopy<Isa>::kSlabChunks / kSpanChunks][kBlockRows];
  Scaling<Isa> scaling_;
};

/// Multiplies those bytes in vector registers.
template <class Isa>
class VectorByteTiles : public ByteRounding<Isa, 128> {
 public:
  static constexpr int kFewestTokens = 64;
  /// In a chunk. With fewer, it would gain too little to pay for the second rounding.
  static constexpr int kFewestGroups = 4;

  using ByteRounding<Isa, 128>::ByteRounding;

  [[nodiscard]] int chunk_fetches() const { return ceil_div(this->count_, kTokens); }

  void multiply(const Span<Isa>& span, Fetcher<Isa>& fetcher) const {
    for (int first = 0; first < this->count_; first += kTokens) multiply_tile(span, first, fetcher);
  }

 private:
  using Floats = typename Isa::Floats;
  using Ints = typename Isa::Ints;
  static constexpr int kTokens = 4;
  static constexpr int kVectors = 2 * kSlices<Isa>;

  [[gnu::noinline]] void multiply_tile(const Span<Isa> span, int first,
                                       Fetcher<Isa>& fetcher) const {
    const auto* const tokens = this->tokens_in(span) + first;
    Ints sums[kTokens][kVectors];
    TURNOUT_UNROLL
    for (int i = 0; i < kTokens * kVectors; ++i) {
      sums[i / kVectors][i % kVectors] = Ints(broadcast<Isa>(&tokens[i / kVectors].start));
      __builtin_prefetch(span.sums[first + i / kVectors] + i % kVectors);
    }
    Fetcher<Isa> own = fetcher;
    const auto* lines = this->lines_of(first / kCopyTokens, span.first_chunk);
    for (int chunk = 0; chunk < span.chunks; ++chunk) {
      own.fetch();
      const auto* x = reinterpret_cast<const u32*>(lines[chunk] + first % kCopyTokens);
      TURNOUT_UNROLL
      for (int token = 0; token < kTokens; ++token)
        __builtin_prefetch(x + (kTokens + token) * kLineOperands);
      TURNOUT_KEEP_ROLLED
      for (i64 i = 0; i < kLineOperands; ++i) {
        TURNOUT_UNROLL
        for (int at = 0; at < kTokens * kVectors; ++at) {
          Ints& sum = sums[at / kVectors][at % kVectors];
          sum = Isa::multiply_add(span.weights[chunk][at % kVectors][i],
                                  broadcast<Isa>(x + at / kVectors * kLineOperands + i), sum);
        }
      }
    }
    fetcher = own;
    const int count = this->count_ - first;
    TURNOUT_UNROLL
    for (int i = 0; i < kTokens * kVectors; ++i) {
      const int token = i / kVectors;
      const int v = i % kVectors;
      if (token < count)
        this->add(span, sums[token][v], this->row_steps_[v], tokens[token],
                  span.sums[first + token][v]);
    }
  }
};

}  // namespace turnout::cpu
