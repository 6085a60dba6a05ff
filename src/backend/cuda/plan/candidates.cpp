#include "backend/cuda/plan/candidates.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <optional>
#include <span>

namespace turnout::plan {
namespace {

using kernels::Feed;
using kernels::Loop;
using kernels::Tiling;

/// An arrangement of warpgroups, and the range of tile N in which it is worth trying.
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
    {Loop::Mma, 1, 1, 2, 2, 8, 16},
    {Loop::Mma, 1, 2, 1, 3, 8, 16},
    {Loop::Mma, 2, 2, 1, 2, 8, 16},
    {Loop::Wgmma, 1, 1, 2, 2, 16, 64},
    {Loop::Wgmma, 1, 1, 2, 1, 64, 128},
    {Loop::Wgmma, 1, 2, 1, 2, 32, 128},
    {Loop::Wgmma, 1, 2, 2, 1, 32, 112},
    {Loop::Wgmma, 2, 1, 1, 2, 32, 64},
    {Loop::Wgmma, 2, 1, 1, 1, 64, 256},
    {Loop::Wgmma, 2, 2, 1, 1, 32, 160},
    {Loop::Wgmma, 3, 2, 1, 1, 32, 48},
});
/// Without split-K, which would change the order of a sum, these fill the card at few tokens.
constexpr auto kNarrowShapes = std::to_array<BlockShape>({
    {Loop::Wgmma, 1, 1, 1, 2, 16, 128},
    {Loop::Wgmma, 1, 1, 1, 1, 64, 128},
});
constexpr auto kFp8Shapes = std::to_array<BlockShape>({
    {Loop::Wgmma, 2, 1, 1, 1, 64, 256},
    {Loop::Wgmma, 3, 1, 1, 1, 64, 192},
    {Loop::Wgmma, 2, 2, 1, 1, 64, 144},
});
/// It stands in for all the wgmma shapes, and fits where shared memory is too small for the others.
constexpr BlockShape without_wgmma(const quant::Encoding& encoding) {
  return {Loop::Mma, encoding.code_bits() > 16 ? 1 : 2, 2, 1, 1, 8, 64};
}

constexpr std::array kDenseTileSizes = {8, 16, 32, 48, 64, 96, 112, 128, 160, 192, 256};
/// Fewer, since each kernel also has main loops for smaller tiles.
constexpr std::array kGroupedTileSizes = {8, 16, 32, 48, 64, 96, 128, 144, 192, 256};
constexpr std::array kClusters = {1, 2, 3, 4, 6, 8};
constexpr int kMaxStages = 8;

/// Whether ptxas should manage a wgmma loop without spilling.
bool fits_registers(const Tiling& tiling, const quant::Encoding& encoding) {
  constexpr int kAddresses = 24;
  int smaller_loops = -1;
  for (int tile_n = tiling.tokens; tile_n > 0; tile_n = tiling.tile_below(tile_n)) ++smaller_loops;
  // Each step of a batch has two sets of operands, one more for every smaller loop, and a chunk.
  // Int4 has as many scales as int8, and zero points.
  const int int4_scales = encoding.scale == quant::ScaleType::Float32 ? 8 : 4;
  const int chunk = std::min(encoding.code_bits(), 8) + 2 +
                    (encoding.element == quant::Element::Int4 ? int4_scales : 0) +
                    (encoding.has_float_offsets() ? 2 + encoding.row_pair_scale_bytes() / 2 : 0);
  const int per_step = 4 * (2 + smaller_loops) + chunk;
  // ptxas is seen to need more for bytes without group scales.
  const int ahead = encoding.code_bits() == 8 && encoding.chunk_scales == 0 ? 4 : 0;
  // A turn has one set of four operands, and two chunks. With one panel, ptxas decodes the first
  // of those in place.
  const int turn = 16 + tiling.group_panels * chunk;
  const int batch = tiling.takes_turns() ? turn : tiling.batch_steps * per_step;
  const int per_panel = tiling.tokens / 2 + batch + ahead;
  return tiling.group_panels * per_panel + kAddresses <= tiling.consumer_registers();
}

/// Adds the ring: stages long enough to amortize their barriers, and as many as fit.
std::optional<Tiling> with_ring(Tiling tiling, const quant::Encoding& encoding,
                                const Hardware& hardware) {
  const int budget = hardware.shared_bytes_per_sm / tiling.blocks_per_sm - kReservedSharedBytes;
  const bool wgmma = tiling.loop == Loop::Wgmma;
  // Such a block has no second warp on a scheduler, to fill the pauses between stages.
  const bool lone = !wgmma && tiling.blocks_per_sm * tiling.k_groups * tiling.panels() == 1;
  for (const int group_chunks : {8, 4, 2, 1}) {
    tiling.group_chunks = group_chunks;
    if (group_chunks > 4 && !lone) continue;
    if (wgmma && tiling.stage_chunks() > 4) continue;
    if (tiling.takes_turns() && group_chunks != tiling.operand_steps()) continue;
    tiling.stages = kMaxStages;
    while (tiling.stages > 0 && tiling.shared_bytes(encoding) > budget) --tiling.stages;
    // wgmma holds a stage until it has started on the next.
    if (tiling.stages >= (group_chunks == tiling.operand_steps() ? 2 : 3) + (wgmma ? 1 : 0))
      return tiling;
  }
  return std::nullopt;
}

void add_tilings(const BlockShape& shape, int tokens, int token_step, const GemmProblem& problem,
                 const Hardware& hardware, std::vector<Tiling>& result) {
  const quant::Layout& weight = problem.weight;
  const bool uses_tma = hardware.tma && !problem.gathered && weight.columns > 0 &&
                        weight.columns % quant::kChunkColumns == 0;
  Tiling tiling = {.loop = shape.loop,
                   .tokens = tokens,
                   .token_step = token_step,
                   .row_groups = shape.row_groups,
                   .group_panels = shape.group_panels,
                   .k_groups = shape.k_groups,
                   .blocks_per_sm = shape.blocks_per_sm,
                   .feed = uses_tma ? Feed::Tma : Feed::Threads};
  if (problem.operand == kernels::Operand::Fp8) {
    tiling.batch_steps = 2 * quant::kChunkSteps;
    tiling.feed = Feed::Tma;
    tiling.staged = true;
    tiling.operand = problem.operand;
    const auto ringed = with_ring(tiling, weight.encoding, hardware);
    if (ringed && fits_registers(*ringed, weight.encoding)) result.push_back(*ringed);
    return;
  }
  if (shape.loop == Loop::Wgmma) {
    if (!fits_registers(tiling, weight.encoding)) return;
    // In a large tile, one step is long enough to hide the decoding of the next.
    tiling.batch_steps = tokens * shape.group_panels <= 128 ? 2 : 1;
    if (!fits_registers(tiling, weight.encoding)) tiling.batch_steps = 1;
  }
  const bool may_stage = uses_tma && shape.loop == Loop::Wgmma && shape.k_groups == 1 &&
                         shape.blocks_per_sm == 1 && tokens >= 64 && !problem.float32_output &&
                         problem.inputs == 1;
  for (const bool staged : {false, true}) {
    if (staged && !may_stage) return;
    tiling.staged = staged;
    if (const auto ringed = with_ring(tiling, weight.encoding, hardware)) result.push_back(*ringed);
  }
}

/// With fewer panels than SMs, K is split to make more blocks, which blocks of many panels undo.
/// They would need wide clusters, which the GPCs place worse than the estimates assume. Only a
/// large matrix makes up for that.
bool is_worth_splitting(const Tiling& tiling, const GemmProblem& problem,
                        const Hardware& hardware) {
  constexpr i64 kLargeMatrix = 1 << 26;
  const quant::Layout& weight = problem.weight;
  if (problem.grouped || problem.inputs > 1 || weight.panels() > hardware.sms ||
      weight.rows * weight.columns > kLargeMatrix) {
    return true;
  }
  return tiling.loop == Loop::Mma ? tiling.group_panels == 1 : tiling.row_groups <= 2;
}

/// The one split of K that `batch_invariant` allows, whatever the tokens. A router has so few
/// panels that it gains more by a split at few tokens than it loses at many.
int invariant_cluster(const GemmProblem& problem, const Hardware& hardware) {
  constexpr int kMostPanels = 16;
  constexpr int kShortestPart = 8;
  if (!hardware.clusters || !problem.float32_output || problem.weight.panels() > kMostPanels)
    return 1;
  const i64 parts = std::clamp<i64>(problem.weight.chunks() / kShortestPart, 1, kClusters.back());
  return static_cast<int>(std::bit_floor(static_cast<u64>(parts)));
}

/// The same as `kNarrowShapes`, for the fewest tokens. If each panel can have an SM to itself, one
/// block takes all its tokens, and keeps all of the SM's loads in flight.
BlockShape narrowest_shape(const GemmProblem& problem, const Hardware& hardware) {
  const i64 matrices = problem.grouped ? std::min(problem.rows, problem.weight.experts) : 1;
  if (invariant_cluster(problem, hardware) > 1 || matrices * problem.weight.panels() > hardware.sms)
    return {Loop::Mma, 1, 1, 1, 2, 8, 16};
  return {Loop::Mma, 1, 1, 1, 1, problem.rows > 8 * matrices ? 16 : 8, 16};
}

void add_splits(const Tiling& tiling, const GemmProblem& problem, const Hardware& hardware,
                std::vector<GemmPlan>& plans) {
  const int ring_bytes = tiling.stages * tiling.stage_bytes(problem.weight.encoding);
  const auto add = [&](const GemmPlan& plan) {
    if (!plan.splits_k() ||
        (!problem.rows_are_a_guess && tiling.partial_bytes(plan.cluster) <= ring_bytes))
      plans.push_back(plan);
  };
  if (problem.numerics.batch_invariant) {
    if (tiling.k_groups == 1) add({tiling, invariant_cluster(problem, hardware)});
    return;
  }
  for (const int cluster : kClusters) {
    const bool may_split = hardware.clusters && !tiling.staged &&
                           is_worth_splitting(tiling, problem, hardware) &&
                           problem.weight.chunks() >= 2 * cluster;
    if (cluster > 1 && !may_split) return;
    add({tiling, cluster});
  }
}

}  // namespace

bool has_fp8_tilings(const GemmProblem& problem, const Hardware& hardware) {
  const quant::Layout& weight = problem.weight;
  return hardware.wgmma && kernels::has_fp8_operand(weight.encoding) && !problem.float32_output &&
         weight.columns > 0 && weight.columns % quant::kStepColumns == 0;
}

std::vector<Tiling> tilings(const GemmProblem& problem, const Hardware& hardware) {
  std::vector<BlockShape> shapes(kShapes.begin(), kShapes.end());
  if (problem.numerics.batch_invariant) {
    shapes.insert(shapes.end(), kNarrowShapes.begin(), kNarrowShapes.end());
    shapes.push_back(narrowest_shape(problem, hardware));
  }
  const bool fp8 = problem.operand == kernels::Operand::Fp8;
  if (fp8) {
    shapes.assign(kFp8Shapes.begin(), kFp8Shapes.end());
  } else if (!hardware.wgmma) {
    std::erase_if(shapes, [](const BlockShape& shape) { return shape.loop == Loop::Wgmma; });
    shapes.push_back(without_wgmma(problem.weight.encoding));
  }
  using Sizes = std::span<const int>;
  std::vector<Tiling> result;
  for (const BlockShape& shape : shapes) {
    if (shape.group_panels * (fp8 ? shape.row_groups : 1) % problem.inputs != 0) continue;
    for (const int tokens : problem.grouped ? Sizes(kGroupedTileSizes) : Sizes(kDenseTileSizes)) {
      if (tokens < shape.min_tokens || tokens > shape.max_tokens) continue;
      int step = tokens <= 16 && shape.loop == Loop::Mma ? kernels::kFragmentTokens : 16;
      // An expert's rows that just miss two large tiles make three of two thirds the size.
      if (fp8 && problem.grouped && tokens >= 192) step = 32;
      if (!problem.grouped) add_tilings(shape, tokens, tokens, problem, hardware, result);
      // Small dense tile sizes lie close together, so more loops would only cost compile time.
      if (problem.grouped || tokens >= 192)
        add_tilings(shape, tokens, step, problem, hardware, result);
    }
  }
  return result;
}

std::vector<GemmPlan> candidates(const GemmProblem& problem, const Hardware& hardware) {
  std::vector<GemmPlan> plans;
  for (const Tiling& tiling : tilings(problem, hardware)) {
    add_splits(tiling, problem, hardware, plans);
  }
  return plans;
}

}  // namespace turnout::plan
