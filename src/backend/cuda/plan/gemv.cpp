#include "backend/cuda/plan/gemv.hpp"

#include <algorithm>
#include <bit>

#include "backend/cuda/kernels/gemv/params.cuh"

namespace turnout::plan {
namespace {

bool has_two_fragments(i64 rows) { return rows > kernels::kFragmentTokens; }

std::optional<GemmPlan> fitted(const quant::Layout& weight, int inputs, int rows, int warps,
                               const Hardware& hardware) {
  constexpr int kBlockStages = 64;
  if (weight.columns == 0 || weight.columns % quant::kChunkColumns != 0) return std::nullopt;
  // Two blocks share an SM, so that each kernel loads weights while the one before it runs. Two
  // fragments of tokens gain more by a whole SM's stages.
  kernels::Tiling tiling = {.loop = kernels::Loop::Gemv,
                            .tokens = rows,
                            .group_panels = inputs,
                            .k_groups = warps / quant::kPanelTiles,
                            .blocks_per_sm = has_two_fragments(rows) ? 1 : 2,
                            .items = 16};
  const int bytes = hardware.shared_bytes_per_sm / tiling.blocks_per_sm - 2 * kReservedSharedBytes;
  // Two pieces a stage halve the loop's overhead.
  for (const int chunks : {inputs == 1 && weight.chunks() % 2 == 0 ? 2 : 1, 1}) {
    tiling.group_chunks = chunks;
    for (tiling.stages = kBlockStages / warps; tiling.stages > chunks; --tiling.stages) {
      if (kernels::gemv_shared_bytes(tiling, weight.encoding) <= bytes) return GemmPlan{tiling};
    }
  }
  return std::nullopt;
}

/// The busiest block's.
i64 items_of_a_block(const quant::Layout& weight, int inputs, const Hardware& hardware) {
  return ceil_div(weight.panels() * quant::kPanelTiles / inputs, hardware.sms);
}

/// Its chunks of 16 rows.
i64 pieces_of_a_block(const quant::Layout& weight, int inputs, const Hardware& hardware) {
  return items_of_a_block(weight, inputs, hardware) * inputs * weight.chunks();
}

/// Fewer warps start sooner. More are faster where instructions bind: with narrow codes, or with
/// one piece a stage. Their rings are shorter, and each token takes a part.
bool gains_by_more_warps(const quant::Layout& weight, const kernels::Tiling& tiling,
                         const Hardware& hardware) {
  const int stage_pieces = tiling.group_chunks * tiling.group_panels;
  const i64 stages = pieces_of_a_block(weight, tiling.group_panels, hardware) / stage_pieces;
  if (stage_pieces == 1) return stages > 64;
  return weight.encoding.code_bits() < 8 && tiling.tokens * tiling.group_panels <= 4 &&
         stages >= 32 * std::max(2, tiling.tokens);
}

/// Whether a GEMV's busiest block would take longer than the GEMM, by more than that takes to start
/// and to end. The constants are cycles and bytes on an H200.
bool is_slower(const quant::Layout& weight, const kernels::Tiling& tiling,
               const Hardware& hardware) {
  constexpr double kChunkCycles = 115;
  constexpr double kStartCycles = 3500;
  const int inputs = tiling.group_panels;
  const bool narrow = weight.encoding.code_bits() < 8;
  const double streaming = weight.bytes() / hardware.memory_bytes_per_second * hardware.clock_hertz;
  const i64 tiles = weight.panels() * quant::kPanelTiles;
  const double chunks = pieces_of_a_block(weight, inputs, hardware) / double{quant::kPanelTiles};
  const int chunk_bytes = weight.encoding.chunk_bytes() +
                          quant::kPanelTiles * tiling.tokens * kernels::kTokenChunkBytes / inputs;
  if (has_two_fragments(tiling.tokens)) {
    // The tokens' loads bind. Each item repeats them, which pays only for a few short ones.
    const double own = chunks * chunk_bytes / (tiling.group_chunks * inputs > 1 ? 46 : 32);
    const i64 items = items_of_a_block(weight, inputs, hardware);
    return items > 3 || own > (items > 1 ? 6000 : streaming + kStartCycles);
  }
  // Few blocks have more of L2 to themselves.
  const double feed = chunk_bytes / (2 * tiles < hardware.sms ? 64.0 : 32.0);
  // Where memory binds, a GEMM that need not split K far makes up for its start under PDL. That
  // is so with wide codes, and with a large 4-bit matrix on an H100.
  const bool memory_binds = !narrow || (weight.encoding.code_bits() == 4 &&
                                        streaming > std::max(1.3 * chunks * kChunkCycles, 18000.0));
  const double own =
      std::max(chunks * std::max(kChunkCycles, feed), streaming * (memory_binds ? 1.14 : 1));
  // Up to four tokens, its whole or halved panels must also fill the card as well as the GEMV's
  // tiles do.
  const i64 blocks = weight.panels() * (2 * weight.panels() <= hardware.sms ? 2 : 1);
  const bool leaves_sms_idle =
      inputs == 1 && tiling.tokens <= 4 && blocks * ceil_div(tiles, hardware.sms) < tiles;
  return own > streaming +
                   (!memory_binds || tiles <= hardware.sms || leaves_sms_idle ? kStartCycles : 800);
}

}  // namespace

std::optional<GemmPlan> gemv_with(int warps, const GemmProblem& problem, const Hardware& hardware) {
  if (problem.grouped || problem.operand != kernels::Operand::Half ||
      problem.numerics.batch_invariant || problem.rows > 2 * kernels::kFragmentTokens)
    return std::nullopt;
  const auto rows = static_cast<int>(std::bit_ceil(static_cast<u64>(problem.rows)));
  return fitted(problem.weight, problem.inputs, rows, warps, hardware);
}

std::optional<GemmPlan> plan_gemv(const GemmProblem& problem, const Hardware& hardware) {
  const std::optional<GemmPlan> few = gemv_with(kFewGemvWarps, problem, hardware);
  if (!few || is_slower(problem.weight, few->tiling, hardware)) return std::nullopt;
  if (!gains_by_more_warps(problem.weight, few->tiling, hardware)) return few;
  const std::optional<GemmPlan> many = gemv_with(kManyGemvWarps, problem, hardware);
  return many ? many : few;
}

}  // namespace turnout::plan
