// The fused layer, on grids of several sizes, so that runs start and end anywhere in a panel.
#include <gtest/gtest.h>

#include <algorithm>

#include "backend/cuda/experts.hpp"
#include "backend/cuda/logits.hpp"
#include "backend/cuda/plan/planner.hpp"
#include "base/fail.hpp"
#include "moe/moe_data.hpp"
#include "plan/experts_case.hpp"
#include "plan/forced.hpp"
#include "support/buffers.hpp"
#include "support/checks.hpp"
#include "support/devices.hpp"
#include "support/random.hpp"

namespace turnout::gpu {
namespace {

TEST(GpuFused, SmallWithSkippedAndRepeatedIds) {
  TURNOUT_SKIP_WITHOUT_GPU();
  ExpertsCase own(test::kNvfp4, test::kNvfp4, 40, 336, 144);
  own.check(DType::BFloat16, 5, {7, 7, 39, 0, 12, -1, 40, -1, -1, -1, 5, 7, -1, 3, 20}, 2);
  own.check(DType::BFloat16, 5, test::Values(15, -1), 2);
  own.check(DType::BFloat16, 2, test::Values(26, 39), 9);
  for (const i64 tokens : {1, 8, 9, 16})
    own.check_random(DType::BFloat16, tokens, static_cast<int>(own.random.integer(1, 9)), 12);
}

TEST(GpuFused, SmallWithWideExperts) {
  TURNOUT_SKIP_WITHOUT_GPU();
  ExpertsCase own(test::kW8, test::kNvfp4, 3, 96, 2320);
  own.check_random(DType::Float16, 1, 2, 7);
  own.check_random(DType::Float16, 11, 2, 7);
}

TEST(GpuFused, AnyTokensOnAnyGrid) {
  TURNOUT_SKIP_WITHOUT_GPU();
  for (const i64 width : {48, 704, 2112}) {
    ExpertsCase own(test::kNvfp4, test::kNvfp4, 10, 1552 - width / 3 / 16 * 16, width);
    for (i64 tokens = 1; tokens <= 16; ++tokens) {
      const auto top_k = static_cast<int>(own.random.integer(1, 4));
      own.check_random(DType::BFloat16, tokens, top_k, tokens % 3 == 0 ? 31 : 0);
    }
  }
}

TEST(GpuFused, EveryEncodingIsRight) {
  TURNOUT_SKIP_WITHOUT_GPU();
  const std::vector<test::WeightKind> kinds = test::all_weight_kinds();
  for (std::size_t turn = 0; turn < kinds.size(); ++turn) {
    const test::WeightKind& down = kinds[(turn + 5) % kinds.size()];
    if (kinds[turn].reordered || down.reordered) continue;
    SCOPED_TRACE(kinds[turn].name() + ", " + down.name());
    ExpertsCase(kinds[turn], down, 5, 384, 256)
        .check_random(turn % 2 == 0 ? DType::BFloat16 : DType::Float16,
                      static_cast<i64>(turn % 4 + 1), 3, 5);
  }
}

/// Small whole numbers make exact logits, with few values or with many.
void check_ties(i64 count, int top_k, const Routing& routing, i64 hidden, i64 tokens) {
  ExpertsCase own(test::kNvfp4, test::kNvfp4, count, hidden, 16);
  const auto whole_numbers = [&](i64 rows, i64 columns, double unit) {
    test::Values values(rows * hidden);
    for (i64 i = 0; i < rows * columns; ++i)
      values[i / columns * hidden + hidden - 1 - i % columns] =
          unit * static_cast<double>(own.random.integer(-2, 2));
    return test::make_array(DType::BFloat16, {rows, hidden}, values, kGpu);
  };
  const Array x = whole_numbers(tokens, hidden, 1);
  for (const i64 columns : {i64{1}, i64{4}, hidden}) {
    SCOPED_TRACE(concat(count, " experts, and logits of ", columns, " terms"));
    const MoE layer(Router(whole_numbers(count, columns, 1.0 / 64), top_k, routing), own.experts);
    const Array ids(DType::Int32, {tokens, top_k}, kGpu);
    const Array weights(DType::Float32, {tokens, top_k}, kGpu);
    const test::Workspace workspace(layer.workspace_bytes(tokens), kGpu);
    layer.route(x, ids, weights, workspace.context());
    EXPECT_TRUE(test::matches_moe(own.run(detail::whole_layer(layer), x, {}, {}, 3),
                                  test::reference_experts(x, own.first, own.down, ids, weights)));
  }
}

TEST(GpuFused, SmallChoosesAsTheRouterDoes) {
  TURNOUT_SKIP_WITHOUT_GPU();
  check_ties(300, 10, {.renormalize = false}, 80, 5);
}

TEST(GpuFused, ChoosesAsTheRouterDoes) {
  TURNOUT_SKIP_WITHOUT_GPU();
  check_ties(37, 5, {}, 4624, 1);
  check_ties(512, 15, {}, 48, 16);
  check_ties(130, 32, {.renormalize = false}, 112, 7);
  check_ties(256, 8, {Routing::Kind::SigmoidGroups, true, 8, 4}, 64, 3);
  check_ties(160, 6, {Routing::Kind::SigmoidGroups, false, 8, 3}, 64, 9);
}

TEST(Logits, TakeTheGemmOnlyForMuchWorkAndAlikeWithinABucket) {
  const KernelStore store(0, {.sms = 132});
  const auto kernel = [&](i64 experts, i64 hidden, i64 tokens) {
    const backend::LogitWeights weights = {{nullptr, {.rows = experts, .columns = hidden}}};
    return logits_kernel(store, weights, DType::BFloat16, tokens);
  };
  EXPECT_TRUE(kernel(256, 7168, 16));
  EXPECT_FALSE(kernel(256, 7168, 17));
  EXPECT_TRUE(kernel(8, 4096, 500));
  EXPECT_FALSE(kernel(8, 64, 5000));
  for (const i64 experts : {8, 36, 128}) {
    for (i64 tokens = 1; tokens < 600; ++tokens)
      ASSERT_EQ(kernel(experts, 2880, tokens), kernel(experts, 2880, plan::bucket(tokens)));
  }
}

TEST(GpuFused, SmallLayerHasTheBitsOfItsTwoSteps) {
  TURNOUT_SKIP_WITHOUT_GPU();
  ExpertsCase own(test::kNvfp4, test::kNvfp4, 20, 1168, 80);
  const MoE layer(Router(own.random.array(DType::Float32, {20, 1168}, kGpu, 0.03), 3), own.experts);
  for (const i64 tokens : {1, 5, 35}) {
    const Array x = own.random.array(DType::BFloat16, {tokens, 1168}, kGpu);
    const Array ids(DType::Int32, {tokens, 3}, kGpu);
    const Array weights(DType::Float32, {tokens, 3}, kGpu);
    const Array whole(x.dtype(), x.shape(), kGpu);
    const Array in_steps(x.dtype(), x.shape(), kGpu);
    const test::Workspace workspace(layer.workspace_bytes(tokens), kGpu);
    layer(x, whole, workspace.context());
    layer.route(x, ids, weights, workspace.context());
    layer.experts(x, ids, weights, in_steps, workspace.context());
    EXPECT_TRUE(test::same_bits(whole, in_steps));
  }
}

}  // namespace
}  // namespace turnout::gpu
