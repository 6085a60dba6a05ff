// What the host passes to the two kernels of a fused layer, and the shared memory that they take.
#pragma once

#include "backend/common/epilogues.hpp"
#include "backend/cuda/kernels/moe/params.cuh"
#include "backend/cuda/kernels/tiling.hpp"
#include "base/integers.hpp"

namespace turnout::kernels {

/// A block has this many workers. Each is a warpgroup of consumers, a producer warp and a ring.
inline constexpr int kWorkers = 4;
inline constexpr int kFusedConsumers = kWorkers * kGroupThreads;
inline constexpr int kFusedThreads = kFusedConsumers + kWorkers * kWarpThreads;
inline constexpr int kMaxFusedTokens = kFusedConsumers / kWarpThreads;
inline constexpr int kMaxFusedSlots = 256;
/// More logits do not fit the registers of a warp.
inline constexpr int kMaxFusedExperts = 512;
inline constexpr int kMaxFusedColumns = 1 << 15;
inline constexpr int kMaxFusedBlocks = 192;
inline constexpr int kLogitThreads = 256;
// A block of logits has these rows, by up to so many pairs of tokens.
inline constexpr int kLogitRows = 4;
inline constexpr int kMaxLogitPairs = 4;

/// The launch bound that gives a thread 72 registers, so that a block of each kernel fits an SM.
inline constexpr int kFusedBound = 896;

/// The logits read x in whole steps, and `Divisor` is exact up to that width.
constexpr bool is_fused_width(i64 hidden) {
  return hidden % quant::kStepColumns == 0 && hidden <= kMaxFusedColumns;
}

/// What memory that blocks exchange holds until it is written. As a float it is a NaN that no
/// result has.
inline constexpr u32 kUnwritten = ~0U;

/// Divides in two instructions, where a GPU takes twenty. The dividend times the divisor must be
/// under 2^32.
class Divisor {
 public:
  Divisor() = default;
  explicit constexpr Divisor(u32 value) : value_(value), factor_(~0U / value) {}

  [[nodiscard]] constexpr u32 value() const { return value_; }
  [[nodiscard]] constexpr u32 divide(u32 dividend) const {
    return static_cast<u32>((u64{dividend} * factor_ + factor_) >> 32);
  }

 private:
  u32 value_ = 0;
  u32 factor_ = 0;
};

/// All of it starts as `kUnwritten`, so the counters start at -1.
struct Claims {
  u32 last_started;
  u32 last_tried;
  alignas(128) u32 taken[kMaxFusedBlocks];
};

/// One of the layer's two products.
struct FusedProduct {
  Divisor chunks = {};  ///< Of a panel.
  Divisor panels = {};  ///< Of an expert.
  // The routed experts', and then a shared expert's.
  const u8* weights[2] = {};
  const float* row_scales[2] = {};
  const float* bias = nullptr;
  // Offsets in `FusedParams::parts`.
  /// The partial sums that start at a panel's first chunk: [sorted row][padded weight row].
  u32 heads = 0;
  /// Those that start further on, as only a worker's first can: [worker][group_tokens][64].
  u32 tails = 0;
};

struct FusedParams {
  FusedProduct first;
  FusedProduct down;
  Divisor workers;  ///< Of the grid.
  Claims* claims = nullptr;
  float* parts = nullptr;
  u32 group_tokens = 0;  ///< The most that a group can have.
  u32 activation_bytes = 0;
  u32 stages = 0;
  u32 stages_in_flight = 0;
  u32 activated = 0;  ///< Where in `parts` the hidden activations are, if blocks exchange them.
  Divisor blocks;
  u32 experts = 0;  ///< Those that groups can have.
  /// Those of a shared expert that is unlike the others, and so has had kernels of its own.
  const u16* shared_results = nullptr;
  u32 shared_stride = 0;
  u32 block_outputs = 0;  ///< In fours.
  Divisor token_outputs;  ///< In fours.
  const u8* x = nullptr;
  u32 x_stride_bytes = 0;
  u32 hidden = 0;
  u16* out = nullptr;
  i64 out_stride = 0;
  backend::Clamp clamp;
  /// With a router, `given` alone is set. Otherwise, `sort` has the caller's ids and weights.
  GivenSortParams routing;
};

struct LogitsParams {
  const u8* weight = nullptr;
  const float* row_scales = nullptr;
  const float* bias = nullptr;
  u32 chunks = 0;
  u32 rows = 0;
  u32 logit_blocks = 0;  ///< The others clear memory.
  Divisor row_blocks = {};
  bool borrowed_weight = false;
  const u8* x = nullptr;
  u32 x_stride_bytes = 0;
  u32 hidden = 0;
  u32 tokens = 0;
  float* logits = nullptr;
  u32 logits_stride = 0;
  void* cleared = nullptr;
  u32 cleared_pieces = 0;  ///< Of 16 bytes.
};

/// Up to eight tokens that chose one expert, which are consecutive sorted rows.
struct alignas(8) Group {
  u16 expert;
  u16 first_row;
  u16 tokens;
};

/// A group, with a sorted row or a token of it.
struct alignas(4) IndexPair {
  u16 group;
  u16 index;
};

struct GroupTable {
  int ids[kMaxFusedSlots];  ///< Negative if the slot is skipped.
  float weights[kMaxFusedSlots];
  u32 choosers[kFusedThreads];      ///< A bit for each token.
  IndexPair starts[kFusedThreads];  ///< Each expert's first group and sorted row.
  Group groups[kMaxFusedSlots];
  IndexPair slot_rows[kMaxFusedSlots];
  IndexPair row_tokens[kMaxFusedSlots];
  float row_factors[kMaxFusedSlots];
  u32 warp_totals[kWarpThreads];
  u32 group_count;
  u32 row_count;
  Shortlist shortlists[kMaxFusedTokens];
};

/// What a stage has after its chunks.
struct StageTail {
  float row_scales[quant::kPanelRows];
  float bias[quant::kPanelRows];
  u64 full;
  u64 empty;
};

inline constexpr int kStageAlignment = 128;

constexpr int fused_stage_bytes(int weight_bytes) {
  return round_up(weight_bytes + static_cast<int>(sizeof(StageTail)), kStageAlignment);
}

/// A row of activations is padded, so that ldmatrix finds eight of them in different banks.
constexpr u32 activation_row_bytes(u32 chunks) { return chunks * kTokenChunkBytes + 16; }

/// Beside the pool that holds the activations and the rings.
inline constexpr int kFusedTableBytes = 19 * 1024;
inline constexpr int kLogitSharedBytes =
    2 * kMaxLogitPairs * kLogitRows * quant::kChunkSteps * kLogitThreads / kWarpThreads * 4;

}  // namespace turnout::kernels
