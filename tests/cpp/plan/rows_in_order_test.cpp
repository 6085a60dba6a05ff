// A gathered product whose rows turn out to be in order takes a GEMM of its own.
#include <gtest/gtest.h>

#include <algorithm>

#include "backend/cuda/gather.hpp"
#include "backend/cuda/plan/planner.hpp"
#include "plan/forced.hpp"
#include "support/buffers.hpp"
#include "support/checks.hpp"
#include "support/devices.hpp"
#include "support/random.hpp"
#include "turnout/gather.hpp"

namespace turnout::gpu {
namespace {

TEST(GpuSmallRowsInOrder, AndNearlySoAreRight) {
  TURNOUT_SKIP_WITHOUT_GPU();
  if (!small_budget().wgmma) GTEST_SKIP() << "rows in order need TMA";
  constexpr DType kHalf = DType::BFloat16;
  constexpr int kSlots = 1100;
  constexpr int kMatrices = 4;
  constexpr int kDepth = 128;
  constexpr int kWidth = 136;
  constexpr int kStride = kDepth + 8;
  plan::Hardware slow = small_budget();
  slow.clock_hertz = 1e3;
  const KernelStore store(0, slow);
  GemmKind kind = {kHalf, RowMap::Scattered, Epilogue::Store, Weights::AlongK};
  const quant::Layout layout = {
      .encoding = {}, .experts = kMatrices, .rows = kWidth, .columns = kDepth};
  ASSERT_TRUE(plan::looks_for_order(problem_of(kind, layout, kSlots),
                                    store.plan_for(kind, layout, kSlots), slow));
  kind.row_map = RowMap::Grouped;
  ASSERT_FALSE(store.plan_for(kind, layout, kSlots).splits_k());

  test::Random random(3);
  const Array a = random.array(kHalf, {kSlots, kStride}, kGpu);
  const Array b = random.array(kHalf, {kMatrices, kWidth, kDepth}, kGpu);
  const Tensor a_view(a.data(), kHalf, {kSlots, 1, kDepth}, {kStride, kStride, 1}, kGpu);
  const Tensor b_view(b.data(), kHalf, {kMatrices, kDepth, kWidth}, {kWidth * kDepth, 1, kDepth},
                      kGpu);
  backend::StridedProduct product = {
      .gathering = {{{}, {}, kSlots}, {{nullptr, 4, true}, {}, kMatrices}, kSlots, 1},
      .depth = kDepth,
      .columns = kWidth,
      .a = a.data(),
      .a_rows = {1, {kSlots}, {kStride}},
      .a_depth_stride = 1,
      .b = b.data(),
      .b_matrices = {1, {kMatrices}, {kWidth * kDepth}},
      .b_depth_stride = 1,
      .b_column_stride = kDepth,
      .begins = {},
      .ends = {}};
  product.gathering.lhs.axes = product.gathering.rhs.axes = {1, {kSlots}, {1}};

  // One matrix has no rows, and the last slots are padding. Then one pair is out of order, which
  // may lie across the sort's two blocks.
  test::Values ids(kSlots, -1);
  std::fill_n(ids.begin(), 1090, 3);
  std::fill_n(ids.begin(), 550, 2);
  std::fill_n(ids.begin(), 17, 0);
  for (const int swapped : {0, 17, 550, 1090}) {
    test::Values own = ids;
    if (swapped > 0) std::swap(own[swapped - 1], own[swapped]);
    const Array rhs = test::make_array(DType::Int32, {kSlots}, own, kGpu);
    product.gathering.rhs.values.data = rhs.data();
    const std::size_t bytes = gather_mm_sizes(a_view, b_view, {.rhs = rhs}).workspace_bytes;
    const test::Fenced scratch(DType::UInt8, {static_cast<i64>(bytes)}, kGpu);
    const test::Fenced expected(kHalf, {kSlots, 1, kWidth}, kGpu);
    const test::Fenced out(kHalf, {kSlots, 1, kWidth}, kGpu);
    turnout::gather_mm(a_view, b_view, {.rhs = rhs}, expected, {nullptr, scratch.data(), bytes});
    gather_mm(store, product, {out.data(), kHalf, kSlots, kWidth, kWidth},
              {nullptr, Arena(scratch.data())});
    EXPECT_TRUE(test::matches_linear(out, {test::read(expected), test::Values(kSlots * kWidth)}))
        << swapped;
    EXPECT_TRUE(out.fence_intact() && scratch.fence_intact());
  }
}

}  // namespace
}  // namespace turnout::gpu
