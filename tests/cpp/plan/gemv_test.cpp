// The GEMV kernels on two SMs, so that a block takes many items, in several rounds.
#include "backend/cuda/plan/gemv.hpp"

#include <gtest/gtest.h>

#include <algorithm>

#include "backend/cuda/experts.hpp"
#include "moe/moe_data.hpp"
#include "plan/forced.hpp"
#include "support/buffers.hpp"
#include "support/checks.hpp"
#include "support/devices.hpp"
#include "support/random.hpp"
#include "weight/weight_data.hpp"

namespace turnout::gpu {
namespace {

void check_gemv(const test::WeightKind& kind, DType dtype, i64 tokens, i64 columns) {
  constexpr i64 kRows = 600;
  SCOPED_TRACE(kind.name());
  test::Random random(3);
  const test::PlainWeight plain = random.weight(kind, {kRows, columns});
  const Weight weight = plain.pack(kGpu);
  const quant::PackedWeight packed = detail::WeightData::of(weight).packed();
  const Array x = random.array(dtype, {tokens, columns}, kGpu);
  const GemmKind dense = {dtype, RowMap::Dense, Epilogue::Store};
  const auto plan = plan::plan_gemv(problem_of(dense, packed.layout, tokens), share_of(0));
  ASSERT_TRUE(plan.has_value());
  const test::Fenced out(dtype, {tokens, kRows}, kGpu);
  synchronize(kGpu);
  launch(make_gemm(dense, packed.layout, plan.value_or(plan::GemmPlan()), loading(0)),
         {rows_of(x), packed, rows_of(out)}, small_budget(), {});
  EXPECT_TRUE(test::matches_linear(out, test::reference_linear(x, plain)));
  EXPECT_TRUE(out.fence_intact());
}

TEST(GpuGemv, EveryEncodingIsRight) {
  TURNOUT_SKIP_WITHOUT_GPU();
  for (i64 turn = 0; const test::WeightKind& kind : test::all_weight_kinds()) {
    check_gemv(kind, turn % 2 == 0 ? DType::BFloat16 : DType::Float16, turn % 7 + 1, 384);
    ++turn;
  }
}

TEST(GpuGemv, SmallWithAnOddNumberOfChunks) {
  TURNOUT_SKIP_WITHOUT_GPU();
  check_gemv(test::kNvfp4, DType::BFloat16, 3, 1216);
  check_gemv({Format::W4, 64, DType::Float16, true}, DType::Float16, 8, 64);
}

TEST(GpuGemv, SmallExpertsWithSkippedAndRepeatedIds) {
  TURNOUT_SKIP_WITHOUT_GPU();
  constexpr DType kType = DType::BFloat16;
  test::Random random(4);
  const test::PlainWeight first = random.weight(test::kNvfp4, {40, 256, 320});
  const test::PlainWeight down = random.weight(test::kNvfp4, {40, 320, 128});
  const Experts experts(first.pack(kGpu), down.pack(kGpu));
  const backend::ExpertsOp op = {detail::ExpertsData::of(experts).packed, 5};
  const KernelStore store(0, small_budget());
  const BatchKind batch = {kType, kType, 3};
  ASSERT_EQ(std::ranges::count(ExpertKernels::sources(store, op, batch), "turnout_gemv",
                               &cuda::KernelSource::name),
            2);
  const Array x = random.array(kType, {3, 320}, kGpu);
  const Array weights = random.array(DType::Float32, {3, 5}, kGpu);
  const test::Fenced scratch(DType::UInt8, {static_cast<i64>(experts_scratch_bytes(op, 3, {}))},
                             kGpu);
  for (const test::Values& chosen :
       {test::Values{7, 7, 39, 0, 12, -1, 40, -1, -1, -1, 5, 7, -1, 3, 20}, test::Values(15, -1)}) {
    const Array ids = test::make_array(DType::Int64, {3, 5}, chosen, kGpu);
    const test::Fenced out(kType, x.shape(), kGpu);
    synchronize(kGpu);
    ExpertKernels::load(store, op, batch)
        .run(op, {rows_of(x), rows_of(out), rows_of(ids), rows_of(weights)},
             {nullptr, Arena(scratch.data())});
    EXPECT_TRUE(test::matches_moe(out, test::reference_experts(x, first, down, ids, weights)));
    EXPECT_TRUE(out.fence_intact() && scratch.fence_intact());
  }
}

}  // namespace
}  // namespace turnout::gpu
