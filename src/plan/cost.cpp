#include "plan/cost.hpp"

#include <algorithm>
#include <cmath>

namespace turnout::plan {

double estimate(const GemmProblem& problem, const GemmPlan& plan, const Hardware& hardware) {
  const format::Tiling& t = plan.tiling;
  const double experts = problem.weight.experts;
  const double active = experts * (1 - std::pow(1 - 1 / experts, problem.rows));
  const double per = problem.rows / active;
  const double per_tiles = std::ceil((per + (problem.grouped ? std::sqrt(per) : 0)) / t.tokens);
  const double height = std::ceil(per / per_tiles / t.token_step) * t.token_step;
  const double blocks = active * per_tiles * row_blocks(problem, t) * plan.cluster;
  const double chunks = ceil_div(problem.weight.chunks(), plan.cluster);
  const double step = t.loop == format::Loop::Mma ? 18 + height * 0.7 : std::max(24.0, height / 2);
  const double math =
      std::ceil(blocks / (plan.cluster > 2 ? hardware.sms * 0.9 : hardware.sms)) *
      (chunks * t.panels() * 4 * step + 500 + height * t.panels() * (plan.splits_k() ? 8 : 3));
  const double l2 = blocks * chunks *
                    (t.panels() * problem.weight.encoding.chunk_bytes() + per / per_tiles * 128) /
                    9e12;
  const double memory =
      problem.weight.bytes() / experts * active / hardware.memory_bytes_per_second;
  return 2e-6 +
         std::pow(std::pow(math / hardware.clock_hertz, 4) + std::pow(l2, 4) + std::pow(memory, 4),
                  0.25);
}

}  // namespace turnout::plan
