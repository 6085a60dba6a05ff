// The planner may choose any candidate, so each must be right, and not only those that other tests'
// shapes happen to get.
#include <gtest/gtest.h>

#include <set>
#include <string>
#include <tuple>
#include <vector>

#include "ops/gpu/gemm.hpp"
#include "ops/gpu/moe_kernels.hpp"
#include "ops/weight_data.hpp"
#include "plan/candidates.hpp"
#include "support/buffers.hpp"
#include "support/checks.hpp"
#include "support/devices.hpp"
#include "support/random.hpp"
#include "support/values.hpp"

namespace turnout::gpu {
namespace {

constexpr Device kGpu = Device::cuda();

Rows rows_of(const Tensor& matrix) {
  return {matrix.data(), matrix.dtype(), matrix.shape()[0], matrix.shape()[1], matrix.strides()[0]};
}

/// The first plan with each combination of the things that change how warps synchronize.
std::vector<plan::GemmPlan> one_of_each_kind(std::vector<plan::GemmPlan> plans) {
  std::set<std::tuple<format::Loop, bool, bool, bool>> seen;
  std::erase_if(plans, [&](const plan::GemmPlan& plan) {
    const format::Tiling& tiling = plan.tiling;
    return !seen.emplace(tiling.loop, tiling.staged, tiling.k_groups > 1, plan.cluster > 1).second;
  });
  return plans;
}

/// N ends inside a panel. K wraps around every ring, and ends inside a stage, or else a chunk.
void check_candidates(const plan::Hardware& hardware, const test::WeightKind& kind, DType dtype,
                      i64 columns, bool small = false, const std::string& prelude = "") {
  const i64 tokens = small ? 17 : 275;
  const i64 rows = small ? 70 : 300;
  test::Random random(7);
  const test::PlainWeight plain = random.weight(kind, {rows, columns});
  const Weight weight = plain.pack(kGpu);
  const format::PackedWeight packed = detail::WeightData::of(weight).packed();
  const Array x = random.array(dtype, {tokens, columns}, kGpu);
  const test::Expected expected = test::reference_linear(x, plain);

  const GemmKind dense = {dtype, RowMap::Dense, Epilogue::Store};
  auto plans = plan::candidates(problem_of(dense, packed.layout, tokens), hardware);
  if (small) plans = one_of_each_kind(plans);
  std::vector<cuda::KernelSource> sources;
  for (const plan::GemmPlan& plan : plans) {
    sources.push_back(gemm_source(dense, packed.layout.encoding, plan.tiling));
    sources.back().text.insert(0, prelude);
  }
  cuda::preload(0, sources);
  for (std::size_t i = 0; i < plans.size(); ++i) {
    const test::Fenced out(dtype, {tokens, rows}, kGpu);
    synchronize(kGpu);
    launch({plans[i], &cuda::load(0, sources[i])}, {rows_of(x), packed, rows_of(out)}, hardware,
           nullptr);
    EXPECT_TRUE(test::matches_linear(out, expected)) << to_string(plans[i]);
    EXPECT_TRUE(out.fence_intact()) << to_string(plans[i]);
  }
}

/// Two SMs, so that a block that stays takes several pieces of work.
plan::Hardware small_budget() {
  plan::Hardware hardware = hardware_of(cuda::capabilities(0));
  hardware.sms = 2;
  return hardware;
}

TEST(GpuTilings, EveryCandidateIsRight) {
  TURNOUT_SKIP_WITHOUT_GPU();
  check_candidates(small_budget(), test::kNvfp4, DType::BFloat16, 4160);
  check_candidates(small_budget(), test::kW8, DType::Float16, 4128);
}

// The Small cases are for compute-sanitizer: other small shapes never get some of these kernels.
TEST(GpuTilings, SmallWithEachKindFedByTensor) {
  TURNOUT_SKIP_WITHOUT_GPU();
  check_candidates(small_budget(), test::kNvfp4, DType::BFloat16, 2368, true);
}

TEST(GpuTilings, SmallWithEachKindFedByThreads) {
  TURNOUT_SKIP_WITHOUT_GPU();
  check_candidates(small_budget(), test::kW8, DType::Float16, 1568, true);
}

// Each way of storing results, with a second target that starts within a panel.
TEST(GpuTilings, SmallWithEachKindAddsAndSplits) {
  TURNOUT_SKIP_WITHOUT_GPU();
  constexpr DType kType = DType::BFloat16;
  test::Random random(7);
  const test::PlainWeight plain = random.weight(test::kNvfp4, {200, 256});
  const Weight weight = plain.pack(kGpu);
  const format::PackedWeight packed = detail::WeightData::of(weight).packed();
  const Array x = random.array(kType, {17, 256}, kGpu);
  test::Expected twice = test::reference_linear(x, plain);
  for (double& value : twice.values) value *= 2;

  const plan::Hardware hardware = small_budget();
  const auto plans = plan::candidates({.weight = packed.layout, .rows = 17}, hardware);
  for (const plan::GemmPlan& plan : one_of_each_kind(plans)) {
    const auto gemm = [&](Epilogue epilogue) {
      return Gemm{plan, &cuda::load(0, gemm_source({kType, RowMap::Dense, epilogue},
                                                   packed.layout.encoding, plan.tiling))};
    };
    for (const i64 cut : {72, 131}) {
      const test::Fenced out(kType, {17, 200}, kGpu);
      synchronize(kGpu);
      const format::Target second = {packed, cut, rows_of(test::slice(out, 1, cut, 200))};
      launch(gemm(Epilogue::Split),
             {.x = rows_of(x),
              .weight = packed,
              .out = rows_of(test::slice(out, 1, 0, cut)),
              .further = {&second, 1}},
             hardware, nullptr);
      launch(gemm(Epilogue::Add), {rows_of(x), packed, rows_of(out)}, hardware, nullptr);
      EXPECT_TRUE(test::matches_linear(out, twice)) << to_string(plan);
      EXPECT_TRUE(out.fence_intact()) << to_string(plan);
    }
  }
}

TEST(GpuTilings, SmallSpread) {
  TURNOUT_SKIP_WITHOUT_GPU();
  const Array x = test::Random(8).array(DType::BFloat16, {2, 1088}, kGpu);
  const Array positions = test::make_array(DType::Int32, {2, 2}, {2, -1, 0, 1}, kGpu);
  const test::Fenced rows(DType::BFloat16, {3, 1088}, kGpu);
  synchronize(kGpu);
  launch(cuda::load(0, spread_source()),
         kernels::SpreadParams{static_cast<const u16*>(x.data()), 1088,
                               static_cast<const int*>(positions.data()), 2, 2,
                               static_cast<u16*>(rows.data()), 1088 / 8},
         nullptr);
  for (const auto& [row, token] : {std::pair{0, 1}, {1, 1}, {2, 0}}) {
    EXPECT_TRUE(
        test::same_bits(test::slice(rows, 0, row, row + 1), test::slice(x, 0, token, token + 1)));
  }
  EXPECT_TRUE(rows.fence_intact());
}

TEST(GpuTilings, CodeForOlderGpusIsRight) {
  TURNOUT_SKIP_WITHOUT_GPU();
  plan::Hardware hardware = small_budget();
  hardware.shared_bytes_per_sm = 100 * 1024;
  hardware.wgmma = false;
  hardware.clusters = false;
  hardware.tensor_copy = false;
  check_candidates(hardware, test::kNvfp4, DType::BFloat16, 4112, false,
                   "#define TURNOUT_SM90 0\n");
}

}  // namespace
}  // namespace turnout::gpu
