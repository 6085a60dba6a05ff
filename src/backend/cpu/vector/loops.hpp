// The two main loops, for any decoder and any instruction set.
//
// Vectors run along K, so every (row, token) has a vector of partial sums, whose lanes are added up
// after each span of chunks. Both loops add in the same order, and so give the same bits.
#pragma once

#include "backend/cpu/vector/decoders.hpp"
#include "backend/cpu/vector/target.hpp"

namespace turnout::cpu {

template <class Isa>
struct Shape {
  static constexpr int kLanes = sizeof(typename Isa::Floats) / sizeof(float);
  static constexpr int kSlices = kPairWords / kLanes;
  /// An operand is what one multiply-add takes: `Isa::kPacking` float vectors, packed into one.
  static constexpr int kSliceOperands = kSliceVectors / Isa::kPacking;
  static constexpr int kChunkOperands = kSlices * kSliceOperands;

  /// The tile of `Isa::kTileRows` x `kTileTokens` sums fills three quarters of the registers.
  static constexpr int kTileTokens = 3;
  /// A span of a tile's decoded rows stays in the first-level cache while the tokens pass by.
  static constexpr int kSpanBytes = 16 * 1024;
  static constexpr int kSpanOperands = kSpanBytes / (Isa::kTileRows * kLanes * 4);
  static constexpr int kSpanChunks = kSpanOperands / kChunkOperands;
};

/// Adds the lanes of `partial[i]` to `sums[i]`, for four rows.
template <class Isa, class Floats = typename Isa::Floats>
[[gnu::always_inline]] inline void add_lanes(const Floats* partial, float* sums) {
  Floats merged[] = {partial[0], partial[1], partial[2], partial[3], {}, {}, {}};
  TURNOUT_UNROLL
  for (int i = 0; i < 3; ++i) {
    merged[4 + i] = Isa::template shuffle<0, 2, 0, 2>(merged[2 * i], merged[2 * i + 1]) +
                    Isa::template shuffle<1, 3, 1, 3>(merged[2 * i], merged[2 * i + 1]);
  }
  auto total = Isa::add_quads(merged[6]);
  total += load<decltype(total), Isa>(sums);
  std::memcpy(sums, &total, sizeof total);
}

/// Reads the weights in the order of their addresses, which leaves the partial sums in the cache.
template <class Isa, class Decoder, int kTokens>
struct FewTokensLoop {
  using S = Shape<Isa>;
  using Floats = typename Isa::Floats;
  using Partial = Floats[kTokens][quant::kPanelRows];

  static constexpr int kChunkBytes = Decoder::kChunkBytes;
  static constexpr int kPairs = quant::kPanelRows / 2;
  static constexpr int kPrefetchBytes = 4096;

  [[gnu::always_inline]] static void add_pair(const Decoder& decoder, const u8* chunk, int pair,
                                              const Floats (&x)[kTokens][S::kChunkOperands],
                                              Partial& partial) {
    TURNOUT_UNROLL
    for (int slice = 0; slice < S::kSlices; ++slice) {
      const Slice<Isa> weights = decoder.decode(chunk, pair, slice);
      TURNOUT_UNROLL
      for (int i = 0; i < 2 * kTokens; ++i) {
        const int row = i / kTokens;
        const int token = i % kTokens;
        Floats sum = partial[token][2 * pair + row];
        TURNOUT_UNROLL
        for (int operand = 0; operand < S::kSliceOperands; ++operand) {
          sum = Isa::multiply_add(Isa::pack(&weights.rows[row][operand * Isa::kPacking]),
                                  x[token][slice * S::kSliceOperands + operand], sum);
        }
        partial[token][2 * pair + row] = sum;
      }
    }
  }

  static void add_span(const Decoder decoder, const PanelProduct& product, i64 first, i64 end) {
    Partial partial = {};
    for (i64 index = first; index < end; ++index) {
      Floats x[kTokens][S::kChunkOperands];
      TURNOUT_UNROLL
      for (int i = 0; i < kTokens * S::kChunkOperands; ++i) {
        const auto* staged = reinterpret_cast<const Floats*>(product.tokens[i % kTokens]);
        x[i % kTokens][i / kTokens] = staged[index * S::kChunkOperands + i / kTokens];
      }
      const u8* chunk = product.panel + index * chunk_bytes_of(decoder);
      for (int pair = 0; pair < kPairs; ++pair) {
        TURNOUT_UNROLL
        for (int line = 0; line < kChunkBytes / kPairs; line += kCacheLineBytes) {
          __builtin_prefetch(chunk + kPrefetchBytes + pair * (kChunkBytes / kPairs) + line);
        }
        add_pair(decoder, chunk, pair, x, partial);
      }
    }
    for (int token = 0; token < kTokens; ++token) {
      for (int row = 0; row < quant::kPanelRows; row += 4) {
        add_lanes<Isa>(&partial[token][row], &product.sums[token][row]);
      }
    }
  }
};

/// Multiplies decoded rows by tokens, with all partial sums in registers.
template <class Isa>
struct Tile {
  using S = Shape<Isa>;
  using Floats = typename Isa::Floats;

  Floats weights[S::kSpanOperands][Isa::kTileRows];
  int first_row;
  i64 first_operand;
  i64 operands;
  /// The weights that come next are fetched while the multipliers are busy.
  const u8* upcoming;
  i64 upcoming_step;

  template <class Decoder>
  void decode(const Decoder decoder, const u8* chunk, i64 chunks) {
    const int first_pair = first_row / 2;
    for (auto* operand = weights; chunks > 0; --chunks, chunk += chunk_bytes_of(decoder)) {
      for (int slice = 0; slice < S::kSlices; ++slice, operand += S::kSliceOperands) {
        for (int pair = 0; pair < Isa::kTileRows / 2; ++pair) {
          const Slice<Isa> decoded = decoder.decode(chunk, first_pair + pair, slice);
          TURNOUT_UNROLL
          for (int i = 0; i < 2 * S::kSliceOperands; ++i) {
            operand[i / 2][2 * pair + i % 2] =
                Isa::pack(&decoded.rows[i % 2][i / 2 * Isa::kPacking]);
          }
        }
      }
    }
  }

  template <int kTokens>
  [[gnu::always_inline]] void multiply(const std::byte* const* tokens, PanelSums* sums) {
    Floats partial[kTokens][Isa::kTileRows] = {};
    const u8* fetch = upcoming;
    for (i64 operand = 0; operand < operands; ++operand, fetch += upcoming_step) {
      __builtin_prefetch(fetch, 0, 2);
      TURNOUT_UNROLL
      for (int row = 0; row < Isa::kTileRows; ++row) {
        TURNOUT_UNROLL
        for (int token = 0; token < kTokens; ++token) {
          const Floats x = reinterpret_cast<const Floats*>(tokens[token])[first_operand + operand];
          partial[token][row] = Isa::multiply_add(weights[operand][row], x, partial[token][row]);
        }
      }
    }
    upcoming = fetch;
    TURNOUT_UNROLL
    for (int token = 0; token < kTokens; ++token) {
      TURNOUT_UNROLL
      for (int row = 0; row < Isa::kTileRows; row += 4) {
        add_lanes<Isa>(&partial[token][row], &sums[token][first_row + row]);
      }
    }
  }

  [[gnu::noinline]] void multiply(const PanelProduct& product) {
    static_assert(S::kTileTokens == 3);
    const std::byte* const* tokens = product.tokens.data();
    PanelSums* sums = product.sums;
    std::size_t left = product.tokens.size();
    for (; left >= 3; left -= 3, tokens += 3, sums += 3) multiply<3>(tokens, sums);
    if (left == 2) multiply<2>(tokens, sums);
    if (left == 1) multiply<1>(tokens, sums);
  }
};

/// Decodes a few rows at a time, and uses them for every token.
template <class Isa, class Decoder>
struct ManyTokensLoop {
  using S = Shape<Isa>;

  static void add_span(const Decoder decoder, const PanelProduct& product, i64 first, i64 end) {
    const i64 passes = ceil_div(static_cast<i64>(product.tokens.size()), S::kTileTokens) *
                       (quant::kPanelRows / Isa::kTileRows);
    Tile<Isa> tile;
    tile.first_operand = first * S::kChunkOperands;
    tile.operands = (end - first) * S::kChunkOperands;
    tile.upcoming = product.panel + end * chunk_bytes_of(decoder);
    tile.upcoming_step =
        std::min<i64>(kCacheLineBytes, ceil_div(Decoder::kChunkBytes, passes * S::kChunkOperands));
    for (int row = 0; row < quant::kPanelRows; row += Isa::kTileRows) {
      tile.first_row = row;
      tile.decode(decoder, product.panel + first * chunk_bytes_of(decoder), end - first);
      tile.multiply(product);
    }
  }
};

template <class Isa, class Decoder>
[[gnu::noinline]] void multiply_panel(const Decoder decoder, const PanelProduct& product) {
  auto* add_span = &ManyTokensLoop<Isa, Decoder>::add_span;
  if (product.tokens.size() == 1) add_span = &FewTokensLoop<Isa, Decoder, 1>::add_span;
  if (product.tokens.size() == 2) add_span = &FewTokensLoop<Isa, Decoder, 2>::add_span;
  std::memset(product.sums, 0, product.tokens.size() * sizeof(PanelSums));
  for (i64 first = 0; first < product.chunks; first += Shape<Isa>::kSpanChunks) {
    add_span(decoder, product, first, std::min(first + Shape<Isa>::kSpanChunks, product.chunks));
  }
}

}  // namespace turnout::cpu
