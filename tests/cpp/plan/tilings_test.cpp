// The planner may choose any candidate, so each must be right, and not only those that other tests'
// shapes happen to get.
#include <gtest/gtest.h>

#include <vector>

#include "backend/cuda/gemm.hpp"
#include "backend/cuda/moe_kernels.hpp"
#include "backend/cuda/plan/candidates.hpp"
#include "plan/forced.hpp"
#include "support/buffers.hpp"
#include "support/checks.hpp"
#include "support/devices.hpp"
#include "support/random.hpp"
#include "support/values.hpp"
#include "weight/weight_data.hpp"

namespace turnout::gpu {
namespace {

/// N ends inside a panel. K wraps around every ring, and ends inside a stage, or else a chunk.
void check_candidates(const plan::Hardware& hardware, const test::WeightKind& kind, DType dtype,
                      i64 columns, bool small = false) {
  const i64 tokens = small ? 17 : 275;
  const i64 rows = small ? 70 : 300;
  test::Random random(7);
  const test::PlainWeight plain = random.weight(kind, {rows, columns});
  const Weight weight = plain.pack(kGpu);
  const quant::PackedWeight packed = detail::WeightData::of(weight).packed();
  const Array x = random.array(dtype, {tokens, columns}, kGpu);
  const test::Expected expected = test::reference_linear(x, plain);

  const GemmKind dense = {dtype, RowMap::Dense, Epilogue::Store};
  auto plans = plan::candidates(problem_of(dense, packed.layout, tokens), hardware);
  if (small) plans = one_of_each_kind(plans);
  for (const Gemm& gemm : load_all(hardware, dense, packed.layout.encoding, plans)) {
    const test::Fenced out(dtype, {tokens, rows}, kGpu);
    synchronize(kGpu);
    launch(gemm, {rows_of(x), packed, rows_of(out)}, hardware, {});
    EXPECT_TRUE(test::matches_linear(out, expected)) << to_string(gemm.plan);
    EXPECT_TRUE(out.fence_intact()) << to_string(gemm.plan);
  }
}

TEST(GpuTilings, EveryCandidateIsRight) {
  TURNOUT_SKIP_WITHOUT_GPU();
  check_candidates(small_budget(), test::kNvfp4, DType::BFloat16, 4160);
  check_candidates(small_budget(), test::kW8, DType::Float16, 4128);
  check_candidates(small_budget(), test::kBf16, DType::BFloat16, 1088);
}

// The Small cases are for compute-sanitizer: other small shapes never get some of these kernels.
TEST(GpuTilings, SmallWithEachKindFedByTma) {
  TURNOUT_SKIP_WITHOUT_GPU();
  check_candidates(small_budget(), test::kNvfp4, DType::BFloat16, 2368, true);
}

TEST(GpuTilings, SmallWithEachKindFedByThreads) {
  TURNOUT_SKIP_WITHOUT_GPU();
  check_candidates(small_budget(), test::kW8, DType::Float16, 1568, true);
}

TEST(GpuTilings, SmallPermute) {
  TURNOUT_SKIP_WITHOUT_GPU();
  const Array x = test::Random(8).array(DType::BFloat16, {2, 1088}, kGpu);
  const Array positions = test::make_array(DType::Int32, {2, 2}, {2, -1, 0, 1}, kGpu);
  const test::Fenced rows(DType::BFloat16, {3, 1088}, kGpu);
  synchronize(kGpu);
  launch(cuda::load(0, PermuteKernel::source()),
         kernels::PermuteParams{static_cast<const u16*>(x.data()), 1088,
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
  check_candidates(without_hopper(), test::kNvfp4, DType::BFloat16, 4112);
}

}  // namespace
}  // namespace turnout::gpu
