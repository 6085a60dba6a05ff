// The main loop for many tokens whose bits may depend on their batch.
//
// It multiplies each code by its scale once, as it decodes it, which leaves a plain product for the
// tiles. It takes a slab of the activations' columns at a time, which stays in the second-level
// cache for several panels, and a span of each panel, which stays in the first.
#pragma once

#include "backend/cpu/vector/loops.hpp"
#include "backend/cpu/vector/target.hpp"

namespace turnout::cpu {

/// For each vector of a panel's rows, its operands.
template <class Isa>
using ExpandedChunk = typename Isa::Floats[2 * kSlices<Isa>][kChunkOperands<Isa>];

inline constexpr int kLineOperands = kCacheLineBytes / sizeof(u32);

/// Spreads the prefetches of the next span over the work on this one.
template <class Isa>
struct Fetcher {
  const u8* next;
  int step;  ///< At most a line.

  [[gnu::always_inline]] void fetch() {
    __builtin_prefetch(next, 0, 2);
    next += step;
  }
};

/// Each byte becomes the high byte of (byte x factor + term), in 16 bits that wrap around.
template <class Isa, class Words = typename Isa::Words>
[[gnu::always_inline]] inline Words rescale_bytes(Words bytes, Words factors, Words terms) {
  using Shorts = typename Isa::Shorts;
  const Shorts low = (Shorts(bytes) & 0xff) * Shorts(factors) + Shorts(terms);
  const Shorts high = (Shorts(bytes) >> 8) * Shorts(factors) + Shorts(terms);
  return select<Isa>(0x00ff00ffU, Words(low >> 8), Words(high));
}

/// The lowest bytes of four values, side by side in each lane.
template <class Isa, class Words = typename Isa::Words>
[[gnu::always_inline]] inline Words low_bytes(const typename Isa::Floats (&values)[4]) {
  const Words low = select<Isa>(0xffU, Words(values[0]), Words(values[1]) << 8);
  const Words high = select<Isa>(0xffU, Words(values[2]), Words(values[3]) << 8);
  return select<Isa>(0xffffU, low, high << 16);
}

/// A row's weights in one step of a quarter. For codes that are bytes, `scales` and `biases` hold
/// the bits of the factors and the terms of `rescale_bytes`. Other codes become bytes by a bias
/// that leaves them whole.
template <class Isa, class Decoder, class Floats = typename Isa::Floats>
[[gnu::always_inline]] inline void expand_step(const Decoder& decoder, int step, int row,
                                               Floats scales, Floats biases,
                                               Floats (&operands)[kStepOperands<Isa>]) {
  using Words = typename Isa::Words;
  if constexpr (Decoder::kBits > 8) {
    decode_step<Isa>(decoder, step, row, operands);
  } else if constexpr (Isa::kPacking == 4 && kHasBytes<Decoder>) {
    operands[0] =
        Floats(rescale_bytes<Isa>(decoder.bytes(step, row), Words(scales), Words(biases)));
  } else {
    Floats values[4];
    decoder.floats(step, row, values);
    decoder.floats(step, row + 2, values + 2);
    TURNOUT_UNROLL
    for (Floats& value : values) value = Isa::Unpacked::multiply_add(value, scales, biases);
    TURNOUT_UNROLL
    for (int i = 0; i < kStepOperands<Isa>; ++i) {
      const Floats* own = values + i * Isa::kPacking;
      if constexpr (Isa::kPacking == 1) {
        operands[i] = *own;
      } else if constexpr (Isa::kPacking == 4) {
        operands[i] = Floats(low_bytes<Isa>(values));
      } else if constexpr (requires { Decoder::kScalesExactly; }) {
        operands[i] = Floats(select<Isa>(0xffffU, Words(own[0]) >> 16, Words(own[1])));
      } else {
        operands[i] = Isa::round_to_pairs(own[0], own[1]);
      }
    }
  }
}

/// Also prefetches `fetch_bytes` from `fetch` on.
template <class Isa, class Decoder, int kGroups>
void expand_chunk(const u8* __restrict chunk,
                  const GroupScales<typename Isa::Unpacked>* __restrict groups,
                  ExpandedChunk<Isa>* __restrict expanded, const u8* fetch, int fetch_bytes) {
  for_each_step<Isa, Decoder>(
      chunk, fetch, fetch_bytes,
      [&](const Decoder& decoder, int slice, int quarter, int step, int row) TURNOUT_INLINE {
        const auto& group = groups[step * kGroups / quant::kChunkSteps];
        const int vector = 2 * slice + row;
        typename Isa::Floats operands[kStepOperands<Isa>];
        expand_step<Isa>(decoder, step, row, group.scales[vector], group.biases[vector], operands);
        auto* first = (*expanded)[0] + 2 * slice * kChunkOperands<Isa> +
                      first_operand<Isa, kGroups>(quarter, 0);
        TURNOUT_UNROLL
        for (int i = 0; i < kStepOperands<Isa>; ++i)
          first[row * kChunkOperands<Isa> + first_operand<Isa, kGroups>(0, step) + i] = operands[i];
      });
}

/// Expanded chunks of a panel, and the sums that their product adds to. The first overwrites them.
template <class Isa>
struct Span {
  const ExpandedChunk<Isa>* weights;
  i64 first_chunk;
  int chunks;
  PanelVectors<Isa>* sums;
};

/// Multiplies spans in vector registers. Other classes of tiles have the same public members, and
/// may have `start_slab(begin, end)`. Those for bytes have `rescale(codes, scales, chunks)`.
template <class Isa>
class VectorTiles {
 public:
  static constexpr int kFewestTokens = 64;
  static constexpr int kSpanChunks = 32 * 1024 / sizeof(ExpandedChunk<Isa>);
  static constexpr int kSlabChunks = 4 * kSpanChunks;

  VectorTiles(const Scaling<Isa>& scaling, const BlockProduct& product)
      : tokens_(product.tokens),
        tiles_(ceil_div(static_cast<int>(tokens_.size()), kTokens)),
        chunk_words_(product.in_place ? kChunkOperands<Isa>
                                      : sizeof(StagedChunk<Isa>) / sizeof(u32)) {
    const auto& columns = scaling.groups == 4 ? kStagedColumns<Isa, 4> : kStagedColumns<Isa, 2>;
    for (int i = 0; i < kChunkOperands<Isa>; ++i)
      places_[i] = product.in_place ? columns[i * Isa::kPacking] / Isa::kPacking : i;
  }

  /// How often `multiply` calls its fetcher for each chunk.
  [[nodiscard]] int chunk_fetches() const {
    return tiles_ * (2 * kSlices<Isa> / kVectors) * (kChunkOperands<Isa> / kLineOperands);
  }

  void multiply(const Span<Isa>& span, Fetcher<Isa>& fetcher) const {
    const int tokens = static_cast<int>(tokens_.size());
    for (int tile = 0, first = 0; tile < tiles_; ++tile) {
      // Tokens are shared out evenly, so a tile lacks one at most.
      const int count = (tokens - first) / (tiles_ - tile);
      for (int vector = 0; vector < 2 * kSlices<Isa>; vector += kVectors) {
        if (count == kTokens) {
          multiply_tile<kTokens>(span, first, vector, fetcher);
        } else {
          multiply_tile<kTokens - 1>(span, first, vector, fetcher);
        }
      }
      first += count;
    }
  }

 private:
  using Floats = typename Isa::Floats;
  static constexpr int kTokens = Isa::kTileTokens;
  static constexpr int kVectors = Isa::kTileVectors;
  static_assert(kFewestTokens >= (kTokens - 1) * (kTokens - 1));

  [[nodiscard]] const u32* words_of(std::size_t token, i64 chunk) const {
    return reinterpret_cast<const u32*>(tokens_[token]) + chunk * chunk_words_;
  }

  template <int kCount>
  [[gnu::noinline]] void multiply_tile(const Span<Isa> span, int first, int vector,
                                       Fetcher<Isa>& fetcher) const {
    Floats sums[kCount][kVectors];
    const u32* x[kCount];
    TURNOUT_UNROLL
    for (int token = 0; token < kCount; ++token) {
      x[token] = words_of(first + token, span.first_chunk);
      const u32* later = words_of(std::min<std::size_t>(first + kCount + token, tokens_.size() - 1),
                                  span.first_chunk);
      __builtin_prefetch(later);
      __builtin_prefetch(later + kLineOperands);
      TURNOUT_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        sums[token][v] = Floats{};
        __builtin_prefetch(span.sums[first + token] + vector + v);
      }
    }
    Fetcher<Isa> own = fetcher;
    for (i64 chunk = 0; chunk < span.chunks; ++chunk) {
      TURNOUT_KEEP_ROLLED
      for (i64 line = 0; line < kChunkOperands<Isa>; line += kLineOperands) {
        own.fetch();
        const i64 start = chunk * chunk_words_;
        TURNOUT_UNROLL
        for (const u32* operands : x)
          __builtin_prefetch(operands + start + line + 2 * kLineOperands);
        const Floats* weights = span.weights[chunk][vector] + line;
        TURNOUT_KEEP_ROLLED
        for (i64 i = line; i < line + kLineOperands; ++i, ++weights) {
          const i64 place = start + places_[i];
          TURNOUT_UNROLL
          for (int token = 0; token < kCount; ++token) {
            const Floats value = broadcast<Isa>(x[token] + place);
            TURNOUT_UNROLL
            for (int v = 0; v < kVectors; ++v) {
              sums[token][v] =
                  Isa::multiply_add(weights[v * kChunkOperands<Isa>], value, sums[token][v]);
            }
          }
        }
      }
    }
    fetcher = own;
    TURNOUT_UNROLL
    for (int token = 0; token < kCount; ++token) {
      TURNOUT_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        Floats& total = span.sums[first + token][vector + v];
        total = span.first_chunk > 0 ? total + sums[token][v] : sums[token][v];
      }
    }
  }

  std::span<const std::byte* const> tokens_;
  int tiles_;
  i64 chunk_words_;
  i64 places_[kChunkOperands<Isa>];  ///< Where each operand is in a token's chunk.
};

template <class Isa>
using ChunkScales = typename Scaling<Isa>::Scales[quant::kChunkSteps];
template <class Isa>
using Expand = void (*)(const u8* chunk, const typename Scaling<Isa>::Scales* groups,
                        ExpandedChunk<Isa>* expanded, const u8* fetch, int fetch_bytes);

template <class Isa, class Tiles>
[[gnu::noinline]] void run_expanded(const Scaling<Isa> scaling, Expand<Isa> expand,
                                    const BlockProduct& product) {
  static_assert(Tiles::kSpanChunks * sizeof(ExpandedChunk<Isa>) <= sizeof(BlockMemory::weights));
  static_assert(Tiles::kSlabChunks % Tiles::kSpanChunks == 0);
  Tiles tiles(scaling, product);
  // Tiles that round weights to bytes need all the scales of a span at once.
  constexpr int kScaledChunks = Isa::kPacking == 4 ? Tiles::kSpanChunks : 1;
  ChunkScales<Isa> scales[kScaledChunks];
  // The biases stay zero unless the encoding has them.
  if constexpr (Isa::kPacking < 4) std::memset(scales, 0, sizeof scales);
  auto* const expanded = reinterpret_cast<ExpandedChunk<Isa>*>(product.memory->weights);
  const i64 bytes = scaling.chunk_bytes;
  // The multipliers fetch what they can of the next span. The rest is fetched while expanding.
  const int fetches = tiles.chunk_fetches();
  const int step = std::min(kCacheLineBytes, ceil_div(scaling.chunk_bytes, fetches));
  const int left = std::max(scaling.chunk_bytes - fetches * step, 0);
  for (i64 slab = 0; slab < product.chunks; slab += Tiles::kSlabChunks) {
    const i64 end = std::min(slab + Tiles::kSlabChunks, product.chunks);
    if constexpr (requires { tiles.start_slab(slab, end); }) tiles.start_slab(slab, end);
    for (std::size_t panel = 0; panel < product.panels.size(); ++panel) {
      auto* const sums = vectors_of<Isa>(product.memory->sums[panel]);
      const u8* const next_panel = panel + 1 < product.panels.size()
                                       ? product.panels[panel + 1] + slab * bytes
                                       : product.panels[0] + end * bytes;
      for (i64 first = slab; first < end; first += Tiles::kSpanChunks) {
        const int chunks = static_cast<int>(std::min<i64>(Tiles::kSpanChunks, end - first));
        const u8* const codes = product.panels[panel] + first * bytes;
        Fetcher<Isa> fetcher = {first + chunks < end ? codes + chunks * bytes : next_panel, step};
        for (int i = 0; i < chunks; ++i, fetcher.next += left) {
          if (i % kScaledChunks == 0) {
            for (int j = 0; j < std::min(kScaledChunks, chunks); ++j)
              scaling.read(codes + (i + j) * bytes + scaling.code_bytes, scales[j]);
            if constexpr (Isa::kPacking == 4) tiles.rescale(codes, scales, chunks);
          }
          expand(codes + i * bytes, scales[i % kScaledChunks], expanded + i, fetcher.next, left);
        }
        tiles.multiply({expanded, first, chunks, sums}, fetcher);
      }
      for (std::size_t token = 0; end == product.chunks && token < product.tokens.size(); ++token)
        put_rows_in_order<Isa>(sums[token]);
    }
  }
}

}  // namespace turnout::cpu
