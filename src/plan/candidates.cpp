#include "plan/candidates.hpp"

#include <algorithm>
#include <array>
#include <optional>

namespace turnout::plan {
namespace {

using format::Loop;
using format::Tiling;

/// An arrangement of warpgroups, and the tile heights at which it is worth trying.
struct BlockShape {
  Loop loop;
  int row_groups;
  int group_panels;
  int k_groups;
  int blocks_per_sm;
  int min_tokens;
  int max_tokens;
};

constexpr auto kShapes = std::to_array<BlockShape>({
    {Loop::Mma, 1, 1, 2, 2, 8, 32},
    {Loop::Mma, 1, 1, 4, 1, 8, 16},
    {Loop::Mma, 1, 2, 1, 3, 8, 32},
    {Loop::Mma, 1, 2, 2, 2, 8, 32},
    {Loop::Mma, 2, 2, 1, 2, 8, 16},
    {Loop::Mma, 1, 2, 4, 1, 8, 16},
    {Loop::Mma, 2, 2, 1, 1, 32, 64},
    {Loop::Wgmma, 1, 1, 2, 2, 16, 64},
    {Loop::Wgmma, 1, 1, 2, 1, 48, 160},
    {Loop::Wgmma, 1, 2, 1, 2, 16, 128},
    {Loop::Wgmma, 1, 2, 2, 1, 32, 128},
    {Loop::Wgmma, 2, 1, 1, 2, 16, 96},
    {Loop::Wgmma, 2, 1, 2, 1, 32, 128},
    {Loop::Wgmma, 2, 1, 1, 1, 64, 256},
    {Loop::Wgmma, 2, 2, 1, 1, 32, 160},
    {Loop::Wgmma, 3, 2, 1, 1, 32, 64},
    {Loop::Wgmma, 4, 1, 1, 1, 32, 128},
});

constexpr std::array kHeights = {8, 16, 32, 48, 64, 96, 112, 128, 160, 192, 256};
constexpr int kMaxStages = 8;
constexpr int kMaxCluster = 8;
/// CUDA keeps this much shared memory for each resident block.
constexpr int kReservedSharedBytes = 1024;

int token_step(const GemmProblem& problem, Loop loop, int tokens) {
  // Dense tiles are full but for the last, so further heights would only cost compile time.
  if (!problem.grouped) return tokens;
  if (loop == Loop::Mma) return tokens <= 32 ? 8 : 16;
  return tokens <= 160 ? 16 : 32;
}

/// Adds the ring: stages long enough to spread their barriers' cost, and as many as fit.
void add_rings(Tiling tiling, const format::Encoding& encoding, const Hardware& hardware,
               std::vector<Tiling>& result, int wanted) {
  const int budget = hardware.shared_bytes_per_sm / tiling.blocks_per_sm - kReservedSharedBytes;
  for (const int group_chunks : {4, 2, 1}) {
    tiling.group_chunks = group_chunks;
    tiling.stages = kMaxStages;
    while (tiling.stages > 0 && tiling.shared_bytes(encoding) > budget) --tiling.stages;
    const int enough = group_chunks == 1 ? 2 : 3 + (tiling.loop == Loop::Wgmma ? 1 : 0);
    if (tiling.stages >= enough && (tiling.loop == Loop::Mma || tiling.stage_chunks() <= 4) && wanted-- > 0) result.push_back(tiling);
  }
}

void add_splits(const Tiling& tiling, const GemmProblem& problem, const Hardware& hardware,
                std::vector<GemmPlan>& plans) {
  const int ring_bytes = tiling.stages * tiling.stage_bytes(problem.weight.encoding);
  for (int cluster = 1; cluster <= (hardware.clusters ? kMaxCluster : 1); cluster *= 2) {
    const GemmPlan plan = {tiling, cluster};
    if (cluster > 1 && (problem.weight.chunks() < 2 * cluster || tiling.staged)) return;
    if (plan.splits_k() && tiling.partial_bytes(cluster) > ring_bytes) continue;
    plans.push_back(plan);
  }
}

}  // namespace

std::vector<Tiling> tilings(const GemmProblem& problem, const Hardware& hardware) {
  std::vector<Tiling> result;
  for (const BlockShape& shape : kShapes) {
    if (shape.loop == Loop::Wgmma && !hardware.wgmma) continue;
    if (shape.group_panels % problem.inputs != 0) continue;
    for (const int tokens : kHeights) {
      if (problem.grouped && tokens == 112) continue;
      if (tokens < shape.min_tokens || tokens > shape.max_tokens) continue;
      Tiling block = {
          .loop = shape.loop,
          .tokens = tokens,
          .token_step = token_step(problem, shape.loop, tokens),
          .row_groups = shape.row_groups,
          .group_panels = shape.group_panels,
          .k_groups = shape.k_groups,
          .blocks_per_sm = shape.blocks_per_sm};
      const format::Encoding& encoding = problem.weight.encoding;
      const auto registers = [&](int batch) { return shape.group_panels * (tokens / 2 + batch * (8 + encoding.code_bits() + 2)) + 24; };
      if (shape.loop == Loop::Wgmma && registers(1) > block.math_registers()) continue;
      if (tokens * shape.group_panels <= 128 && registers(2) + (problem.grouped ? 12 * shape.group_panels : 0) <= block.math_registers()) block.batch_steps = 2;
      const bool boxes = hardware.tensor_copy && !problem.gathered && problem.weight.columns > 0 &&
                         problem.weight.columns % format::kChunkColumns == 0;
      const auto add = [&] { add_rings(block, problem.weight.encoding, hardware, result, 1); };
      if (!boxes || problem.grouped) add();
      if (!boxes) continue;
      const bool whole_k = shape.loop == Loop::Wgmma && shape.k_groups == 1 && tokens >= 64;
      block.feed = format::Feed::Tensor;
      add();
      block.staged = true;
      if (whole_k && !problem.float32_output && shape.blocks_per_sm == 1) add();
    }
  }
  return result;
}

std::vector<GemmPlan> candidates(const GemmProblem& problem, const Hardware& hardware) {
  std::vector<GemmPlan> plans;
  for (const Tiling& tiling : tilings(problem, hardware))
    add_splits(tiling, problem, hardware, plans);
  return plans;
}

}  // namespace turnout::plan
