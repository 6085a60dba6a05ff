#include "backend/cuda/plan/problem.hpp"

#include <algorithm>
#include <array>
#include <sstream>

namespace turnout::plan {

std::string to_string(const GemmPlan& plan) {
  const kernels::Tiling& tiling = plan.tiling;
  constexpr std::array kFeeds = {"threads", "tma"};
  constexpr std::array kLoops = {"mma", "wgmma", "gemv"};
  std::ostringstream text;
  text << kLoops.at(static_cast<std::size_t>(tiling.loop)) << " tokens=" << tiling.tokens << '/'
       << tiling.token_step << " panels=" << tiling.row_groups << 'x' << tiling.group_panels
       << " chunks=" << tiling.k_groups << 'x' << tiling.group_chunks
       << " batch=" << tiling.batch_steps << " stages=" << tiling.stages
       << " resident=" << tiling.blocks_per_sm << " cluster=" << plan.cluster
       << " feed=" << kFeeds.at(static_cast<std::size_t>(tiling.feed))
       << (tiling.staged ? " staged" : "")
       << (tiling.operand == kernels::Operand::Fp8 ? " fp8" : "");
  return text.str();
}

i64 row_blocks(const GemmProblem& problem, const kernels::Tiling& tiling) {
  if (problem.targets[0] == 0) return ceil_div(problem.weight.panels(), tiling.panels());
  i64 groups = 0;
  for (const i64 panels : problem.targets) groups += ceil_div(panels, tiling.group_panels);
  return ceil_div(groups, tiling.row_groups);
}

i64 max_tiles(const GemmProblem& problem, int tile_n) {
  // Each expert's first row opens a tile, and every further tile takes `tile_n` more rows.
  const i64 experts = std::min(problem.weight.experts, problem.rows);
  return experts + (problem.rows - experts) / tile_n;
}

kernels::DenseCut cut_rows(const GemmProblem& problem, const GemmPlan& plan,
                           const Hardware& hardware) {
  const kernels::Tiling& tiling = plan.tiling;
  const i64 blocks = row_blocks(problem, tiling);
  i64 tiles = ceil_div(problem.rows, tiling.tokens);
  if (tiles == 0 || blocks == 0) return {};
  if (const int smallest = tiling.tokens - 2 * tiling.token_step;
      smallest > 0 && !plan.splits_k()) {
    const i64 room = round_up(tiles * blocks, i64{hardware.sms} * tiling.blocks_per_sm) / blocks;
    tiles = std::min(room, ceil_div(problem.rows, smallest));
  }
  const i64 steps = ceil_div(problem.rows, tiling.token_step);
  return {.tiles = static_cast<int>(tiles),
          .tile_n = static_cast<int>(steps / tiles * tiling.token_step),
          .larger_tiles = static_cast<int>(steps % tiles),
          .step = tiling.token_step};
}

i64 grid_blocks(const GemmProblem& problem, const GemmPlan& plan, const Hardware& hardware) {
  const i64 tiles = problem.grouped ? max_tiles(problem, plan.tiling.tokens)
                                    : cut_rows(problem, plan, hardware).tiles;
  const i64 work_tiles = tiles * row_blocks(problem, plan.tiling);
  if (plan.splits_k()) return work_tiles * plan.cluster;
  return std::min(work_tiles, i64{hardware.sms} * plan.tiling.blocks_per_sm);
}

}  // namespace turnout::plan
