// The 8-bit operand, against references that round as it does.
#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <vector>

#include "backend/cuda/experts.hpp"
#include "backend/cuda/plan/candidates.hpp"
#include "backend/cuda/plan/planner.hpp"
#include "backend/cuda/projection.hpp"
#include "moe/moe_data.hpp"
#include "plan/forced.hpp"
#include "support/buffers.hpp"
#include "support/checks.hpp"
#include "support/devices.hpp"
#include "support/random.hpp"
#include "turnout/linear.hpp"
#include "weight/weight_data.hpp"

namespace turnout::gpu {
namespace {

/// What is left is bfloat16's rounding of the sums, and a few values that fall the other way.
constexpr double kAsRounded = 0.012;
constexpr Numerics kEightBits = {8};

double with_significant_bits(double value, int bits) {
  int exponent = 0;
  const double fraction = std::frexp(value, &exponent);
  return std::ldexp(std::nearbyint(std::ldexp(fraction, bits)), exponent - bits);
}

Array rounded_tokens(const Tensor& x) {
  test::Values values = test::read(x);
  for (auto row = values.begin(); row != values.end(); row += x.shape()[1]) {
    const std::span token(row, row + x.shape()[1]);
    const auto magnitude = [](double value) { return std::abs(value); };
    const double scale =
        with_significant_bits(magnitude(std::ranges::max(token, {}, magnitude)) / 448, 8);
    for (double& value : token) value = scale * with_significant_bits(value / scale, 4);
  }
  return test::make_array(DType::Float32, x.shape(), values);
}

/// A weight is rounded before the scale of its whole matrix or row is applied.
test::PlainWeight rounded_weight(const test::PlainWeight& plain, const test::WeightKind& kind) {
  if (kind.format == Format::Fp8) return plain;
  const test::Values scales = test::read(*plain.codes.scales);
  test::Values values;
  for (i64 row = 0; row < plain.rows(); ++row) {
    double unit = std::ssize(scales) == plain.rows() ? scales[row] : 1;
    if (plain.codes.global_scale) unit = test::read(*plain.codes.global_scale)[0];
    for (const double value : plain.decode_row(0, row))
      values.push_back(unit * with_significant_bits(with_significant_bits(value / unit, 11), 4));
  }
  return {Format::Float32,
          {test::make_array(DType::Float32, {plain.rows(), plain.columns()}, values)}};
}

/// N ends inside a panel, and the tokens inside a tile.
void check_eight_bits(const test::WeightKind& kind, DType dtype, i64 columns, bool every_plan,
                      bool predecodes = false) {
  SCOPED_TRACE(kind.name());
  const i64 tokens = every_plan ? 275 : 66;
  const i64 rows = every_plan ? 300 : 70;
  test::Random random(7);
  const test::PlainWeight plain = random.weight(kind, {rows, columns});
  const Weight weight = plain.pack(kGpu);
  const quant::PackedWeight packed = detail::WeightData::of(weight).packed();
  const Array x = random.array(dtype, {tokens, columns}, kGpu);
  const Array bias = random.array(dtype, {1, rows}, kGpu);
  const Tensor bias_row(bias.data(), dtype, {rows}, kGpu);
  const test::Expected expected =
      test::reference_linear(rounded_tokens(x), rounded_weight(plain, kind), bias_row);

  const GemmKind dense = {dtype, RowMap::Dense, Epilogue::Store};
  plan::GemmProblem problem = problem_of(dense, packed.layout, tokens);
  problem.operand = kernels::Operand::Fp8;
  if (predecodes) problem.weight = predecoded(packed.layout);
  auto plans = plan::candidates(problem, small_budget());
  if (!every_plan) plans.resize(1);
  load_all(small_budget(), dense, problem.weight.encoding, plans);
  for (plan::GemmPlan& plan : plans) {
    plan.predecodes = predecodes;
    const test::Fenced out(dtype, {tokens, rows}, kGpu);
    const auto bytes = static_cast<i64>(
        gemm_scratch_bytes(kEightBits, tokens, columns) +
        (predecodes ? predecode_scratch_bytes(kEightBits, packed.layout, 1 << 20) : 0));
    const test::Fenced scratch(DType::UInt8, {bytes}, kGpu);
    synchronize(kGpu);
    launch(make_gemm(dense, packed.layout, plan, loading(0)),
           {rows_of(x), packed, rows_of(out), rows_of(bias)}, small_budget(),
           {nullptr, Arena(scratch.data())});
    EXPECT_TRUE(test::matches_within(out, expected, kAsRounded)) << to_string(plan);
    EXPECT_TRUE(out.fence_intact() && scratch.fence_intact()) << to_string(plan);
  }
}

class GpuEightBits : public ::testing::Test {
 protected:
  void SetUp() override {
    TURNOUT_SKIP_WITHOUT_GPU();
    if (!small_budget().wgmma) GTEST_SKIP() << "the 8-bit operand needs wgmma";
  }

  /// So slow a card gains from 8 bits at any size.
  static KernelStore slow_store() {
    plan::Hardware slow = small_budget();
    slow.clock_hertz = 1e3;
    return {0, slow, kEightBits};
  }

  test::Random random_{5};
};

// K has three segments, and ends inside a chunk, a pair of chunks or a block.
TEST_F(GpuEightBits, EveryCandidateIsRight) {
  check_eight_bits(test::kNvfp4, DType::BFloat16, 4112, true);
  check_eight_bits(test::kFp8, DType::Float16, 4288, true);
}

TEST_F(GpuEightBits, EveryEncodingIsRight) {
  for (const test::WeightKind& kind : test::all_weight_kinds()) {
    const Weight sample = random_.weight(kind, {1, 128}).pack();
    if (kernels::has_fp8_operand(detail::WeightData::of(sample).layout.encoding))
      check_eight_bits(kind, DType::BFloat16, 384, false);
  }
}

TEST_F(GpuEightBits, SmallWithEachOperand) {
  check_eight_bits(test::kNvfp4, DType::Float16, 2128, false);
  check_eight_bits(test::kMxfp4, DType::BFloat16, 160, false);
  check_eight_bits(test::kFp8, DType::BFloat16, 2240, false);
}

TEST_F(GpuEightBits, SmallWithTheWeightDecodedAhead) {
  check_eight_bits(test::kNvfp4, DType::BFloat16, 272, false, true);
}

TEST_F(GpuEightBits, SmallWithAnotherWeightBetweenTwoUsesOfOne) {
  constexpr i64 kMany = 2304;
  const Weight twice = random_.weight(test::kNvfp4, {64, 128}).pack(kGpu);
  const Weight once = random_.weight(test::kNvfp4, {64, 128}).pack(kGpu);
  const Array x = random_.array(DType::BFloat16, {kMany, 128}, kGpu);
  const auto new_out = [] { return Array(DType::BFloat16, {kMany, 64}, kGpu); };
  const std::array outs = {new_out(), new_out(), new_out(), new_out()};
  const auto target = [](const Weight& weight, const Array& out) {
    return backend::Target{detail::WeightData::of(weight).packed(), 0, rows_of(out)};
  };
  const std::array targets = {target(twice, outs[0]), target(once, outs[1]), target(twice, outs[2]),
                              target(once, outs[3])};
  const KernelStore store = slow_store();
  quant::Layout joined = targets[0].weight.layout;
  joined.rows *= 3;
  ASSERT_TRUE(store.gemm({x.dtype(), RowMap::Dense, Epilogue::Split}, joined, kMany, {1, 1, 1})
                  .plan.predecodes);
  const auto bytes = static_cast<i64>(linear_workspace_bytes(once, kMany, kEightBits));
  const Array scratch(DType::UInt8, {bytes}, kGpu);
  const backend::Call call = {nullptr, Arena(scratch.data())};
  project(store, rows_of(x), {.targets = std::span(targets).first(3)}, call);
  project(store, rows_of(x), {.targets = std::span(targets).last(1)}, call);
  EXPECT_TRUE(test::same_bits(outs[1], outs[3]));
  EXPECT_TRUE(test::same_bits(outs[0], outs[2]));
}

TEST_F(GpuEightBits, EveryEncodingCanBeDecodedAhead) {
  for (const test::WeightKind& kind : test::all_weight_kinds()) {
    const Weight sample = random_.weight(kind, {1, 128}).pack();
    if (plan::may_predecode(kEightBits, detail::WeightData::of(sample).layout.encoding, 1 << 20))
      check_eight_bits(kind, DType::BFloat16, 384, false, true);
  }
}

TEST_F(GpuEightBits, RowsTooWideForTheRegisters) {
  check_eight_bits(test::kW8, DType::BFloat16, 20512, false);
}

TEST_F(GpuEightBits, SmallLayerWithEveryFeature) {
  constexpr i64 kMany = 320;
  constexpr i64 kHidden = 256;
  constexpr i64 kWidth = 768;
  constexpr DType kType = DType::BFloat16;
  const auto weight = [&](const Dims& shape) {
    return random_.weight(test::kMxfp4, shape).pack(kGpu);
  };
  const Array x = random_.array(kType, {kMany, kHidden}, kGpu);
  const Array first_bias = random_.array(kType, {2, 2 * kWidth});
  const Array down_bias = random_.array(kType, {2, kHidden});
  const MoE layer(random_.array(kType, {2, kHidden}, {}, 0.1), weight({2, 2 * kWidth, kHidden}),
                  weight({2, kHidden, kWidth}), {1, {Routing::Kind::SigmoidInput}},
                  {{.gate_up = first_bias, .down = down_bias},
                   {{weight({2 * kWidth, kHidden}), weight({kHidden, kWidth})}}});
  const backend::ExpertsOp op = detail::whole_layer(layer);
  const BatchKind batch = {kType, kType, plan::bucket(kMany)};
  ASSERT_EQ(std::ranges::count(ExpertKernels::sources(slow_store(), op, batch), "turnout_quantize",
                               &cuda::KernelSource::name),
            2);
  const std::size_t bytes = experts_scratch_bytes(op, kMany, kEightBits);
  const test::Fenced scratch(DType::UInt8, {static_cast<i64>(bytes)}, kGpu);
  const test::Fenced exact(kType, x.shape(), kGpu);
  const test::Fenced out(kType, x.shape(), kGpu);
  const test::Workspace workspace(layer.workspace_bytes(kMany), kGpu);
  layer(x, exact, workspace.context());
  ExpertKernels::load(slow_store(), op, batch)
      .run(op, {rows_of(x), rows_of(out)}, {nullptr, Arena(scratch.data())});
  EXPECT_TRUE(test::matches_within(out, {test::read(exact), test::Values(kMany * kHidden)}, 0.06));
  EXPECT_TRUE(scratch.fence_intact());
}

TEST(EightBits, ThePlannerTakesThemOnlyForManyTokens) {
  const plan::Hardware h100 = {132, 228 * 1024, 3.35e12, 1.98e9, true, true, true};
  const auto operand = [&](quant::Encoding encoding, i64 tokens, int bits) {
    const plan::GemmProblem problem = {
        .weight = {.encoding = encoding, .rows = 5120, .columns = 6144},
        .rows = tokens,
        .numerics = {bits}};
    return plan::plan_gemm(problem, h100).tiling.operand;
  };
  const quant::Encoding nvfp4 = {quant::Element::E2M1, quant::ScaleType::E4M3, 4};
  EXPECT_EQ(operand(nvfp4, 3000, 8), kernels::Operand::Fp8);
  EXPECT_EQ(operand(nvfp4, 3000, 16), kernels::Operand::Half);
  EXPECT_EQ(operand(nvfp4, 96, 8), kernels::Operand::Half);
  EXPECT_EQ(operand({quant::Element::BFloat16}, 3000, 8), kernels::Operand::Half);
}

TEST(EightBits, AWeightIsDecodedAheadOnlyForVeryManyTokensAndNeverRoundedTwice) {
  const plan::Hardware h100 = {132, 228 * 1024, 3.35e12, 1.98e9, true, true, true};
  const auto predecodes = [&](quant::Encoding encoding, i64 tokens) {
    const plan::GemmProblem problem = {
        .weight = {.encoding = encoding, .rows = 5120, .columns = 6144},
        .rows = plan::bucket(tokens),
        .numerics = kEightBits};
    const bool chosen = plan::plan_gemm(problem, h100).predecodes;
    EXPECT_TRUE(!chosen || predecode_scratch_bytes(kEightBits, problem.weight, tokens) > 0);
    return chosen;
  };
  const quant::Encoding nvfp4 = {quant::Element::E2M1, quant::ScaleType::E4M3, 4};
  EXPECT_FALSE(predecodes(nvfp4, 2000));
  EXPECT_TRUE(predecodes(nvfp4, 12000));
  EXPECT_FALSE(predecodes({quant::Element::E4M3, quant::ScaleType::BlockFloat32, 1}, 12000));
}

}  // namespace
}  // namespace turnout::gpu
