// What the host passes to a GEMM kernel.
#pragma once

#include "backend/common/epilogues.hpp"
#include "backend/common/gating.hpp"
#include "backend/cuda/kernels/tiling.hpp"
#include "base/any_type.hpp"
#include "base/integers.hpp"
#include "quant/layout.hpp"

namespace turnout::kernels {

/// Consecutive output rows that one expert computes in one pass over its weights.
struct alignas(16) TokenTile {
  int expert;
  int first;
  int tokens;
};

/// The slots of an MoE batch in order of expert, as the sort leaves them.
struct SortedSlots {
  int* tile_count = nullptr;
  TokenTile* tiles = nullptr;  ///< The largest first.
  int* sources = nullptr;      ///< The token that each sorted row reads.
  int* slots = nullptr;        ///< The slot of each sorted row, where that is needed.
  float* factors = nullptr;    ///< Optional: a factor on each sorted row's input.
  int* row_count = nullptr;    ///< The slots that were not skipped.
};

/// Weight rows, and where their results go.
struct GemmTarget {
  const u8* weight = nullptr;
  const float* row_scales = nullptr;
  int panels = 0;        ///< Of one expert.
  int first_place = 0;   ///< Its first panel's slot, numbered across all row blocks.
  int skipped_rows = 0;  ///< Of its first panel.
  int out_width = 0;
  void* out = nullptr;
  i64 out_stride = 0;
};

/// Consecutive things, dealt out on the host, since a GPU is slow to divide.
struct EvenShares {
  u32 each = 0;
  u32 larger = 0;  ///< The first shares, which have one more.

  static constexpr EvenShares of(u32 total, u32 shares) { return {total / shares, total % shares}; }
  [[nodiscard]] constexpr u32 first(u32 share) const {
    return share * each + (share < larger ? share : larger);
  }
  [[nodiscard]] constexpr u32 count(u32 share) const { return each + (share < larger ? 1 : 0); }
};

struct GemmParams {
  /// For TMA: x as [chunk][token][64 columns].
  alignas(128) u8 x_map[128];
  /// For weights that are not packed, on a GPU with TMA: [matrix][line][element].
  alignas(128) u8 weight_map[128];

  int chunks = 0;
  int row_blocks = 0;   ///< Blocks of panels that cover the targets.
  int rank_chunks = 0;  ///< The share of K for each block of a cluster.

  /// Whether the previous kernel may be writing the weights. Only dense rows can follow a kernel of
  /// the caller's.
  bool borrowed_weights = false;
  /// Whether its rows fit one tile, on average. Weights are then mostly read once.
  bool one_tile_a_matrix = false;
  /// Whether an expert's tiles go in their own order, since a wave of blocks covers a band anyway.
  bool without_bands = false;
  /// From a block's work tile to its next. A split-K block reuses its ring for partial
  /// accumulators, so its stride passes any last tile. Without the loop, ptxas schedules the main
  /// loop worse.
  u32 tile_stride = 0;
  EvenShares items;  ///< Of a GEMV.

  const u8* x = nullptr;
  u32 x_stride_bytes = 0;
  int columns = 0;
  int tokens = 0;      ///< Dense rows only.
  DenseCut cut;        ///< The same.
  SortedSlots sorted;  ///< Grouped rows only.

  AnyFloats bias;
  backend::Clamp clamp;
  int shared_expert = 0;  ///< The expert id that selects the second target.
  /// Only an epilogue that splits, or that has a shared expert, reads beyond the first.
  GemmTarget targets[backend::kMaxTargets];

  // For weights that are not packed: the bytes between matrices, and between their lines.
  i64 matrix_stride_bytes = 0;
  u32 line_stride_bytes = 0;

  const float* token_scales = nullptr;  ///< For each row of 8-bit activations.
};

}  // namespace turnout::kernels
