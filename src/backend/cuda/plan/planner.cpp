#include "backend/cuda/plan/planner.hpp"

#include <algorithm>
#include <bit>
#include <limits>
#include <map>

#include "backend/cuda/plan/candidates.hpp"
#include "backend/cuda/plan/cost.hpp"

namespace turnout::plan {
namespace {

/// Smaller tiles are bound by their weights' loads, so they gain nothing from rows in order.
constexpr int kSmallestTmaTile = 96;

struct Choice {
  GemmPlan plan;
  double seconds = std::numeric_limits<double>::infinity();
};

std::map<int, Choice> best_by_tile(const GemmProblem& problem, const Hardware& hardware) {
  std::map<int, Choice> choices;
  const auto consider = [&](const GemmProblem& form, double factor, double before) {
    for (const GemmPlan& plan : candidates(form, hardware)) {
      const double seconds = factor * (before + estimate(form, plan, hardware));
      Choice& choice = choices[plan.tiling.tokens];
      if (seconds < choice.seconds) choice = {plan, seconds};
    }
  };
  consider(problem, 1, 0);
  if (may_quantize(problem.numerics, problem.rows) && has_fp8_tilings(problem, hardware)) {
    // Precision is given up only for a gain beyond the estimates' error.
    constexpr double kLeastGain = 1.06;
    GemmProblem quantized = problem;
    quantized.operand = kernels::Operand::Fp8;
    quantized.gathered = false;
    consider(quantized, kLeastGain, quantize_seconds(problem, hardware));
  }
  return choices;
}

Choice best_of(const std::map<int, Choice>& choices) {
  Choice best;
  for (const auto& [tile_n, choice] : choices) {
    if (choice.seconds < best.seconds) best = choice;
  }
  return best;
}

}  // namespace

i64 bucket(i64 tokens) {
  const int dropped_bits =
      std::max(0, static_cast<int>(std::bit_width(static_cast<u64>(tokens))) - 4);
  return round_up(tokens, i64{1} << dropped_bits);
}

std::vector<i64> buckets(i64 max_tokens) {
  std::vector<i64> all;
  for (i64 tokens = 0; tokens < max_tokens;) all.push_back(tokens = bucket(tokens + 1));
  return all;
}

GemmPlan plan_gemm(const GemmProblem& problem, const Hardware& hardware) {
  const Choice best = best_of(best_by_tile(problem, hardware));
  if (best.plan.tiling.operand != kernels::Operand::Fp8 || problem.grouped ||
      !may_predecode(problem.numerics, problem.weight.encoding, problem.rows)) {
    return best.plan;
  }
  GemmProblem decoded = problem;
  decoded.weight.encoding = kernels::kPredecoded;
  Choice ahead = best_of(best_by_tile(decoded, hardware));
  ahead.plan.predecodes = true;
  // So large a product runs at the card's power limit, where a lower clock takes back about half of
  // any cycles saved.
  constexpr double kShareKept = 0.55;
  const bool gains =
      ahead.plan.tiling.operand == kernels::Operand::Fp8 &&
      kShareKept * (best.seconds - ahead.seconds) > predecode_seconds(problem, hardware);
  return gains ? ahead.plan : best.plan;
}

bool looks_for_order(const GemmProblem& problem, const GemmPlan& plan, const Hardware& hardware) {
  constexpr double kProductsPerCycle = 2048;   // Of an SM.
  constexpr double kShortestSeconds = 150e-6;  // Looking takes a few microseconds.
  const quant::Layout& weight = problem.weight;
  const double cycles = 1.0 * problem.rows * weight.rows * weight.columns / kProductsPerCycle;
  return hardware.tma && weight.columns % quant::kChunkColumns == 0 && !weight.encoding.reordered &&
         plan.tiling.operand == kernels::Operand::Half && !plan.splits_k() &&
         plan.tiling.tokens >= kSmallestTmaTile &&
         cycles >= kShortestSeconds * hardware.sms * hardware.clock_hertz;
}

ExpertProblems expert_problems(const backend::ExpertsOp& op, i64 tokens, const Numerics& numerics) {
  const backend::PackedExperts& experts = op.experts;
  const int folded = experts.folds_shared() ? 1 : 0;
  const i64 all = std::max(op.global_experts, experts.count());
  // Otherwise a token has no fixed number of different experts here, so each row picks its own.
  const bool distinct = op.global_experts == 0 && op.top_k <= experts.count();
  const auto problem = [&](quant::Layout weight) {
    weight.experts += folded;
    return GemmProblem{.weight = weight,
                       .rows = ceil_div(tokens * op.top_k * experts.count(), all) + tokens * folded,
                       .grouped = true,
                       .top_k = distinct ? op.top_k + folded : 1,
                       .rows_are_a_guess = !op.local(),
                       .numerics = numerics};
  };
  ExpertProblems problems = {problem(experts.first.layout), problem(experts.down.layout)};
  problems.first.inputs = traits_of(experts.activation).inputs;
  problems.first.gathered = true;
  problems.down.follows_gemm = true;
  return problems;
}

ExpertPlans plan_experts(const ExpertProblems& problems, const Hardware& hardware) {
  constexpr double kSecondCutSeconds = 3e-6;
  std::map<int, Choice> downs = best_by_tile(problems.down, hardware);
  Choice free_down = best_of(downs);
  free_down.seconds += kSecondCutSeconds;
  ExpertPlans best;
  double best_seconds = std::numeric_limits<double>::infinity();
  for (const bool permutes : {false, true}) {
    GemmProblem input = problems.first;
    input.gathered = !permutes;
    if (permutes) input.numerics.activation_bits = 16;  // Quantizing permutes the rows by itself.
    const double before = permutes ? permute_seconds(input, hardware) : 0;
    for (const auto& [tile_n, first] : best_by_tile(input, hardware)) {
      const bool gains = first.plan.tiling.feed == kernels::Feed::Tma &&
                         tile_n >= kSmallestTmaTile && !input.rows_are_a_guess;
      if (permutes && !gains) continue;
      const Choice& down = downs[tile_n].seconds < free_down.seconds ? downs[tile_n] : free_down;
      if (const double seconds = before + first.seconds + down.seconds; seconds < best_seconds) {
        best_seconds = seconds;
        best = {first.plan, down.plan, permutes};
      }
    }
  }
  return best;
}

}  // namespace turnout::plan
