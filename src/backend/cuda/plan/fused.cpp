#include "backend/cuda/plan/fused.hpp"

#include <algorithm>

#include "backend/cuda/kernels/fused/params.cuh"

namespace turnout::plan {
namespace {

i64 expert_chunks(const quant::PackedWeight& weight) {
  return weight.layout.panels() * weight.layout.chunks();
}

i64 most_groups(const backend::ExpertsOp& op, i64 tokens) {
  const i64 slots = tokens * op.token_slots();
  const i64 experts = op.experts.grouped();
  // An expert has a second group only for its ninth token.
  const i64 seconds =
      tokens > kernels::kFragmentTokens ? slots / (kernels::kFragmentTokens + 1) : 0;
  return std::min(slots, experts + std::min(experts, seconds));
}

/// x, or the hidden activations of all the groups that a block's runs can touch.
i64 activation_bytes(const backend::ExpertsOp& op, i64 tokens, int blocks) {
  const backend::PackedExperts& experts = op.experts;
  const i64 each = expert_chunks(experts.down);
  const i64 run = ceil_div(most_groups(op, tokens) * each, blocks * kernels::kWorkers);
  const i64 groups = ceil_div(run * kernels::kWorkers - 1, each) + 1;
  const i64 rows =
      std::min(groups * std::min<i64>(tokens, kernels::kFragmentTokens), tokens * op.token_slots());
  const auto row_bytes = [](const quant::PackedWeight& weight) {
    return kernels::activation_row_bytes(static_cast<u32>(weight.layout.chunks()));
  };
  return round_up(std::max(tokens * row_bytes(experts.first), rows * row_bytes(experts.down)),
                  kernels::kStageAlignment);
}

}  // namespace

int most_fused_blocks(const backend::ExpertsOp& op, i64 tokens, const Numerics& numerics) {
  constexpr i64 kShortestRun = 4;
  constexpr i64 kMostChunks = 1 << 21;  // For kernels::Divisor.
  const backend::PackedExperts& experts = op.experts;
  // A router makes no difference here, so that given ids give the same bits as its own choice.
  if (numerics.batch_invariant || !op.local() || tokens > kernels::kMaxFusedTokens ||
      !kernels::is_fused_width(experts.hidden()) ||
      tokens * op.token_slots() > kernels::kMaxFusedSlots ||
      experts.count() > kernels::kMaxFusedExperts ||
      experts.intermediate() > kernels::kMaxFusedColumns) {
    return 0;
  }
  // Rows are not reordered, and a token that names an expert twice has one row with one factor.
  if (experts.first.layout.encoding.reordered || experts.down.layout.encoding.reordered ||
      (experts.weights_on_input && op.top_k > 1)) {
    return 0;
  }
  const i64 chunks = most_groups(op, tokens) * expert_chunks(experts.first);
  if (chunks > kMostChunks) return 0;
  return static_cast<int>(
      std::min<i64>(ceil_div(chunks, kernels::kWorkers * kShortestRun), kernels::kMaxFusedBlocks));
}

std::optional<FusedPlan> plan_fused(const backend::ExpertsOp& op, i64 tokens,
                                    const Numerics& numerics, const Hardware& hardware) {
  constexpr int kStageWeights = 9216;
  const int blocks = std::min(most_fused_blocks(op, tokens, numerics), hardware.sms);
  const backend::PackedExperts& experts = op.experts;
  const i64 expert_bytes =
      (experts.first.layout.bytes() + experts.down.layout.bytes()) / experts.count();
  // The GEMMs stream larger experts faster, by more than their launches take.
  constexpr i64 kMostExpertBytes = 128 << 20;
  if (blocks == 0 || !hardware.tma || expert_bytes > kMostExpertBytes) return std::nullopt;
  // A small SM has smaller stages.
  const auto stage_weights = [&](const quant::PackedWeight& weight) {
    const int chunk = weight.layout.encoding.chunk_bytes();
    return std::max(1, std::min(kStageWeights, hardware.shared_bytes_per_sm / 20) / chunk) * chunk;
  };
  FusedPlan plan = {
      .blocks = blocks,
      // A block of each kernel fits an SM.
      .pool_bytes = hardware.shared_bytes_per_sm - 2 * kReservedSharedBytes -
                    kernels::kLogitSharedBytes - kernels::kFusedTableBytes,
      .activation_bytes = static_cast<int>(activation_bytes(op, tokens, blocks)),
      .stage_weights = std::max(stage_weights(op.experts.first), stage_weights(op.experts.down))};
  plan.stages = (plan.pool_bytes - plan.activation_bytes) /
                (kernels::kWorkers * kernels::fused_stage_bytes(plan.stage_weights));
  if (plan.stages < 2) return std::nullopt;
  // A second stage in flight gains a few percent of bandwidth, and costs half a microsecond.
  constexpr i64 kMostBytesABlockForOne = 800 << 10;
  const i64 bytes = expert_bytes * most_groups(op, tokens);
  const bool fills = 4 * plan.stage_weights > 3 * kStageWeights;
  plan.stages_in_flight = fills && bytes <= kMostBytesABlockForOne * blocks ? 1 : 2;
  // The extra exchange takes about as long as one more turn of a block's consumers.
  plan.shares_activation =
      experts.intermediate() * std::min<i64>(tokens, 2) > 4 * i64{kernels::kFusedConsumers};
  return plan;
}

}  // namespace turnout::plan
