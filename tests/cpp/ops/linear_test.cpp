#include "turnout/linear.hpp"

#include <cmath>

#include "ops/calls.hpp"
#include "support/checks.hpp"
#include "support/variants.hpp"

namespace turnout::test {
namespace {

using std::int64_t;

TURNOUT_SUITE_OF_VARIANTS(LinearFormats, all_weight_kinds(), {kBFloat16, kFloat16, kFloat32},
                          {3, 300});

TEST_P(LinearFormats, MatchesTheReference) {
  EXPECT_TRUE(LinearCall({kind(), {1100, 384}, device()}, dtype(), tokens()).check());
}

TURNOUT_SUITE_OF_VARIANTS(LinearTokens, {kNvfp4, kW8}, {kBFloat16},
                          {0, 1, 2, 3, 8, 16, 17, 24, 33, 64, 100, 129, 256, 300, 1000, 3000});

// Enough rows for several tiles on each SM.
TEST_P(LinearTokens, ManyOutputs) {
  const int64_t rows = device().is_cuda() ? 4163 : 323;
  const Matrix matrix(kind(), {rows, 608}, device());
  EXPECT_TRUE(LinearCall(matrix, dtype(), tokens(), {.bias_dtype = dtype()}).check());
}

// So few rows that K is split.
TEST_P(LinearTokens, ManyInputs) {
  EXPECT_TRUE(LinearCall({kind(), {130, 4128}, device()}, dtype(), tokens()).check());
}

TURNOUT_SUITE_OF_VARIANTS(
    LinearShapes,
    {kNvfp4, kMxfp4, {Format::W8, kPerRow}, {Format::W4, kPerRow, kFloat32, true}, kFp8, kBf16},
    {kBFloat16, kFloat32}, {5, 70});

TEST_P(LinearShapes, AnyRowsAndColumns) {
  for (const int64_t rows : {1, 2, 15, 65, 129}) {
    for (const int64_t groups : {1, 3, 7, 67}) {
      const Matrix matrix(kind(), {rows, groups * kind().column_multiple()}, device());
      ASSERT_TRUE(LinearCall(matrix, dtype(), tokens(), {.bias_dtype = kFloat32}).check());
    }
  }
}

// In place, NaN follows each row within the same 16 bytes.
TEST_P(LinearShapes, ReadsNothingBeyondARow) {
  const Matrix matrix(kind(), {65, int64_t{67} * kind().column_multiple()}, device());
  EXPECT_TRUE(LinearCall(matrix, dtype(), tokens(), {.inputs = Placement::PaddedRows}).check());
}

TEST_P(LinearShapes, NoColumnsGiveTheBias) {
  const Matrix matrix(kind(), {65, 0}, device());
  EXPECT_TRUE(LinearCall(matrix, dtype(), tokens()).check());
  EXPECT_TRUE(LinearCall(matrix, dtype(), tokens(), {.bias_dtype = dtype()}).check());
}

TEST_P(LinearShapes, NoRowsWriteNothing) {
  EXPECT_TRUE(LinearCall({kind(), {0, 64}, device()}, dtype(), tokens()).check());
}

TURNOUT_SUITE_OF_VARIANTS(LinearInputs, {kNvfp4}, {kBFloat16, kFloat16, kFloat32}, {6, 70});

TEST_P(LinearInputs, BiasOfAnyFloatType) {
  const Matrix matrix(kind(), {129, 112}, device());
  for (const DType bias : {kBFloat16, kFloat16, kFloat32}) {
    EXPECT_TRUE(LinearCall(matrix, dtype(), tokens(), {.bias_dtype = bias}).check())
        << "with a bias of " << to_string(bias);
  }
}

TEST_P(LinearInputs, AnyPlacement) {
  const Matrix matrix(kind(), {130, 112}, device());
  for (const Placement placement : kPlacements) {
    EXPECT_TRUE(LinearCall(matrix, dtype(), tokens(), {.inputs = placement, .bias_dtype = dtype()})
                    .check());
    EXPECT_TRUE(LinearCall(matrix, dtype(), tokens(), {.outputs = placement}).check());
  }
}

TEST_P(LinearInputs, LeadingAxes) {
  const Matrix matrix(kind(), {129, 112}, device());
  const Array batch = Random(1).array(dtype(), {2, 1, tokens(), 112}, device());
  const Tensor vector(batch.data(), dtype(), {112}, device());
  const Tensor repeated(batch.data(), dtype(), {tokens(), 112}, {0, 1}, device());
  const Tensor uneven = slice(batch, 2, 1, 1 + tokens() / 2);
  for (const Tensor& x : {Tensor(batch), vector, repeated, uneven}) {
    EXPECT_TRUE(matches_linear(run_linear(x, matrix.packed), reference_linear(x, matrix.plain)))
        << to_string(x.shape()) << " with strides " << to_string(x.strides());
  }
}

TEST_P(LinearInputs, InputAndOutputMayShareRows) {
  const Matrix matrix(kind(), {128, 112}, device());
  const Array both = Random(1).array(dtype(), {tokens(), 240}, device());
  const Tensor x = slice(both, 1, 0, 112);
  const Tensor out = slice(both, 1, 112, 240);
  const Expected expected = reference_linear(x, matrix.plain);
  const Workspace workspace(linear_workspace_bytes(matrix.packed, tokens()), device());
  linear(x, matrix.packed, std::nullopt, out, workspace.context());
  EXPECT_TRUE(matches_linear(out, expected));
}

TEST_P(LinearInputs, NanStaysInItsToken) {
  const Matrix matrix(kind(), {129, 112}, device());
  Values values = read(Random(1).array(dtype(), {tokens(), 112}));
  values[111] = std::nan("");
  const Array x = make_array(dtype(), {tokens(), 112}, values);
  const Array out = run_linear(x, matrix.packed);
  for (const double value : read(slice(out, 0, 0, 1))) ASSERT_TRUE(std::isnan(value));
  EXPECT_TRUE(matches_linear(slice(out, 0, 1, tokens()),
                             reference_linear(slice(x, 0, 1, tokens()), matrix.plain)));
}

TURNOUT_SUITE_ON_BOTH_DEVICES(Linear);

TEST_P(Linear, WorkspaceNeverShrinksWithMoreTokens) {
  const Matrix matrix(kNvfp4, {129, 112}, device());
  for (int64_t tokens = 1; tokens < 2000; ++tokens) {
    ASSERT_LE(linear_workspace_bytes(matrix.packed, tokens - 1),
              linear_workspace_bytes(matrix.packed, tokens))
        << tokens;
  }
}

TEST_P(Linear, RunsAfterPrepare) {
  const Matrix matrix(kNvfp4, {129, 112}, device());
  prepare_linear(matrix.packed, kBFloat16, 20);
  EXPECT_TRUE(LinearCall(matrix, kBFloat16, 20).check());
}

}  // namespace
}  // namespace turnout::test
