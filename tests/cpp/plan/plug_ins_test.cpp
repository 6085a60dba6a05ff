// Epilogues, row maps and producers under each kind of plan, most of which small shapes never get.
#include <gtest/gtest.h>

#include <algorithm>
#include <array>

#include "backend/cuda/experts.hpp"
#include "backend/cuda/plan/candidates.hpp"
#include "backend/cuda/plan/planner.hpp"
#include "moe/moe_data.hpp"
#include "plan/forced.hpp"
#include "support/buffers.hpp"
#include "support/checks.hpp"
#include "support/devices.hpp"
#include "support/random.hpp"
#include "weight/weight_data.hpp"

namespace turnout::gpu {
namespace {

constexpr DType kType = DType::BFloat16;
constexpr i64 kTokens = 7;
constexpr i64 kRows = 208;
constexpr i64 kColumns = 256;

/// One tile reads the second matrix, and takes its rows in reverse.
void check_plain_weights(const plan::Hardware& hardware, i64 columns, bool small) {
  test::Random random(7);
  const Array values = random.array(kType, {kRows, columns});
  const Array inputs = random.array(kType, {256, round_up(columns, 8)}, kGpu);
  const quant::Layout layout = {.encoding = {}, .experts = 2, .rows = kRows, .columns = columns};
  for (const Weights weights : {Weights::AlongK, Weights::AlongN}) {
    const bool along_k = weights == Weights::AlongK;
    const i64 line = along_k ? round_up(columns, 8) : kRows;
    const i64 matrix = kRows * round_up(columns, 8);
    const test::Fenced stack(kType, {2, kRows, columns},
                             {matrix, along_k ? line : 1, along_k ? 1 : line}, kGpu);
    copy(Tensor(values.data(), kType, {1, kRows, columns}), test::slice(stack, 0, 1, 2));
    const GemmKind kind = {kType, RowMap::Scattered, Epilogue::Store, weights};
    auto plans = plan::candidates(problem_of(kind, layout, kTokens), hardware);
    if (small) {
      plans = one_of_each_kind(plans);
    } else {
      std::erase_if(plans, [](const plan::GemmPlan& plan) { return plan.cluster > 1; });
    }
    const std::vector<Gemm> gemms = load_all(hardware, kind, layout.encoding, plans);
    for (const Gemm& gemm : gemms) {
      const i64 tokens = small ? kTokens : gemm.plan.tiling.tokens;
      const Tensor x = test::slice(test::slice(inputs, 0, 0, tokens), 1, 0, columns);
      test::Values table = {1, 0, static_cast<double>(tokens), 0, 1};
      for (i64 row = tokens - 1; row >= 0; --row) table.push_back(static_cast<double>(row));
      const Array sorted = test::make_array(DType::Int32, {5 + tokens}, table, kGpu);
      auto* const words = static_cast<int*>(sorted.data());
      const test::Fenced out(kType, {tokens, kRows}, kGpu);
      synchronize(kGpu);
      launch(gemm,
             {.x = rows_of(x),
              .weight = {static_cast<const u8*>(stack.data()), layout},
              .out = rows_of(out),
              .sorted = {words + 4, static_cast<kernels::TokenTile*>(sorted.data()), words + 5,
                         words + 5},
              .strides = WeightStrides{2 * matrix, static_cast<u32>(2 * line), along_k}},
             hardware, {});
      EXPECT_TRUE(
          test::matches_linear(out, test::reference_linear(x, {Format::BFloat16, {values}})))
          << to_string(gemm.plan);
    }
  }
}

class GpuSmallPlugIns : public ::testing::Test {
 protected:
  void SetUp() override { TURNOUT_SKIP_WITHOUT_GPU(); }

  /// Calls `check(launch, plan)`, where `launch(kind, operands)` uses that plan.
  template <class Check>
  static void for_each_plan(const GemmKind& planned, const quant::Layout& weight,
                            const Check& check) {
    for (const plan::Hardware& hardware : {small_budget(), without_hopper()}) {
      for (const plan::GemmPlan& plan :
           one_of_each_kind(plan::candidates(problem_of(planned, weight, kTokens), hardware))) {
        SCOPED_TRACE(to_string(plan));
        check(
            [&](const GemmKind& kind, const GemmOperands& operands) {
              const cuda::Kernel& kernel =
                  cuda::load(0, source_for(hardware, kind, weight.encoding, plan));
              launch({plan, &kernel}, operands, hardware, {});
            },
            plan);
      }
    }
  }

  static GemmKind dense(Epilogue epilogue) { return {kType, RowMap::Dense, epilogue}; }

  test::Random random_{7};
};

// The second target starts within a panel.
TEST_F(GpuSmallPlugIns, SplitAndAdd) {
  const test::PlainWeight plain = random_.weight(test::kNvfp4, {kRows, kColumns});
  const Weight weight = plain.pack(kGpu);
  const quant::PackedWeight packed = detail::WeightData::of(weight).packed();
  const Array x = random_.array(kType, {kTokens, kColumns}, kGpu);
  test::Expected twice = test::reference_linear(x, plain);
  for (double& value : twice.values) value *= 2;
  for_each_plan(
      dense(Epilogue::Add), packed.layout, [&](const auto& launch, const plan::GemmPlan& /*plan*/) {
        for (const i64 cut : {72, 131}) {
          const test::Fenced out(kType, {kTokens, kRows}, kGpu);
          const backend::Target second = {packed, cut, rows_of(test::slice(out, 1, cut, kRows))};
          launch(dense(Epilogue::Split), {.x = rows_of(x),
                                          .weight = packed,
                                          .out = rows_of(test::slice(out, 1, 0, cut)),
                                          .further = {&second, 1}});
          launch(dense(Epilogue::Add), {rows_of(x), packed, rows_of(out)});
          EXPECT_TRUE(test::matches_linear(out, twice));
          EXPECT_TRUE(out.fence_intact());
        }
      });
}

// The targets have 1, 3, 0 and 3 panels, so most blocks serve two, and the last has a spare group.
TEST(GpuPlugIns, ABlockServesSeveralTargets) {
  TURNOUT_SKIP_WITHOUT_GPU();
  constexpr i64 kMany = 70;
  constexpr std::array<i64, 5> kCuts = {0, 64, 256, 256, 440};
  test::Random random(7);
  const test::PlainWeight plain = random.weight(test::kNvfp4, {kCuts.back(), kColumns});
  const Weight weight = plain.pack(kGpu);
  const quant::PackedWeight packed = detail::WeightData::of(weight).packed();
  const Array x = random.array(kType, {kMany, kColumns}, kGpu);
  const test::Expected expected = test::reference_linear(x, plain);
  const GemmKind kind = {kType, RowMap::Dense, Epilogue::Split};
  auto plans = plan::candidates(problem_of(kind, packed.layout, kMany), small_budget());
  std::erase_if(plans, [](const plan::GemmPlan& plan) {
    return plan.tiling.row_groups == 1 || plan.tiling.tokens > 64 || plan.cluster > 2;
  });
  for (const Gemm& gemm : load_all(small_budget(), kind, packed.layout.encoding, plans)) {
    const test::Fenced out(kType, {kMany, kCuts.back()}, kGpu);
    std::vector<backend::Target> targets;
    for (std::size_t i = 0; i + 1 < kCuts.size(); ++i) {
      targets.push_back(
          {packed, kCuts.at(i), rows_of(test::slice(out, 1, kCuts.at(i), kCuts.at(i + 1)))});
    }
    synchronize(kGpu);
    launch(gemm,
           {.x = rows_of(x),
            .weight = packed,
            .out = targets[0].out,
            .further = std::span(targets).subspan(1)},
           small_budget(), {});
    EXPECT_TRUE(test::matches_linear(out, expected)) << to_string(gemm.plan);
    EXPECT_TRUE(out.fence_intact()) << to_string(gemm.plan);
  }
}

TEST_F(GpuSmallPlugIns, PlainWeightsAndScatteredRows) {
  for (const plan::Hardware& hardware : {small_budget(), without_hopper()}) {
    check_plain_weights(hardware, kColumns, true);
  }
}

// Only large tiles keep wgmma in flight for long.
TEST(GpuPlugIns, PlainWeightsInFullTilesOfEverySize) {
  TURNOUT_SKIP_WITHOUT_GPU();
  check_plain_weights(small_budget(), 1100, false);
}

// On a card this slow, permuting the rows and cutting them twice cost nothing beside the GEMMs.
TEST_F(GpuSmallPlugIns, PermutedRowsWithFactorsAndASharedExpert) {
  constexpr i64 kMany = 512;
  plan::Hardware slow = small_budget();
  slow.clock_hertz = 1e3;
  const auto weight = [&](const Dims& shape) {
    return random_.weight(test::kNvfp4, shape).pack(kGpu);
  };
  const Array x = random_.array(kType, {kMany, kColumns}, kGpu);
  for (const i64 width : {128, 64}) {
    const MoE layer(random_.array(kType, {2, kColumns}, {}, 0.1), weight({2, 256, kColumns}),
                    weight({2, kColumns, 128}), {1, {Routing::Kind::SigmoidInput}},
                    {.shared = {{weight({2 * width, kColumns}), weight({kColumns, width})}}});
    const backend::ExpertsOp op = detail::whole_layer(layer);
    const BatchKind batch = {kType, kType, kMany};
    ASSERT_EQ(std::ranges::count(ExpertKernels::sources({0, slow}, op, batch), "turnout_permute",
                                 &cuda::KernelSource::name),
              1);
    const plan::ExpertPlans plans = plan::plan_experts(plan::expert_problems(op, kMany), slow);
    ASSERT_NE(plans.first.tiling.tokens, plans.down.tiling.tokens);
    const Array workspace(DType::UInt8, {static_cast<i64>(layer.workspace_bytes(kMany))}, kGpu);
    const test::Fenced gathered(kType, x.shape(), kGpu);
    const test::Fenced permute(kType, x.shape(), kGpu);
    layer(x, gathered, {nullptr, workspace.data(), layer.workspace_bytes(kMany)});
    ExpertKernels::load({0, slow}, op, batch)
        .run(op, {rows_of(x), rows_of(permute)}, {nullptr, Arena(workspace.data())});
    EXPECT_TRUE(test::matches_moe(permute, {test::read(gathered), test::Values(kMany * kColumns)}));
  }
}

// With one input for each output, the first GEMM may also stage its results.
TEST_F(GpuSmallPlugIns, SquaredReluUnderEachPlan) {
  const test::PlainWeight plain = random_.weight(test::kNvfp4, {kRows, kColumns});
  const Weight weight = plain.pack(kGpu);
  const quant::PackedWeight packed = detail::WeightData::of(weight).packed();
  const Array x = random_.array(kType, {kTokens, kColumns}, kGpu);
  test::Expected expected = test::reference_linear(x, plain);
  for (double& value : expected.values) value *= std::max(value, 0.0);
  for_each_plan(dense(Epilogue::Relu2), packed.layout,
                [&](const auto& launch, const plan::GemmPlan& /*plan*/) {
                  const test::Fenced out(kType, {kTokens, kRows}, kGpu);
                  launch(dense(Epilogue::Relu2), {rows_of(x), packed, rows_of(out)});
                  EXPECT_TRUE(test::matches_fused(out, expected));
                  EXPECT_TRUE(out.fence_intact());
                });
}

}  // namespace
}  // namespace turnout::gpu
