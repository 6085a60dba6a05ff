// The expanded loop in 8 bits, for AVX-512.
//
// The scales of small groups would take much of the time. So a span of each row of weights, and of
// each token, is rounded to bytes that share one step.
#pragma once

#include "backend/cpu/vector/slab_copy.hpp"
#include "backend/cpu/vector/target.hpp"

namespace turnout::cpu {

/// The weights' bytes are `kWeightZero` more than their values, and the tokens' are signed. A class
/// that derives from it has `start_slab`, and `rescale` to set the rows' steps.
template <class Isa, int kWeightZero>
class RoundedSpans : public SlabCopy<Isa> {
 public:
  static constexpr int kSpanChunks = 4;

 protected:
  using Floats = typename Isa::Floats;
  using Ints = typename Isa::Ints;

  using SlabCopy<Isa>::SlabCopy;

  struct RoundedToken {
    float step;
    int start;  ///< What takes `kWeightZero` out of its sums.
  };

  /// `round(staged, chunks, lines, row)` writes a token's bytes for one span, and gives their step.
  template <class Staging, class Round>
  [[gnu::always_inline]] void round_slab(i64 begin, i64 end, const Round& round) {
    this->template copy_slab<Staging>(
        begin, end, kSpanChunks, [&](int token, i64 chunk, int chunks) TURNOUT_INLINE {
          auto* const lines = this->lines_of(token / kCopyTokens, chunk);
          const int row = token % kCopyTokens;
          const float step =
              round(&staged_chunk<Staging>(this->tokens_[token], chunk), chunks, lines, row);
          const auto zeros = Floats(typename Isa::Words{} + kWeightZero * 0x01010101U);
          Ints total = {};
          for (int i = 0; kWeightZero > 0 && i < chunks; ++i)
            total = Isa::multiply_add(zeros, Floats(lines[i][row]), total);
          rounded_[(chunk - begin) / kSpanChunks][token] = {step,
                                                            -across_lanes<Isa, false>(total)[0]};
        });
  }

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

  /// Of magnitudes, as their bits, so that NaN is the largest.
  [[gnu::always_inline]] static Ints larger(Ints largest, Floats values) {
    const Ints magnitudes = Ints(values) & 0x7fffffff;
    return magnitudes > largest ? magnitudes : largest;
  }

  PanelVectors<Isa> row_steps_;

 private:
  RoundedToken rounded_[SlabCopy<Isa>::kSlabChunks / kSpanChunks][kBlockRows];
};

/// Multiplies those bytes in vector registers.
template <class Isa, class Rounding>
class VectorByteTiles : public Rounding {
 public:
  static constexpr int kFewestTokens = 64;
  /// In a chunk. With fewer, it would gain too little to pay for the second rounding.
  static constexpr int kFewestGroups = 4;

  using Rounding::Rounding;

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
