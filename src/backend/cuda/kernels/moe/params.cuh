// What the host passes to the kernels around an MoE layer's GEMMs.
#pragma once

#include "backend/common/gating.hpp"
#include "backend/cuda/kernels/gemm/params.cuh"
#include "base/any_type.hpp"
#include "base/integers.hpp"

namespace turnout::kernels {

// A slot is one of a token's top_k choices. A shared expert takes one more, after them.

inline constexpr int kSelectThreads = 128;
inline constexpr int kSortThreads = 512;
inline constexpr int kCombineThreads = 128;
/// The columns that a thread of the combine kernel owns: one 16-byte access.
inline constexpr int kCombineColumns = 8;

struct SelectParams {
  const float* logits = nullptr;
  i64 logits_stride = 0;
  int parts = 1;
  int part_logits = 0;  ///< One more than the experts, if the shared one has a gate.
  int experts = 0;
  int tokens = 0;
  int top_k = 0;
  int token_slots = 0;
  backend::Gating gating;
  int* ids = nullptr;
  float* weights = nullptr;
};

/// A warp's shared memory for `rank_best`.
struct alignas(16) Shortlist {
  u32 lane_bests[32];
  u64 entries[32];
  u32 length;
};

/// The sorted rows, cut into tiles for one GEMM.
struct TileCut {
  int tokens = 0;  ///< 0 if there are none.
  int token_step = 0;
  int* count = nullptr;
  TokenTile* tiles = nullptr;
};

/// For many slots the sort is launched twice. In the first launch each block only counts its own.
struct BlockCounts {
  int* counts = nullptr;  ///< [block][expert], or null if every block counts all the slots.
  bool ready = false;
};

struct SortParams {
  const void* ids = nullptr;
  bool wide_ids = false;  ///< int64 rather than int32.
  int slots = 0;
  int block_slots = 0;
  int token_slots = 0;
  int experts = 0;
  int tile_tokens = 0;
  int token_step = 0;
  SortedSlots sorted = {};
  TileCut second = {};       ///< For a GEMM that takes the same rows with another tile N.
  int* positions = nullptr;  ///< Each slot's sorted row, or -1 if it is skipped.
  /// If it is not negative, a skipped slot has this row plus its token's number instead.
  int spare_row = -1;
  // For `sorted.factors`: the weights of each token's first `factored_slots`. The rest are 1.
  AnyFloats weights = {};
  int factored_slots = 0;
  u64* totals = nullptr;  ///< If it is not null, each expert's rows are added to it.
  BlockCounts blocks = {};
};

struct GivenSortParams {
  SortParams sort;
  /// The routed experts and a token's slots. With a shared expert, also the logits of its gate, if
  /// it has one, and where every slot's weight goes.
  SelectParams given;
  const int* expert_map = nullptr;
  u32 global_experts = 0;
};

struct ReceivedSortParams {
  SortParams sort;
  const int* rows = nullptr;
};

struct SelectAndSortParams {
  SelectParams select;
  SortParams sort;
};

/// Tiles are told apart by their fragments, up to this many.
inline constexpr int kTileSizes = 32;
/// For each of the two cuts, and each size from the largest.
using TileCursors = int[2][kTileSizes];

template <int kMaxExperts>
struct SortShared {
  int counts[kMaxExperts];
  int cursors[kMaxExperts];
  int warp_totals[kSortThreads / 32];
  TileCursors tile_cursors;
  int ids[kSortThreads];  ///< Holds a small batch's ids, in a block that also selects.
};

constexpr int sort_shared_bytes(int max_experts) {
  return 4 * (2 * max_experts + kSortThreads / 32 + 2 * kTileSizes + kSortThreads);
}

struct PermuteParams {
  const u16* x = nullptr;
  i64 x_stride = 0;
  const int* positions = nullptr;
  int tokens = 0;
  int token_slots = 0;
  u16* rows = nullptr;
  int row_pieces = 0;  ///< A row is whole 16-byte pieces.
};

struct CombineParams {
  const u16* rows = nullptr;  ///< Sorted bfloat16 rows, padded to whole 16-byte pieces.
  int row_pieces = 0;
  const int* positions = nullptr;
  AnyFloats weights;
  int factored_slots = 0;  ///< How many of a token's weights have gone into the experts' inputs.
  int tokens = 0;
  u16* out = nullptr;
  i64 out_stride = 0;
  int width = 0;
  /// For the kernel that takes its count from there. `tokens` then only sizes the grid.
  const int* counted_tokens = nullptr;
};

}  // namespace turnout::kernels
