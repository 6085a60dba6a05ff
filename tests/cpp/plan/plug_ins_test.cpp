// Epilogues, row maps and loaders under each kind of plan, most of which small shapes never get.
#include <gtest/gtest.h>

#include <algorithm>

#include "ops/gpu/moe.hpp"
#include "ops/gpu/projection.hpp"
#include "ops/moe_data.hpp"
#include "ops/weight_data.hpp"
#include "plan/candidates.hpp"
#include "plan/forced.hpp"
#include "support/buffers.hpp"
#include "support/checks.hpp"
#include "support/devices.hpp"
#include "support/random.hpp"

namespace turnout::gpu {
namespace {

constexpr DType kType = DType::BFloat16;
constexpr i64 kTokens = 7;
constexpr i64 kRows = 208;
constexpr i64 kColumns = 256;

class GpuSmallPlugIns : public ::testing::Test {
 protected:
  void SetUp() override { TURNOUT_SKIP_WITHOUT_GPU(); }

  /// Calls `check(launch, plan)`, where `launch(kind, operands)` uses that plan.
  template <class Check>
  static void for_each_plan(const GemmKind& planned, const format::Layout& weight,
                            const Check& check) {
    for (const plan::Hardware& hardware : {small_budget(), without_hopper()}) {
      for (const plan::GemmPlan& plan :
           one_of_each_kind(plan::candidates(problem_of(planned, weight, kTokens), hardware))) {
        SCOPED_TRACE(to_string(plan));
        check(
            [&](const GemmKind& kind, const GemmOperands& operands) {
              const cuda::Kernel& kernel =
                  cuda::load(0, source_for(hardware, kind, weight.encoding, plan));
              launch({plan, &kernel, mixes(kind.epilogue)}, operands, hardware, nullptr);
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
  const format::PackedWeight packed = detail::WeightData::of(weight).packed();
  const Array x = random_.array(kType, {kTokens, kColumns}, kGpu);
  test::Expected twice = test::reference_linear(x, plain);
  for (double& value : twice.values) value *= 2;
  for_each_plan(
      dense(Epilogue::Add), packed.layout, [&](const auto& launch, const plan::GemmPlan& /*plan*/) {
        for (const i64 cut : {72, 131}) {
          const test::Fenced out(kType, {kTokens, kRows}, kGpu);
          const format::Target second = {packed, cut, rows_of(test::slice(out, 1, cut, kRows))};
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

TEST_F(GpuSmallPlugIns, MixingInTheGemmEqualsMixingAfterIt) {
  const Weight weight = random_.weight(test::kNvfp4, {kRows, kColumns}).pack(kGpu);
  const format::PackedWeight packed = detail::WeightData::of(weight).packed();
  const Array x = random_.array(kType, {kTokens, kColumns}, kGpu);
  const Array taps = random_.array(DType::Float32, {kRows, 4}, kGpu);
  format::MixParams conv;
  conv.causal.taps = any_floats(rows_of(taps));
  conv.causal.sequences = 1;
  const KernelStore store(0);
  const GemmKind kind = dense(Epilogue::SplitAndCausalConv);
  for_each_plan(kind, packed.layout, [&](const auto& launch, const plan::GemmPlan& plan) {
    if (plan.tiling.staged) return;
    const test::Fenced product(kType, {kTokens, kRows}, kGpu);
    const test::Fenced within(kType, product.shape(), kGpu);
    const test::Fenced after(kType, product.shape(), kGpu);
    const format::MixParams params = format::between(rows_of(product), conv, rows_of(within));
    launch(kind, {.x = rows_of(x), .weight = packed, .out = rows_of(product), .mix = &params});
    mix(store, format::Mixer::CausalConv, kType,
        format::between(rows_of(product), conv, rows_of(after)), nullptr);
    EXPECT_TRUE(test::has_values(within, test::read(after)));
  });
}

// One tile reads the second matrix, and takes its rows in reverse.
TEST_F(GpuSmallPlugIns, PlainWeightsAndScatteredRows) {
  const Array values = random_.array(kType, {kRows, kColumns});
  const Array x = random_.array(kType, {kTokens, kColumns}, kGpu);
  const test::Expected expected = test::reference_linear(x, {Format::BFloat16, {values}});
  const Array tile = test::make_array(DType::Int32, {5}, {1, 0, kTokens, 0, 1}, kGpu);
  const Array order = test::make_array(DType::Int32, {kTokens}, {6, 5, 4, 3, 2, 1, 0}, kGpu);
  auto* const rows = static_cast<int*>(order.data());
  const format::Layout layout = {.encoding = {}, .experts = 2, .rows = kRows, .columns = kColumns};
  for (const Weights weights : {Weights::AlongK, Weights::AlongN}) {
    const bool along_k = weights == Weights::AlongK;
    const test::Fenced stack(kType, {2, kRows, kColumns},
                             {kRows * kColumns, along_k ? kColumns : 1, along_k ? 1 : kRows}, kGpu);
    copy(Tensor(values.data(), kType, {1, kRows, kColumns}), test::slice(stack, 0, 1, 2));
    const GemmKind kind = {kType, RowMap::Scattered, Epilogue::Store, weights};
    for_each_plan(kind, layout, [&](const auto& launch, const plan::GemmPlan& /*plan*/) {
      const test::Fenced out(kType, {kTokens, kRows}, kGpu);
      launch(kind, {.x = rows_of(x),
                    .weight = {static_cast<const u8*>(stack.data()), layout},
                    .out = rows_of(out),
                    .sorted = {static_cast<int*>(tile.data()) + 4,
                               static_cast<kernels::TokenTile*>(tile.data()), rows, rows},
                    .strides = WeightStrides{2 * kRows * kColumns,
                                             static_cast<u32>(2 * (along_k ? kColumns : kRows))}});
      EXPECT_TRUE(test::matches_linear(out, expected));
    });
  }
}

// On a card this slow, spreading the rows costs nothing beside the GEMMs.
TEST_F(GpuSmallPlugIns, SpreadRowsWithFactorsAndASharedExpert) {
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
    const format::PackedLayer& packed = detail::MoEData::of(layer).layer;
    ASSERT_EQ(std::ranges::count(MoeKernels::sources(slow, packed, kType, kMany), "turnout_spread",
                                 &cuda::KernelSource::name),
              1);
    const Array workspace(DType::UInt8, {static_cast<i64>(layer.workspace_bytes(kMany))}, kGpu);
    const test::Fenced gathered(kType, x.shape(), kGpu);
    const test::Fenced spread(kType, x.shape(), kGpu);
    layer(x, gathered, {nullptr, workspace.data(), layer.workspace_bytes(kMany)});
    MoeKernels::load(0, slow, packed, kType, kMany)
        .moe(rows_of(x), packed, rows_of(spread), {nullptr, Arena(workspace.data())});
    EXPECT_TRUE(test::matches_moe(spread, {test::read(gathered), test::Values(kMany * kColumns)}));
  }
}

}  // namespace
}  // namespace turnout::gpu
