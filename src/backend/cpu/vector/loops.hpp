// The two main loops that round no weight, for any decoder and any instruction set.
//
// Vectors run along the rows, and activations are broadcast. A group's codes are summed first, and
// its scale multiplies that sum. Both loops add in the same order, and so give the same bits.
#pragma once

#include "backend/cpu/vector/decoders.hpp"
#include "backend/cpu/vector/group_scales.hpp"
#include "backend/cpu/vector/staging.hpp"
#include "backend/cpu/vector/target.hpp"

namespace turnout::cpu {

/// What the loops know of an encoding only at run time. Compiling them for each would take minutes.
template <class Isa>
struct Scaling {
  using Scales = GroupScales<typename Isa::Unpacked>;

  ScaleReader<typename Isa::Unpacked> read;
  int code_bytes;
  int chunk_bytes;
  bool has_biases;
  int groups;
  /// For operands that are bytes: the one that stands for zero, and the highest.
  int byte_zero = 0;
  int top_byte = 0;
};

template <class Isa>
[[gnu::always_inline]] inline const StagedChunk<Isa>& staged_chunk(const std::byte* token,
                                                                   i64 chunk) {
  return reinterpret_cast<const StagedChunk<Isa>*>(token)[chunk];
}

template <class Isa>
[[gnu::always_inline]] inline auto* vectors_of(PanelSums* sums) {
  return reinterpret_cast<PanelVectors<Isa>*>(sums);
}

/// The sums of a group, before its scale.
template <class Isa>
using Partial = std::conditional_t<Isa::kPacking == 4, typename Isa::Ints, typename Isa::Floats>;

template <class Isa>
[[gnu::always_inline]] inline Partial<Isa> start_of(const StagedGroup<Isa>& x) {
  if constexpr (Isa::kPacking == 4) return Partial<Isa>(broadcast<Isa>(&x.start));
  return Partial<Isa>{};
}

template <class Isa, class Floats = typename Isa::Floats>
[[gnu::always_inline]] inline Floats add_group(Floats sums, Partial<Isa> partial, Floats scales,
                                               const StagedGroup<Isa>& x) {
  if constexpr (kSumsInHalves<Isa>)
    partial =
        Partial<Isa>(typename Isa::Words(Isa::join_halves(partial)) + load<u32, Isa>(&x.base));
  auto values = Floats(partial);
  if constexpr (Isa::kPacking == 4) values -= x.base;
  return Isa::Unpacked::multiply_add(values, scales, sums);
}

template <class Isa, class Floats = typename Isa::Floats>
[[gnu::always_inline]] inline Floats add_biases(Floats sums, Floats biases,
                                                const StagedGroup<Isa>& x) {
  return Isa::Unpacked::multiply_add(biases, broadcast<Isa>(&x.total), sums);
}

/// Multiplies weights as it decodes them.
template <class Isa, class Decoder, int kGroups, int kTokens>
struct FewTokensLoop {
  using Floats = typename Isa::Floats;
  using Scales = typename Scaling<Isa>::Scales;
  using GroupSums = Partial<Isa>[kTokens][kGroups][2];
  using Tokens = const StagedChunk<Isa>* [kTokens];

  /// Lines come to the second-level cache first, which can wait for more of them at once.
  static constexpr int kPrefetchBytes = 4096;
  static constexpr int kParts = kSlices<Isa> * kQuarters;
  /// A quarter's share of the lines of a chunk, with up to a bit of scales for each weight.
  static constexpr int kPartLines = ceil_div((Decoder::kBits + 1) * 8, kParts);

  [[gnu::always_inline]] static void add_quarter(const u8* chunk, int slice, int quarter,
                                                 const Tokens& x, GroupSums& sums) {
    Decoder decoder;
    TURNOUT_UNROLL
    for (int step = 0; step < quant::kChunkSteps; ++step) {
      decoder.load_step(chunk, slice, quarter, step);
      const int first = first_operand<Isa, kGroups>(quarter, step);
      TURNOUT_UNROLL
      for (int row = 0; row < 2; ++row) {
        Floats weights[kStepOperands<Isa>];
        decode_step<Isa>(decoder, step, row, weights);
        TURNOUT_UNROLL
        for (int i = 0; i < kStepOperands<Isa> * kTokens; ++i) {
          auto& sum = sums[i % kTokens][step * kGroups / quant::kChunkSteps][row];
          sum = Isa::multiply_add(weights[i / kTokens],
                                  broadcast<Isa>(x[i % kTokens]->operands + first + i / kTokens),
                                  sum);
        }
      }
    }
  }

  [[gnu::noinline]] static void run(const Scaling<Isa> scaling, const PanelProduct& product) {
    const int part_bytes = scaling.chunk_bytes / kParts;
    for (i64 index = 0; index < product.chunks; ++index) {
      const u8* chunk = product.panel + index * scaling.chunk_bytes;
      Scales scales[kGroups];
      scaling.read(chunk + scaling.code_bytes, scales);
      Tokens x;
      for (int token = 0; token < kTokens; ++token)
        x[token] = &staged_chunk<Isa>(product.tokens[token], index);
      const u8* upcoming = chunk + scaling.chunk_bytes;
      TURNOUT_KEEP_ROLLED
      for (int slice = 0; slice < kSlices<Isa>; ++slice) {
        GroupSums sums;
        TURNOUT_UNROLL
        for (int i = 0; i < kTokens * kGroups; ++i) {
          auto* rows = sums[i / kGroups][i % kGroups];
          rows[0] = rows[1] = start_of<Isa>(x[i / kGroups]->groups[i % kGroups]);
        }
        TURNOUT_KEEP_ROLLED
        for (int quarter = 0; quarter < kQuarters; ++quarter, upcoming += part_bytes) {
          TURNOUT_UNROLL
          for (int line = 0; line < kPartLines; ++line) {
            __builtin_prefetch(upcoming + line * kCacheLineBytes);
            __builtin_prefetch(upcoming + line * kCacheLineBytes + kPrefetchBytes, 0, 2);
          }
          add_quarter(chunk, slice, quarter, x, sums);
        }
        TURNOUT_UNROLL
        for (int i = 0; i < 2 * kTokens; ++i) {
          const int vector = 2 * slice + i % 2;
          Floats total = vectors_of<Isa>(product.sums)[i / 2][vector];
          TURNOUT_UNROLL
          for (int group = 0; group < kGroups; ++group) {
            const StagedGroup<Isa>& own = x[i / 2]->groups[group];
            total =
                add_group<Isa>(total, sums[i / 2][group][i % 2], scales[group].scales[vector], own);
            if (scaling.has_biases)
              total = add_biases<Isa>(total, scales[group].biases[vector], own);
          }
          vectors_of<Isa>(product.sums)[i / 2][vector] = total;
        }
      }
    }
  }
};

template <class Isa>
using ChunkOperands = PanelVectors<Isa>[kChunkOperands<Isa>];

/// Calls `visit(decoder, slice, quarter, step, row)` all through a chunk, while it prefetches
/// `fetch_bytes` from `fetch` on.
template <class Isa, class Decoder, class Visit>
[[gnu::always_inline]] inline void for_each_step(const u8* chunk, const u8* fetch, int fetch_bytes,
                                                 const Visit& visit) {
  constexpr int kParts = kSlices<Isa> * kQuarters;
  TURNOUT_KEEP_ROLLED
  for (int part = 0; part < kParts; ++part) {
    for (int at = 0; at < fetch_bytes / kParts; at += kCacheLineBytes)
      __builtin_prefetch(fetch + part * (fetch_bytes / kParts) + at, 0, 2);
    const int slice = part / kQuarters;
    const int quarter = part % kQuarters;
    Decoder decoder;
    TURNOUT_UNROLL
    for (int step = 0; step < quant::kChunkSteps; ++step) {
      decoder.load_step(chunk, slice, quarter, step);
      TURNOUT_UNROLL
      for (int row = 0; row < 2; ++row) visit(decoder, slice, quarter, step, row);
    }
  }
}

template <class Isa, class Decoder, int kGroups>
void decode_chunk(const u8* __restrict chunk, PanelVectors<Isa>* __restrict operands,
                  const u8* fetch, int fetch_bytes) {
  for_each_step<Isa, Decoder>(
      chunk, fetch, fetch_bytes,
      [&](const Decoder& decoder, int slice, int quarter, int step, int row) TURNOUT_INLINE {
        typename Isa::Floats weights[kStepOperands<Isa>];
        decode_step<Isa>(decoder, step, row, weights);
        TURNOUT_UNROLL
        for (int i = 0; i < kStepOperands<Isa>; ++i)
          operands[first_operand<Isa, kGroups>(quarter, step) + i][2 * slice + row] = weights[i];
      });
}

/// Decodes a span of chunks, which stays in the first-level cache while the tokens pass by.
template <class Isa, int kGroups>
class ManyTokensLoop {
 public:
  using Decode = void (*)(const u8* chunk, PanelVectors<Isa>* operands, const u8* fetch,
                          int fetch_bytes);

  [[gnu::noinline]] static void run(const Scaling<Isa> scaling, Decode decode,
                                    const PanelProduct& product) {
    const int tokens = static_cast<int>(product.tokens.size());
    const int tiles = ceil_div(tokens, Isa::kTileTokens);
    ManyTokensLoop span;
    span.has_biases_ = scaling.has_biases;
    // The next span is fetched while the multipliers are busy, at most a line for each operand.
    // Whatever they leave is fetched while decoding.
    const int steps = kChunkOperands<Isa> * kPasses * tiles;
    span.fetch_step_ = std::min<int>(kCacheLineBytes, ceil_div(scaling.chunk_bytes, steps));
    const int left = std::max(scaling.chunk_bytes - steps * span.fetch_step_, 0);
    for (span.first_ = 0; span.first_ < product.chunks; span.first_ += kSpanChunks) {
      span.chunks_ = static_cast<int>(std::min<i64>(kSpanChunks, product.chunks - span.first_));
      const u8* chunk = product.panel + span.first_ * scaling.chunk_bytes;
      span.upcoming_ = chunk + span.chunks_ * scaling.chunk_bytes;
      for (int i = 0; i < span.chunks_; ++i, chunk += scaling.chunk_bytes, span.upcoming_ += left) {
        decode(chunk, span.operands_[i], span.upcoming_, left);
        scaling.read(chunk + scaling.code_bytes, span.scales_[i]);
      }
      for (int tile = 0, first = 0; tile < tiles; ++tile) {
        const int count = (tokens - first) / (tiles - tile);
        span.multiply(count, product.tokens.data() + first, vectors_of<Isa>(product.sums + first));
        first += count;
      }
    }
  }

 private:
  using Floats = typename Isa::Floats;
  using Scales = typename Scaling<Isa>::Scales;
  static constexpr int kSpanChunks = 16 * 1024 / sizeof(ChunkOperands<Isa>);
  static constexpr int kGroupOperands = kChunkOperands<Isa> / kGroups;
  static constexpr int kVectors = Isa::kTileVectors;
  /// Tokens are shared out evenly among the tiles, so none has fewer than this.
  static constexpr int kFewestTokens = std::min(Isa::kFewTokens + 1, (Isa::kTileTokens + 1) / 2);
  static constexpr int kPasses = 2 * kSlices<Isa> / kVectors;

  template <int kTokens = Isa::kTileTokens>
  [[gnu::always_inline]] void multiply(int count, const std::byte* const* tokens,
                                       PanelVectors<Isa>* sums) {
    if constexpr (kTokens > kFewestTokens) {
      if (count < kTokens) return multiply<kTokens - 1>(count, tokens, sums);
    }
    for (int first = 0; first < kPasses * kVectors; first += kVectors)
      multiply_tile<kTokens>(tokens, first, sums);
  }

  /// For the vectors of the panel from `first` on.
  template <int kTokens>
  [[gnu::noinline]] void multiply_tile(const std::byte* const* tokens, int first,
                                       PanelVectors<Isa>* __restrict sums) {
    Floats kept[kTokens][kVectors];
    Floats* totals[kTokens];
    TURNOUT_UNROLL
    for (int token = 0; token < kTokens; ++token) {
      totals[token] = Isa::kKeepsSums ? kept[token] : sums[token] + first;
      TURNOUT_UNROLL
      for (int v = 0; Isa::kKeepsSums && v < kVectors; ++v) kept[token][v] = sums[token][first + v];
    }
    for (int chunk = 0; chunk < chunks_; ++chunk) {
      const StagedChunk<Isa>* x[kTokens];
      TURNOUT_UNROLL
      for (int token = 0; token < kTokens; ++token)
        x[token] = &staged_chunk<Isa>(tokens[token], first_ + chunk);
      TURNOUT_KEEP_ROLLED
      for (int group = 0; group < kGroups; ++group) {
        multiply_group(chunk, group, first, x, totals);
        // Otherwise the compiler tries to keep `sums` in registers where they do not fit.
        std::atomic_signal_fence(std::memory_order_seq_cst);
      }
    }
    TURNOUT_UNROLL
    for (int token = 0; Isa::kKeepsSums && token < kTokens; ++token) {
      TURNOUT_UNROLL
      for (int v = 0; v < kVectors; ++v) sums[token][first + v] = kept[token][v];
    }
  }

  template <int kTokens>
  [[gnu::always_inline]] void multiply_group(int chunk, i64 group, int first,
                                             const StagedChunk<Isa>* const (&x)[kTokens],
                                             Floats* const (&totals)[kTokens]) {
    Partial<Isa> partial[kTokens][kVectors];
    TURNOUT_UNROLL
    for (int token = 0; token < kTokens; ++token) {
      TURNOUT_UNROLL
      for (auto& sum : partial[token]) sum = start_of<Isa>(x[token]->groups[group]);
    }
    const u8* fetch = upcoming_;
    upcoming_ += kGroupOperands * fetch_step_;
    const PanelVectors<Isa>* weights = operands_[chunk] + group * kGroupOperands;
    TURNOUT_PRAGMA(GCC unroll 8)
    for (i64 i = 0; i < kGroupOperands; ++i, fetch += fetch_step_) {
      __builtin_prefetch(fetch, 0, 2);
      TURNOUT_UNROLL
      for (int token = 0; token < kTokens; ++token) {
        const Floats value = broadcast<Isa>(x[token]->operands + group * kGroupOperands + i);
        TURNOUT_UNROLL
        for (int v = 0; v < kVectors; ++v)
          partial[token][v] = Isa::multiply_add(weights[i][first + v], value, partial[token][v]);
      }
    }
    const auto& own = scales_[chunk][group];
    if (has_biases_) {
      add_groups<true>(partial, own, group, first, x, totals);
    } else {
      add_groups<false>(partial, own, group, first, x, totals);
    }
  }

  template <bool kBiases, int kTokens>
  [[gnu::always_inline]] static void add_groups(const Partial<Isa> (&partial)[kTokens][kVectors],
                                                const Scales& own, i64 group, int first,
                                                const StagedChunk<Isa>* const (&x)[kTokens],
                                                Floats* const (&totals)[kTokens]) {
    // Otherwise the compiler does what both branches share first, and spills the results.
    std::atomic_signal_fence(std::memory_order_seq_cst);
    TURNOUT_UNROLL
    for (int token = 0; token < kTokens; ++token) {
      const StagedGroup<Isa> staged = x[token]->groups[group];
      TURNOUT_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const Floats total =
            add_group<Isa>(totals[token][v], partial[token][v], own.scales[first + v], staged);
        totals[token][v] = kBiases ? add_biases<Isa>(total, own.biases[first + v], staged) : total;
      }
    }
  }

  ChunkOperands<Isa> operands_[kSpanChunks];
  Scales scales_[kSpanChunks][kGroups];
  i64 first_;
  int chunks_;
  bool has_biases_;
  const u8* upcoming_;
  int fetch_step_;
};

template <class Isa, class Decoder, int kGroups, int kTokens = 1>
[[gnu::always_inline]] inline void run_loop(const Scaling<Isa> scaling,
                                            const PanelProduct& product) {
  if constexpr (kTokens > Isa::kFewTokens) {
    ManyTokensLoop<Isa, kGroups>::run(scaling, &decode_chunk<Isa, Decoder, kGroups>, product);
  } else if (product.tokens.size() == kTokens) {
    FewTokensLoop<Isa, Decoder, kGroups, kTokens>::run(scaling, product);
  } else {
    run_loop<Isa, Decoder, kGroups, kTokens + 1>(scaling, product);
  }
}

template <class Isa, class Decoder, int kGroups>
[[gnu::noinline]] void multiply_panel(const Scaling<Isa> scaling, const PanelProduct& product) {
  const std::size_t tokens = product.tokens.size();
  std::memset(product.sums, 0, tokens * sizeof(PanelSums));
  run_loop<Isa, Decoder, kGroups>(scaling, product);
  for (std::size_t token = 0; token < tokens; ++token)
    put_rows_in_order<Isa>(vectors_of<Isa>(product.sums)[token]);
}

}  // namespace turnout::cpu
