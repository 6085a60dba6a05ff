// AMX's eight registers, which each hold 16 rows of 64 bytes, and the loop over them.
#pragma once

#include "backend/cpu/vector/slab_copy.hpp"
#include "backend/cpu/vector/target.hpp"

namespace turnout::cpu {

/// Holds the sums of 32 tokens by two vectors of a panel's rows. `Isa` has 16 lanes of bfloat16
/// pairs or of signed bytes.
///
/// The instructions are written out, since GCC's intrinsics neither take a constant for a register
/// nor say which memory they touch.
template <class Isa>
class Amx {
 public:
  static constexpr int kRows = 16;

  Amx() {
    alignas(kCacheLineBytes) static constexpr auto kShapes = table_of<ByteTable>([](u32 byte) {
      // The palette, then each register's bytes in a row, and its rows.
      if (byte >= 16 && byte < 32) return byte % 2 == 0 ? kCacheLineBytes : 0;
      if (byte >= 48 && byte < 56) return kRows;
      return byte == 0 ? 1 : 0;
    });
    asm volatile("ldtilecfg %0" : : "m"(kShapes));
  }
  /// Otherwise the system would save the registers on each switch of threads.
  ~Amx() { asm volatile("tilerelease"); }
  Amx(const Amx&) = delete;
  Amx& operator=(const Amx&) = delete;

  /// Adds to `sums`, or to zero if that is null. It rounds `tokens` up to 16 or 32.
  template <bool kStream>
  [[gnu::always_inline]] static void multiply(const TokenLines<Isa>* x, const Span<Isa>& span,
                                              int vector, int tokens, const PanelVectors<Isa>* sums,
                                              Fetcher<Isa>& fetcher) {
    // Registers 0 to 3 hold sums, 4 and 5 activations, and 6 and 7 weights.
    start<0>(sums, 0, vector);
    start<1>(sums, 0, vector + 1);
    if (tokens > kRows) {
      start<2>(sums, kRows, vector);
      start<3>(sums, kRows, vector + 1);
    }
    Fetcher<Isa> own = fetcher;
    const auto* const expanded = span.weights;
    for (unsigned line = 0, end = kChunkLines<Isa> * span.chunks; line < end; ++line) {
      const auto* weights =
          expanded[line / kChunkLines<Isa>][vector] + line % kChunkLines<Isa> * kRows;
      own.fetch();
      load<4, kStream>(x[line], kCacheLineBytes);
      load<6>(weights, kCacheLineBytes);
      multiply_add<0, 4, 6>();
      load<7>(weights + kChunkOperands<Isa>, kCacheLineBytes);
      multiply_add<1, 4, 7>();
      if (tokens > kRows) {
        load<5, kStream>(x[line] + kRows, kCacheLineBytes);
        multiply_add<2, 5, 6>();
        multiply_add<3, 5, 7>();
      }
    }
    fetcher = own;
  }

  /// Each token's two vectors are `stride` vectors after those of the one before.
  [[gnu::always_inline]] static void store_sums(typename Isa::Floats* sums, i64 stride,
                                                int tokens) {
    store<0>(sums, stride * kCacheLineBytes);
    store<1>(sums + 1, stride * kCacheLineBytes);
    if (tokens > kRows) {
      store<2>(sums + kRows * stride, stride * kCacheLineBytes);
      store<3>(sums + kRows * stride + 1, stride * kCacheLineBytes);
    }
  }

 private:
  template <int kTile>
  [[gnu::always_inline]] static void start(const PanelVectors<Isa>* sums, int token, int vector) {
    if (sums != nullptr) return load<kTile>(sums[token] + vector, sizeof *sums);
    asm volatile("tilezero %%tmm%c0" : : "i"(kTile));
  }

  /// What streams is the first to leave the first-level cache.
  template <int kTile, bool kStream = false>
  [[gnu::always_inline]] static void load(const void* rows, i64 stride) {
    if constexpr (kStream) {
      asm volatile("tileloaddt1 (%1,%2), %%tmm%c0"
                   :
                   : "i"(kTile), "r"(rows), "r"(stride)
                   : "memory");
    } else {
      asm volatile("tileloadd (%1,%2), %%tmm%c0" : : "i"(kTile), "r"(rows), "r"(stride) : "memory");
    }
  }

  template <int kTile>
  [[gnu::always_inline]] static void store(void* rows, i64 stride) {
    asm volatile("tilestored %%tmm%c0, (%1,%2)" : : "i"(kTile), "r"(rows), "r"(stride) : "memory");
  }

  template <int kSums, int kX, int kWeights>
  [[gnu::always_inline]] static void multiply_add() {
    if constexpr (Isa::kPacking == 2) {
      asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(kSums), "i"(kX), "i"(kWeights));
    } else {
      asm volatile("tdpbssd %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(kSums), "i"(kX), "i"(kWeights));
    }
  }
};

}  // namespace turnout::cpu
