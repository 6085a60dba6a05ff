// The base of tiles that need their activations side by side.
#pragma once

#include "backend/cpu/vector/expanded_loop.hpp"
#include "backend/cpu/vector/target.hpp"

namespace turnout::cpu {

inline constexpr int kCopyTokens = 32;
template <class Isa>
inline constexpr int kChunkLines = kChunkOperands<Isa> / kLineOperands;

/// A line of operands for each token of a tile, for an `Isa` with 16 lanes.
template <class Isa>
using TokenLines = typename Isa::Words[kCopyTokens];

/// Holds a copy of a slab of the activations, in the order in which tiles of 32 tokens read it.
template <class Isa>
class SlabCopy {
 public:
  static constexpr int kSlabChunks = 32 / kChunkLines<Isa>;

 protected:
  static_assert(sizeof(TokenLines<Isa>) * kSlabChunks * kChunkLines<Isa> *
                    (kBlockRows / kCopyTokens) <=
                sizeof(BlockMemory::activations));

  explicit SlabCopy(const BlockProduct& product)
      : tokens_(product.tokens),
        count_(static_cast<int>(tokens_.size())),
        tiles_(ceil_div(count_, kCopyTokens)),
        lines_(reinterpret_cast<TokenLines<Isa>*>(product.memory->activations)) {}

  /// Calls `copy(token, chunk, chunks)` for each token's pieces of up to `piece` chunks.
  template <class Staging = Isa, class Copy>
  [[gnu::always_inline]] void copy_slab(i64 begin, i64 end, int piece, const Copy& copy) {
    begin_ = begin;
    end_ = end;
    for (int token = 0; token < count_; ++token) {
      const std::byte* later = tokens_[std::min(token + 2, count_ - 1)];
      for (i64 chunk = begin; chunk < end; chunk += piece) {
        const auto* ahead = reinterpret_cast<const u8*>(&staged_chunk<Staging>(later, chunk));
        for (std::size_t at = 0; at < piece * sizeof(StagedChunk<Staging>); at += kCacheLineBytes)
          __builtin_prefetch(ahead + at, 0, 2);
        copy(token, chunk, static_cast<int>(std::min<i64>(piece, end - chunk)));
      }
    }
  }

  [[nodiscard]] TokenLines<Isa>* lines_of(int tile, i64 chunk) const {
    return lines_ + (tile * (end_ - begin_) + chunk - begin_) * kChunkLines<Isa>;
  }
  [[nodiscard]] int tokens_of(int tile) const {
    return std::min(kCopyTokens, count_ - tile * kCopyTokens);
  }

  std::span<const std::byte* const> tokens_;
  int count_;
  int tiles_;
  TokenLines<Isa>* lines_;
  i64 begin_ = 0;
  i64 end_ = 0;
};

}  // namespace turnout::cpu
