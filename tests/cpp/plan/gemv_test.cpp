// The GEMV kernels on two SMs, so that a block takes many items, in several rounds.
#include "backend/cuda/plan/gemv.hpp"

#include <gtest/gtest.h>

#include "backend/cuda/kernel_store.hpp"
#include "plan/forced.hpp"
#include "support/buffers.hpp"
#include "support/checks.hpp"
#include "support/devices.hpp"
#include "support/random.hpp"
#include "weight/weight_data.hpp"

namespace turnout::gpu {
namespace {

void check_gemv(const test::WeightKind& kind, DType dtype, i64 tokens, i64 columns, int warps) {
  constexpr i64 kRows = 600;
  SCOPED_TRACE(kind.name());
  test::Random random(3);
  const test::PlainWeight plain = random.weight(kind, {kRows, columns});
  const Weight weight = plain.pack(kGpu);
  const quant::PackedWeight packed = detail::WeightData::of(weight).packed();
  const Array x = random.array(dtype, {tokens, columns}, kGpu);
  const GemmKind dense = {dtype, RowMap::Dense, Epilogue::Store};
  const auto plan = plan::gemv_with(warps, problem_of(dense, packed.layout, tokens), share_of(0));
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
    check_gemv(kind, turn % 2 == 0 ? DType::BFloat16 : DType::Float16, turn % 7 + 1, 384,
               turn % 7 < 2 ? plan::kManyGemvWarps : plan::kFewGemvWarps);
    check_gemv(kind, turn % 3 == 0 ? DType::BFloat16 : DType::Float16, turn % 8 + 9, 384,
               plan::kFewGemvWarps);
    ++turn;
  }
}

TEST(GpuGemv, SmallWithAnOddNumberOfChunks) {
  TURNOUT_SKIP_WITHOUT_GPU();
  check_gemv(test::kNvfp4, DType::BFloat16, 3, 1216, plan::kFewGemvWarps);
  check_gemv(test::kNvfp4, DType::BFloat16, 7, 320, plan::kManyGemvWarps);
  check_gemv(test::kNvfp4, DType::BFloat16, 13, 320, plan::kManyGemvWarps);
  check_gemv({Format::W4, 64, DType::Float16, true}, DType::Float16, 8, 64, plan::kFewGemvWarps);
}

}  // namespace
}  // namespace turnout::gpu
