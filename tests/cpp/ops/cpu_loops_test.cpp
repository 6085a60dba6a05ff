// The CPU's loops, which differ by the number of tokens and the activations' bits.
#include <algorithm>
#include <cmath>

#include "ops/calls.hpp"
#include "support/checks.hpp"
#include "support/variants.hpp"
#include "turnout/linear.hpp"

namespace turnout::test {
namespace {

Array product_of(const Tensor& x, const Matrix& matrix, const Numerics& numerics) {
  const std::int64_t tokens = x.shape()[0];
  const std::int64_t rows = matrix.packed.shape()[0];
  const Array out = make_array(x.dtype(), {tokens, rows}, Values(tokens * rows));
  const Workspace workspace(linear_workspace_bytes(matrix.packed, tokens, numerics));
  Context context = workspace.context();
  context.numerics = numerics;
  linear(x, matrix.packed, std::nullopt, out, context);
  EXPECT_TRUE(workspace.fence_intact());
  return out;
}

class CpuLoops : public OnVariant {
 protected:
  static constexpr std::int64_t kMany = 67;   ///< Tokens enough for any expanded loop.
  static constexpr std::int64_t kRows = 134;  ///< Rows enough to take 8 bits.
  static constexpr std::int64_t kColumns = 640;

  [[nodiscard]] Array product(const Tensor& x, const Numerics& numerics) const {
    return product_of(x, matrix_, numerics);
  }
  [[nodiscard]] Expected expected(const Tensor& x) const {
    return reference_linear(x, matrix_.plain);
  }

 private:
  Matrix matrix_ = {kind(), {kRows, kColumns}, device()};
};

INSTANTIATE_TEST_SUITE_P(Cpu, CpuLoops,
                         ::testing::ValuesIn(variants(Device::cpu(), all_weight_kinds(),
                                                      {kBFloat16, kFloat32}, {14})),
                         ::testing::PrintToStringParamName());

TEST_P(CpuLoops, InvariantBitsDoNotDependOnTheBatch) {
  const Array x = Random(1).array(dtype(), {kMany, kColumns});
  for (const int bits : {16, 8}) {
    const Array whole = product(x, {bits, true});
    EXPECT_TRUE(matches_within(whole, expected(x), 0.02));
    for (std::int64_t first = kMany - tokens(); first < kMany; ++first) {
      ASSERT_TRUE(same_bits(product(slice(x, 0, first, kMany), {bits, true}),
                            slice(whole, 0, first, kMany)))
          << bits << " bits, from token " << first;
    }
  }
}

TEST_P(CpuLoops, EightBitsHoldBytesTimesAPowerOfTwo) {
  Random random(2);
  Values values;
  for (std::int64_t group = 0; group < tokens() * kColumns / 32; ++group) {
    const int exponent = static_cast<int>(random.integer(-9, -5));
    for (int i = 0; i < 32; ++i) values.push_back(std::ldexp(random.integer(-127, 127), exponent));
  }
  const Array x = make_array(dtype(), {tokens(), kColumns}, values);
  EXPECT_TRUE(matches_linear(product(x, {8, true}), expected(x)));
}

TEST_P(CpuLoops, EightBitsNeverWrapAround) {
  Values values;
  for (std::int64_t token = 0; token < kMany; ++token) {
    const double value = 126.5 + 0.25 * static_cast<double>(token % 14 >> 1);
    values.insert(values.end(), kColumns, token % 2 == 0 ? value : -value);
  }
  const Array x = make_array(dtype(), {kMany, kColumns}, values);
  EXPECT_TRUE(matches_within(product(x, {8, true}), expected(x), 0.01));
  EXPECT_TRUE(matches_within(product(x, {8}), expected(x), 0.04));
}

/// Some paths add products in 16 bits, which the largest codes come nearest to passing.
TEST_P(CpuLoops, EightBitsHoldTheLargestSums) {
  constexpr double kLargestE2M1Pair = 0x77;
  PlainWeight plain = Random(7).weight(kind(), {kRows, 128});
  Array& codes = plain.codes.codes;
  if (codes.dtype() != DType::UInt8 && codes.dtype() != DType::Int8) return;
  const auto [lowest, highest] = std::ranges::minmax(read(codes));
  Values values;
  for (std::int64_t token = 0; token < tokens(); ++token)
    values.insert(values.end(), 128, token % 2 == 0 ? 127 : -127);
  const Array x = make_array(dtype(), {tokens(), 128}, values);
  for (const double code : {lowest, highest, std::min(highest, kLargestE2M1Pair)}) {
    codes = make_array(codes.dtype(), codes.shape(), Values(codes.element_count(), code));
    const Array out = product_of(x, {plain, device()}, {8, true});
    EXPECT_TRUE(matches_within(out, reference_linear(x, plain), 0.005)) << code;
  }
}

TEST_P(CpuLoops, TilesMayBeCutShort) {
  for (const std::int64_t count : {16, 32, 35, 49, 65}) {
    const Array x = Random(count).array(dtype(), {count, kColumns});
    const Expected exact = expected(x);
    EXPECT_TRUE(matches_linear(product(x, {16}), exact)) << count;
    EXPECT_TRUE(matches_within(product(x, {8}), exact, 0.025)) << count;
  }
}

/// The rows of a narrow product are read where they lie, and those of a wide one are staged.
TEST_P(CpuLoops, ManyTokensMayLieAnywhere) {
  constexpr std::int64_t kWide = 1100;
  const Matrix wide(kind(), {kWide, 128}, device());
  const Matrix narrow(kind(), {kRows, 128}, device());
  const Array all = Random(6).array(dtype(), {kMany, 131});
  const Tensor x = slice(all, 1, 3, 131);
  for (const Matrix* matrix : {&wide, &narrow})
    EXPECT_TRUE(matches_linear(product_of(x, *matrix, {16}), reference_linear(x, matrix->plain)));
}

TEST_P(CpuLoops, NoTokenAffectsAnother) {
  Random random(3);
  Values values;
  for (std::int64_t i = 0; i < kMany * kColumns; ++i)
    values.push_back(static_cast<double>(random.integer(-99, 99)) / 64);
  const Array plain = make_array(dtype(), {kMany, kColumns}, values);
  values[300] = NAN;
  values[kColumns + 600] = INFINITY;
  values[2 * kColumns] = 1e20;
  std::fill_n(values.begin() + 3 * kColumns, kColumns, 0);
  const Array odd = make_array(dtype(), {kMany, kColumns}, values);
  for (const int bits : {16, 8}) {
    const Array out = product(odd, {bits});
    EXPECT_TRUE(same_bits(slice(out, 0, 4, kMany), slice(product(plain, {bits}), 0, 4, kMany)));
    const Values results = read(out);
    for (std::int64_t row = 0; row < kRows; ++row) {
      EXPECT_TRUE(std::isnan(results[row]));
      EXPECT_FALSE(std::isfinite(results[kRows + row]));
      EXPECT_TRUE(std::isfinite(results[2 * kRows + row]));
      EXPECT_EQ(results[3 * kRows + row], 0);
    }
  }
}

/// A block's scale says nothing of one row's codes, nor that of zeros of their neighbours.
TEST(CpuE4M3, EightBitsFollowEachRowsOwnCodes) {
  constexpr std::int64_t kSide = 256;
  Random random(5);
  Values codes;
  for (std::int64_t i = 0; i < kSide * kSide; ++i) {
    const bool is_zero = i >= kSide * kSide / 2 && i % kSide < 128;
    const auto bits = random.integer(0, 6 + i / kSide % 16 * 8) + 128 * random.integer(0, 1);
    codes.push_back(is_zero ? 0 : static_cast<double>(bits));
  }
  const PlainWeight plain{Format::Fp8,
                          {make_array(DType::Float8E4M3, {kSide, kSide}, codes),
                           make_array(kFloat32, {2, 2}, {0x1p-20, 0x3p-20, 0x1p40, 0x1p-20})}};
  const Matrix matrix(plain, Device::cpu());
  for (const DType dtype : {kBFloat16, kFloat32}) {
    const Array x = random.array(dtype, {70, kSide});
    const Values got = read(product_of(x, matrix, {8}));
    const Values exact = reference_linear(x, plain).values;
    for (std::int64_t row = 0; row < kSide; ++row) {
      double error = 0;
      double norm = 0;
      for (std::size_t i = row; i < exact.size(); i += kSide) {
        error += std::pow(got[i] - exact[i], 2);
        norm += std::pow(exact[i], 2);
      }
      ASSERT_LT(std::sqrt(error / norm), 0.025) << "row " << row;
    }
  }
}

/// Rows of several slabs, and more panels and tokens than one task takes.
TEST(CpuBlocks, CoverALargeProduct) {
  constexpr std::int64_t kTokens = 515;
  constexpr std::int64_t kRows = 520;
  constexpr std::int64_t kColumns = 2240;
  const Array x = Random(4).array(kBFloat16, {kTokens, kColumns});
  for (const WeightKind& kind : {kNvfp4, kMxfp8}) {
    const Matrix matrix(kind, {kRows, kColumns}, Device::cpu());
    const Expected exact = reference_linear(x, matrix.plain);
    EXPECT_TRUE(matches_linear(product_of(x, matrix, {16}), exact));
    EXPECT_TRUE(matches_within(product_of(x, matrix, {8}), exact, 0.025));
  }
}

}  // namespace
}  // namespace turnout::test
