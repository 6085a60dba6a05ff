// The planner may choose any candidate, so each must be right, and not only those that other tests'
// shapes happen to get.
#include <gtest/gtest.h>

#include <string>
#include <vector>

#include "ops/gpu/gemm.hpp"
#include "ops/weight_data.hpp"
#include "plan/candidates.hpp"
#include "support/buffers.hpp"
#include "support/checks.hpp"
#include "support/devices.hpp"
#include "support/random.hpp"

namespace turnout::gpu {
namespace {

constexpr Device kGpu = Device::cuda();

Rows rows_of(const Tensor& matrix) {
  return {matrix.data(), matrix.dtype(), matrix.shape()[0], matrix.shape()[1], matrix.strides()[0]};
}

/// N ends inside a panel. K wraps around every ring, and ends inside a stage, or else a chunk.
void check_every_candidate(const plan::Hardware& hardware, const test::WeightKind& kind,
                           DType dtype, i64 columns, const std::string& prelude = "") {
  constexpr i64 kTokens = 275;
  constexpr i64 kRows = 300;
  test::Random random(7);
  const test::PlainWeight plain = random.weight(kind, {kRows, columns});
  const Weight weight = plain.pack(kGpu);
  const format::PackedWeight packed = detail::WeightData::of(weight).packed();
  const Array x = random.array(dtype, {kTokens, columns}, kGpu);
  const test::Expected expected = test::reference_linear(x, plain);

  const GemmKind dense = {dtype, RowMap::Dense, Epilogue::Store};
  const auto plans = plan::candidates(problem_of(dense, packed.layout, kTokens), hardware);
  std::vector<cuda::KernelSource> sources;
  for (const plan::GemmPlan& plan : plans) {
    sources.push_back(gemm_source(dense, packed.layout.encoding, plan.tiling));
    sources.back().text.insert(0, prelude);
  }
  cuda::preload(0, sources);
  for (std::size_t i = 0; i < plans.size(); ++i) {
    const test::Fenced out(dtype, {kTokens, kRows}, kGpu);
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
  check_every_candidate(small_budget(), test::kNvfp4, DType::BFloat16, 4160);
  check_every_candidate(small_budget(), test::kW8, DType::Float16, 4128);
}

TEST(GpuTilings, CodeForOlderGpusIsRight) {
  TURNOUT_SKIP_WITHOUT_GPU();
  plan::Hardware hardware = small_budget();
  hardware.shared_bytes_per_sm = 100 * 1024;
  hardware.wgmma = false;
  hardware.clusters = false;
  hardware.tensor_copy = false;
  check_every_candidate(hardware, test::kNvfp4, DType::BFloat16, 4112, "#define TURNOUT_SM90 0\n");
}

}  // namespace
}  // namespace turnout::gpu
