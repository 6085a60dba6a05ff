// A small case of every GPU kernel, for compute-sanitizer: --gtest_filter='Gpu*Small*'.
#include "ops/calls.hpp"
#include "support/checks.hpp"
#include "support/variants.hpp"

namespace turnout::test {
namespace {

TURNOUT_SUITE_OF_VARIANTS(Small, {kNvfp4, kMxfp4, kW4, kW8, kFp8, kBf16}, {kBFloat16},
                          {5, 40, 300});

TEST_P(Small, Linear) {
  const CallOptions staged{.inputs = Placement::ColumnMajor, .bias_dtype = dtype()};
  EXPECT_TRUE(LinearCall({kind(), {1100, 96}, device()}, dtype(), tokens(), staged).check());
}

// K is split.
TEST_P(Small, LongLinear) {
  EXPECT_TRUE(LinearCall({kind(), {65, 4128}, device()}, dtype(), tokens()).check());
}

TEST_P(Small, Moe) {
  const Layer layer(kind(), {.experts = 4, .hidden = 160, .intermediate = 96}, device());
  EXPECT_TRUE(RouteCall(layer, dtype(), tokens()).check());
  EXPECT_TRUE(ExpertsCall(layer, dtype(), tokens()).check());
  EXPECT_TRUE(LayerCall(layer, dtype(), tokens()).check());
}

TEST_P(Small, Quantize) {
  const Array dense = Random(1).array(dtype(), {2, tokens(), 96});
  const Weight weight = quantize(copy_to(device(), dense), kind().format);
  const PlainWeight plain{kind().format, quantize(dense, kind().format).to_codes()};
  EXPECT_TRUE(same_bits(weight.dequantize(), plain.pack().dequantize()));
}

}  // namespace
}  // namespace turnout::test
