// The tiles of the expanded loop, on AMX. Rows past the last token are multiplied too, and their
// sums ignored.
#pragma once

#include "backend/cpu/vector/amx.hpp"
#include "backend/cpu/vector/byte_rounding.hpp"
#include "backend/cpu/vector/target.hpp"

namespace turnout::cpu {

template <class Isa>
class AmxBf16Tiles : public SlabCopy<Isa> {
 public:
  static constexpr int kFewestTokens = 7;
  static constexpr int kSpanChunks = 8;

  AmxBf16Tiles(const Scaling<Isa>& /*scaling*/, const BlockProduct& product)
      : SlabCopy<Isa>(product) {}

  [[nodiscard]] int chunk_fetches() const { return this->tiles_ * kSlices<Isa> * kChunkLines<Isa>; }

  void start_slab(i64 begin, i64 end) {
    this->copy_slab(begin, end, 1, [&](int token, i64 chunk, int /*chunks*/) TURNOUT_INLINE {
      const u32* operands = staged_chunk<Isa>(this->tokens_[token], chunk).operands;
      auto* lines = this->lines_of(token / kCopyTokens, chunk);
      for (int line = 0; line < kChunkLines<Isa>; ++line)
        lines[line][token % kCopyTokens] =
            load<typename Isa::Words, Isa>(operands + line * kLineOperands);
    });
  }

  /// One slice of the span stays in the first-level cache while all the tokens stream by.
  void multiply(const Span<Isa>& span, Fetcher<Isa>& fetcher) const {
    for (int vector = 0; vector < 2 * kSlices<Isa>; vector += 2) {
      for (int tile = 0; tile < this->tiles_; ++tile) {
        PanelVectors<Isa>* sums = span.sums + tile * kCopyTokens;
        Amx<Isa>::template multiply<true>(this->lines_of(tile, span.first_chunk), span, vector,
                                          this->tokens_of(tile),
                                          span.first_chunk > 0 ? sums : nullptr, fetcher);
        Amx<Isa>::store_sums(*sums + vector, 2 * kSlices<Isa>, this->tokens_of(tile));
      }
    }
  }

 private:
  Amx<Isa> amx_;
};

template <class Isa>
class AmxByteTiles : public ByteRounding<Isa, 0> {
 public:
  static constexpr int kFewestTokens = 28;
  static constexpr int kFewestGroups = 1;

  using ByteRounding<Isa, 0>::ByteRounding;

  [[nodiscard]] int chunk_fetches() const { return this->tiles_ * kSlices<Isa> * kChunkLines<Isa>; }

  void multiply(const Span<Isa>& span, Fetcher<Isa>& fetcher) {
    // A tile's integers are added to the sums while the next tile is multiplied.
    const int count = this->tiles_ * kSlices<Isa>;
    for (int i = 0; i <= count; ++i) {
      const int tile = i / kSlices<Isa>;
      if (i < count) {
        Amx<Isa>::template multiply<false>(this->lines_of(tile, span.first_chunk), span,
                                           i % kSlices<Isa> * 2, this->tokens_of(tile), nullptr,
                                           fetcher);
      }
      if (i > 0) add_integers(span, (i - 1) / kSlices<Isa>, (i - 1) % kSlices<Isa> * 2);
      if (i < count) Amx<Isa>::store_sums(*integers_, 2, this->tokens_of(tile));
    }
  }

 private:
  using Floats = typename Isa::Floats;

  [[gnu::always_inline]] void add_integers(const Span<Isa> span, int tile, int vector) const {
    const auto* const tokens = this->tokens_in(span) + tile * kCopyTokens;
    PanelVectors<Isa>* const sums = span.sums + tile * kCopyTokens;
    const Floats steps[] = {this->row_steps_[vector], this->row_steps_[vector + 1]};
    for (int token = 0, count = this->tokens_of(tile); token < count; ++token) {
      TURNOUT_UNROLL
      for (int v = 0; v < 2; ++v) {
        this->add(span, typename Isa::Ints(integers_[token][v]), steps[v], tokens[token],
                  sums[token][vector + v]);
      }
    }
  }

  Floats integers_[kCopyTokens][2];
  Amx<Isa> amx_;
};

}  // namespace turnout::cpu
