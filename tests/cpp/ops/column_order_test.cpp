// Weights whose columns are stored in an order of their own.
#include <algorithm>

#include "ops/calls.hpp"
#include "ops/trial.hpp"
#include "support/checks.hpp"
#include "support/variants.hpp"
#include "turnout/linear.hpp"
#include "turnout/projections.hpp"

namespace turnout::test {
namespace {

TURNOUT_SUITE_OF_VARIANTS(ColumnOrder, {kReordered}, {kBFloat16, kFloat16}, {1, 19, 700});

TEST_P(ColumnOrder, Linear) {
  for (const std::int64_t columns : {96, 1088}) {
    const Matrix matrix(kind(), {130, columns}, device());
    EXPECT_TRUE(LinearCall(matrix, dtype(), tokens(), {.inputs = Placement::PaddedRows}).check());
  }
}

TEST_P(ColumnOrder, EachWeightOfAPairHasItsOwnInAGraph) {
  Trial trial(device(), 2);
  const Matrix first(trial.random.weight(kind(), {70, 128}), device());
  const Fenced x = trial.input(dtype(), {tokens(), 128});
  for (const WeightKind& other : {kind(), kW8}) {
    const Matrix second(trial.random.weight(other, {64, 128}), device());
    const Fenced left = trial.output(dtype(), {tokens(), 70});
    const Fenced right = trial.output(dtype(), {tokens(), 64});
    const std::size_t bytes = projection_workspace_bytes(first.packed, tokens()) +
                              projection_workspace_bytes(second.packed, tokens());
    ASSERT_TRUE(trial.run(bytes, [&](const Context& context) {
      linear_pair(x, first.packed, second.packed, left, right, context);
    }));
    EXPECT_TRUE(matches_linear(left, reference_linear(x, first.plain)));
    EXPECT_TRUE(matches_linear(right, reference_linear(x, second.plain)));
  }
}

TEST_P(ColumnOrder, EitherWeightOfALayer) {
  Random random(1);
  const Array router = random.array(kBFloat16, {3, 256}, {}, 0.1);
  for (const auto& [first, down] : {std::pair(kind(), kind()), {kind(), kW8}, {kW8, kind()}}) {
    const Layer layer(router, random.weight(first, {3, 256, 256}),
                      random.weight(down, {3, 256, 128}), {2}, device());
    EXPECT_TRUE(ExpertsCall(layer, dtype(), tokens()).check());
  }
}

TURNOUT_SUITE_ON_BOTH_DEVICES(ColumnOrders);

// So large that a GPU permutes the rows, or takes 8 bits if it may.
TEST_P(ColumnOrders, LargeBatches) {
  const std::int64_t tokens = device().is_cuda() ? 2048 : 50;
  const Layer layer(kReordered, {.experts = 2, .hidden = 1024, .intermediate = 1024}, device());
  ExpertsCall call(layer, kBFloat16, tokens);
  ASSERT_TRUE(call.check());
  const Expected in_halves = {read(call.out()), Values(tokens * 1024, 100)};
  const Numerics eight = {.activation_bits = 8};
  const Workspace workspace(layer.moe.workspace_bytes(tokens, eight), device());
  Context context = workspace.context();
  context.numerics = eight;
  call.out().reset();
  call.run(context);
  synchronize(device());
  EXPECT_TRUE(matches_within(call.out(), in_halves, 0.1));
  EXPECT_TRUE(workspace.fence_intact());
}

TEST_P(ColumnOrders, ComeBackWithTheValues) {
  const Matrix stack(kReordered, {3, 5, 96}, device());
  Values expected;
  for (int row = 5; row < 15; ++row)
    std::ranges::copy(stack.plain.decode_row(row / 5, row % 5), std::back_inserter(expected));
  const Weight last = stack.packed.slice(0, 1, 3);
  EXPECT_TRUE(has_values(last.dequantize(), expected));
  const PlainWeight saved = {Format::W4, last.to_codes()};
  EXPECT_TRUE(has_values(saved.pack(device()).dequantize(), expected));
}

// The caller may have written anything there.
TEST_P(ColumnOrders, WildOrdersStayInBounds) {
  const WeightLayout layout(Format::W4, {64, 64}, {.reordered = true});
  Values bytes(layout.nbytes());
  std::fill(bytes.end() - 64, bytes.end(), 0xf0);
  const Array memory = copy_to(device(), make_array(DType::UInt8, {std::ssize(bytes)}, bytes));
  const Array x = Random(1).array(kBFloat16, {3, 64});
  EXPECT_TRUE(has_values(run_linear(x, layout.view(memory)), Values(192)));
}

}  // namespace
}  // namespace turnout::test
