#include "backend/cuda/plan/tiles.hpp"

#include <algorithm>
#include <cmath>

namespace turnout::plan {
namespace {

int loop_tokens(i64 rows, const kernels::Tiling& tiling) {
  // Its smallest loop is for uneven routing, and no reason to choose it for few rows.
  if (tiling.serves_small_tiles()) rows = std::max<i64>(rows, tiling.tokens / 2);
  int tile_n = tiling.tokens;
  while (rows <= tiling.tile_below(tile_n)) tile_n = tiling.tile_below(tile_n);
  return tile_n;
}

/// Calls `visit(count, weight)` over a binomial distribution, with weights in proportion to the
/// probabilities. A wide one is sampled from the bell curve.
template <class Visit>
void for_each_count(i64 trials, double chance, const Visit& visit) {
  const double mean = trials * chance;
  const double deviation = std::sqrt(mean * (1 - chance));
  if (mean > 30 || deviation == 0) {
    for (int quarters = -12; quarters <= 12; ++quarters) {
      const double count = std::max(0.0, mean + deviation * quarters / 4);
      visit(std::lround(count), std::exp(-quarters * quarters / 32.0));
    }
    return;
  }
  double weight = 1;
  for (i64 count = 0; count <= trials && count < mean + 4 * deviation + 2; ++count) {
    visit(count, weight);
    weight *= chance / (1 - chance) * (trials - count) / (count + 1);
  }
}

/// A block has the same position in every band, so the busiest block gets a larger tile from each
/// band that has one.
Tiles dense_tiles(const kernels::DenseCut& cut, const kernels::Tiling& tiling) {
  const double count = std::max(cut.tiles, 1);
  const double larger_share =
      std::min(1.0, round_up(cut.larger_tiles, tiling.band_tiles()) / count);
  const double smaller_n = loop_tokens(std::max(cut.tile_n, 1), tiling);
  return {.count = count,
          .tile_n = std::lerp(smaller_n, loop_tokens(std::max(cut.tile_n + cut.step, 1), tiling),
                              larger_share),
          .experts = 1};
}

}  // namespace

Tiles expected_tiles(const GemmProblem& problem, const GemmPlan& plan, const Hardware& hardware) {
  const kernels::Tiling& tiling = plan.tiling;
  if (!problem.grouped) return dense_tiles(cut_rows(problem, plan, hardware), tiling);
  const double experts = problem.weight.experts;
  const i64 tokens = ceil_div(problem.rows, problem.top_k);
  double total = 0;
  double used = 0;
  double tiles = 0;
  double squares = 0;
  double total_n = 0;
  for_each_count(tokens, problem.top_k / experts, [&](i64 rows, double weight) {
    total += weight;
    if (rows == 0) return;
    const i64 count = ceil_div(rows, tiling.tokens);
    // As the sort cuts them: even, but for the last.
    const i64 even = round_up(ceil_div(rows, count), tiling.token_step);
    used += weight;
    tiles += weight * count;
    squares += weight * count * count;
    total_n += weight * ((count - 1) * loop_tokens(even, tiling) +
                         loop_tokens(rows - (count - 1) * even, tiling));
  });
  const double mean = tiles / total;
  // The rows are fixed in all, so what one expert gains another loses, and much of it cancels.
  const double variance = tokens == 1 ? 0 : experts * (squares / total - mean * mean) / 4;
  return {.count = experts * mean,
          .deviation = std::sqrt(std::max(0.0, variance)),
          .tile_n = total_n / tiles,
          .experts = experts * used / total};
}

}  // namespace turnout::plan
