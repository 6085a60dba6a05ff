// The CPU's loops, which differ by the number of tokens and the activations' bits.
#include <cmath>

#include "ops/calls.hpp"
#include "support/checks.hpp"
#include "support/variants.hpp"
#include "turnout/linear.hpp"

namespace turnout::test {
namespace {

class CpuLoops : public OnVariant {
 protected:
  static constexpr std::int64_t kRows = 70;
  static constexpr std::int64_t kColumns = 384;

  [[nodiscard]] Array product(const Tensor& x, int bits) const {
    const Array out = make_array(dtype(), {x.shape()[0], kRows}, Values(x.shape()[0] * kRows));
    const Workspace workspace(linear_workspace_bytes(matrix_.packed, x.shape()[0], {bits}));
    Context context = workspace.context();
    context.numerics.activation_bits = bits;
    linear(x, matrix_.packed, std::nullopt, out, context);
    EXPECT_TRUE(workspace.fence_intact());
    return out;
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

TEST_P(CpuLoops, BitsDoNotDependOnTheBatch) {
  const Array x = Random(1).array(dtype(), {tokens(), kColumns});
  for (const int bits : {16, 8}) {
    const Array whole = product(x, bits);
    EXPECT_TRUE(matches_within(whole, expected(x), 0.02));
    for (std::int64_t first = 1; first < tokens(); ++first) {
      ASSERT_TRUE(
          same_bits(product(slice(x, 0, first, tokens()), bits), slice(whole, 0, first, tokens())))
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
  EXPECT_TRUE(matches_linear(product(x, 8), expected(x)));
}

TEST_P(CpuLoops, EightBitsNeverWrapAround) {
  Values values;
  for (std::int64_t token = 0; token < tokens(); ++token) {
    const double value = 126.5 + 0.25 * static_cast<double>(token >> 1);
    values.insert(values.end(), kColumns, token % 2 == 0 ? value : -value);
  }
  const Array x = make_array(dtype(), {tokens(), kColumns}, values);
  EXPECT_TRUE(matches_within(product(x, 8), expected(x), 0.01));
}

}  // namespace
}  // namespace turnout::test
