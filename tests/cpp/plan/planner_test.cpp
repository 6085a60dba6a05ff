#include "backend/cuda/plan/planner.hpp"

#include <gtest/gtest.h>

#include <cmath>
#include <set>

#include "backend/cuda/plan/candidates.hpp"
#include "backend/cuda/plan/cost.hpp"
#include "backend/cuda/plan/gemv.hpp"
#include "support/random.hpp"

namespace turnout::plan {
namespace {

using kernels::Loop;
using quant::Element;
using quant::Encoding;
using quant::ScaleType;

constexpr Hardware kHopper = {132, 228 * 1024, 3.35e12, 1.98e9, true, true, true};
constexpr Hardware kAmpere = {108, 164 * 1024, 2.0e12, 1.41e9, false, false};
constexpr Hardware kAda = {128, 100 * 1024, 1.0e12, 2.5e9, false, false};
constexpr Hardware kSliceOfHopper = {8, 228 * 1024, 3.35e12, 1.98e9, true, true, true};
constexpr Encoding kNvfp4 = {Element::E2M1, ScaleType::E4M3, 4};

i64 log_uniform(test::Random& random, double largest) {
  return static_cast<i64>(std::exp(random.uniform(0, std::log(largest))));
}

quant::Layout random_layout(test::Random& random, i64 experts) {
  const auto encoding = random.choice<Encoding>({kNvfp4,
                                                 {Element::Int8, ScaleType::Float32, 2},
                                                 {Element::Int8, ScaleType::None, 0},
                                                 {Element::Float16, ScaleType::None, 0}});
  return {encoding, 0, experts, log_uniform(random, 2e5), log_uniform(random, 1e5) - 1};
}

void expect_fits(const GemmPlan& plan, const GemmProblem& problem, const Hardware& hardware) {
  SCOPED_TRACE(to_string(plan));
  const kernels::Tiling& tiling = plan.tiling;
  const Encoding& encoding = problem.weight.encoding;
  EXPECT_LE((tiling.shared_bytes(encoding) + 1024) * tiling.blocks_per_sm,
            hardware.shared_bytes_per_sm);
  EXPECT_GE(tiling.stages, 2);
  EXPECT_EQ(tiling.group_panels % problem.inputs, 0);
  EXPECT_EQ(tiling.tokens % tiling.token_step, 0);
  EXPECT_TRUE(hardware.wgmma || tiling.loop == Loop::Mma);
  EXPECT_TRUE(hardware.clusters || plan.cluster == 1);
  if (plan.splits_k()) {
    EXPECT_LE(tiling.partial_bytes(plan.cluster), tiling.stages * tiling.stage_bytes(encoding));
  } else {
    EXPECT_LE(grid_blocks(problem, plan, hardware), hardware.sms * tiling.blocks_per_sm);
  }
  const double seconds = estimate(problem, plan, hardware);
  EXPECT_TRUE(std::isfinite(seconds) && seconds > 0);
}

TEST(Planner, SplitsKAlikeAtEveryTokenCountForBatchInvariance) {
  test::Random random(2);
  std::set<int> clusters;
  for (int round = 0; round < 300; ++round) {
    GemmProblem problem = {.weight = random_layout(random, 1),
                           .float32_output = round % 4 > 0,
                           .numerics = {.batch_invariant = true}};
    const auto hardware = random.choice<Hardware>({kHopper, kAmpere, kSliceOfHopper});
    std::set<int> own;
    for (const i64 rows : {1, 16, 100, 20000}) {
      problem.rows = rows;
      const GemmPlan plan = plan_gemm(problem, hardware);
      expect_fits(plan, problem, hardware);
      EXPECT_EQ(plan.tiling.k_groups, 1);
      own.insert(plan.cluster);
    }
    EXPECT_EQ(own.size(), 1U);
    clusters.merge(own);
  }
  EXPECT_EQ(clusters, (std::set{1, 2, 4, 8}));
}

TEST(Planner, GivesEveryProblemAPlanThatFits) {
  test::Random random(1);
  for (int round = 0; round < 300; ++round) {
    const Hardware hardware = random.choice({kHopper, kAmpere, kAda, kSliceOfHopper});
    const GemmProblem dense = {random_layout(random, 1), log_uniform(random, 1e5)};
    expect_fits(plan_gemm(dense, hardware), dense, hardware);

    const i64 experts = log_uniform(random, 1024);
    const i64 slots = log_uniform(random, 1e6);
    ExpertProblems problems = {{random_layout(random, experts), slots, true, 2},
                               {random_layout(random, experts), slots, true}};
    problems.first.weight.rows = 2 * problems.first.weight.padded_rows();
    const ExpertPlans plans = plan_experts(problems, hardware);
    expect_fits(plans.first, problems.first, hardware);
    expect_fits(plans.down, problems.down, hardware);
  }
}

TEST(Planner, TakesEachLoopWhereItBelongs) {
  const quant::Layout weight = {kNvfp4, 16, 1, 6144, 5120};
  EXPECT_EQ(plan_gemm({weight, 1}, kHopper).tiling.loop, Loop::Mma);
  EXPECT_EQ(plan_gemm({weight, 3000}, kHopper).tiling.loop, Loop::Wgmma);
}

TEST(Planner, TakesTheGemvAtSixteenTokensOnlyIfItLoadsThemLittle) {
  const auto takes = [](i64 rows, i64 columns, i64 tokens) {
    return plan_gemv({{kNvfp4, 16, 1, rows, columns}, tokens}, kHopper).has_value();
  };
  EXPECT_TRUE(takes(2048, 7168, 16));
  EXPECT_TRUE(takes(5120, 2048, 9));
  EXPECT_FALSE(takes(5120, 2048, 17));
  EXPECT_FALSE(takes(4096, 4096, 16));
  EXPECT_FALSE(takes(512, 16384, 16));
  EXPECT_FALSE(takes(16384, 512, 16));
}

TEST(Planner, LeavesALargeMatrixToTheGemmWhereMemoryBinds) {
  Hardware faster_memory = kHopper;
  faster_memory.memory_bytes_per_second = 4.8e12;
  EXPECT_FALSE(plan_gemv({{kNvfp4, 16, 1, 8192, 8192}, 1}, kHopper));
  EXPECT_TRUE(plan_gemv({{kNvfp4, 16, 1, 8192, 8192}, 1}, faster_memory));
  EXPECT_TRUE(plan_gemv({{kNvfp4, 16, 1, 4096, 4096}, 1}, kHopper));
  const Encoding six_bits = {Element::UInt6, ScaleType::BFloat16, 1};
  EXPECT_TRUE(plan_gemv({{six_bits, 64, 1, 8192, 8192}, 1}, faster_memory));
}

TEST(Planner, SplitsKWhenTheRowsCannotFillTheCard) {
  EXPECT_GT(plan_gemm({{kNvfp4, 16, 1, 512, 32768}, 1}, kHopper).cluster, 1);
}

TEST(Planner, SplitsKOfAMidSizedMatrixInBlocksOfOnePanel) {
  for (const i64 rows : {2048, 5120, 7168}) {
    for (const i64 columns : {3072, 5120})
      EXPECT_EQ(plan_gemm({{kNvfp4, 16, 1, rows, columns}, 16}, kHopper).tiling.panels(), 1);
  }
}

// Blocks of one panel would leave 52 SMs idle, or give some twice the work.
TEST(Planner, SplitsKOfALargeMatrixInBlocksOfSeveralPanels) {
  for (const i64 columns : {13824, 25600}) {
    const GemmPlan plan = plan_gemm({{kNvfp4, 16, 1, 5120, columns}, 16}, kHopper);
    EXPECT_GT(plan.tiling.panels(), 1);
    EXPECT_GT(plan.cluster, 1);
  }
}

// The whole weight takes 20 blocks of four panels, and only just fits two waves.
TEST(Planner, CountsTheWarpgroupsOfEachTarget) {
  GemmProblem problem = {{kNvfp4, 16, 1, 5120, 17408}, 2048};
  const GemmPlan whole = plan_gemm(problem, kHopper);
  problem.targets = {40, 10, 10, 20};
  EXPECT_EQ(plan_gemm(problem, kHopper), whole);
  problem.targets = {41, 9, 9, 21};
  EXPECT_EQ(row_blocks(problem, {.row_groups = 2, .group_panels = 2}), 21);
  EXPECT_LT(estimate(problem, plan_gemm(problem, kHopper), kHopper),
            0.9 * estimate(problem, whole, kHopper));
}

TEST(Planner, PlansForATopKAboveTheExpertsAndForAShareOfThem) {
  const backend::PackedExperts experts = {.first = {nullptr, {kNvfp4, 16, 4, 1024, 1024}},
                                          .down = {nullptr, {kNvfp4, 16, 4, 1024, 512}}};
  for (const i64 tokens : {1, 16, 4096}) {
    for (const i64 global : {0, 2, 64}) {
      const ExpertProblems problems =
          expert_problems({.experts = experts, .top_k = 32, .global_experts = global}, tokens);
      EXPECT_EQ(problems.first.rows, tokens * (global == 64 ? 2 : 32));
      const ExpertPlans plans = plan_experts(problems, kHopper);
      expect_fits(plans.first, problems.first, kHopper);
      expect_fits(plans.down, problems.down, kHopper);
    }
  }
}

// GpuLarge.WideExperts counts on this.
TEST(Planner, PermutesRowsOnlyForManyTokensOfWideExperts) {
  const auto permutes = [](i64 intermediate, i64 tokens, const Hardware& hardware) {
    const backend::PackedExperts experts = {
        .first = {nullptr, {kNvfp4, 16, 4, 2 * intermediate, 1024}},
        .down = {nullptr, {kNvfp4, 16, 4, 1024, intermediate}}};
    return plan_experts(expert_problems({experts, 2}, tokens), hardware).permutes;
  };
  EXPECT_TRUE(permutes(4096, 6144, kHopper));
  EXPECT_FALSE(permutes(4096, 16, kHopper));
  EXPECT_FALSE(permutes(256, 6144, kHopper));
  EXPECT_FALSE(permutes(4096, 6144, kAmpere));
}

TEST(Planner, TakesTheNextTileWhereManyExpertsWouldOverflowTheSmallest) {
  constexpr Hardware kH200 = {132, 228 * 1024, 4.8e12, 1.98e9, true, true, true};
  const backend::PackedExperts experts = {.first = {nullptr, {kNvfp4, 16, 128, 3072, 4096}},
                                          .down = {nullptr, {kNvfp4, 16, 128, 4096, 1536}}};
  EXPECT_EQ(plan_experts(expert_problems({experts, 8}, 32), kH200).first.tiling.tokens, 8);
  EXPECT_EQ(plan_experts(expert_problems({experts, 8}, 96), kH200).first.tiling.tokens, 16);
}

TEST(Planner, BoundsTheTilesOfAnyRouting) {
  test::Random random(2);
  for (int round = 0; round < 1000; ++round) {
    const int tile_n = random.choice({8, 64, 128});
    GemmProblem problem = {{kNvfp4, 16, random.integer(1, 20), 64, 64}, 0, true};
    i64 tiles = 0;
    for (i64 expert = 0; expert < problem.weight.experts; ++expert) {
      const i64 rows = random.choice<i64>({0, 1, tile_n + 1, random.integer(0, 500)});
      problem.rows += rows;
      tiles += ceil_div(rows, tile_n);
    }
    EXPECT_GE(max_tiles(problem, tile_n), tiles);
  }
}

TEST(Planner, CutsDenseRowsIntoTilesThatCoverThemInNoMoreWaves) {
  test::Random random(3);
  for (int round = 0; round < 200; ++round) {
    const Hardware hardware = random.choice({kHopper, kSliceOfHopper});
    const GemmProblem problem = {random_layout(random, 1), log_uniform(random, 1e5)};
    for (const GemmPlan& plan : candidates(problem, hardware)) {
      const kernels::Tiling& tiling = plan.tiling;
      const kernels::DenseCut cut = cut_rows(problem, plan, hardware);
      const i64 covered = i64{cut.tiles} * cut.tile_n + i64{cut.larger_tiles} * cut.step;
      ASSERT_EQ(covered, round_up(problem.rows, cut.step));
      ASSERT_GT(cut.tile_n, 0);
      ASSERT_LE(cut.tile_n + (cut.larger_tiles > 0 ? cut.step : 0), tiling.tokens);
      const auto waves = [&](i64 tiles) {
        return ceil_div(tiles * row_blocks(problem, tiling), hardware.sms * tiling.blocks_per_sm);
      };
      ASSERT_EQ(waves(cut.tiles), waves(ceil_div(problem.rows, tiling.tokens)));
    }
  }
}

TEST(Planner, HasFewBucketsAndWastesLittle) {
  std::set<i64> buckets;
  for (i64 tokens = 1; tokens <= 81920; ++tokens) {
    ASSERT_GE(bucket(tokens), tokens);
    ASSERT_LE(bucket(tokens), tokens + tokens / 8);
    buckets.insert(bucket(tokens));
  }
  EXPECT_LT(buckets.size(), 128U);
}

}  // namespace
}  // namespace turnout::plan
