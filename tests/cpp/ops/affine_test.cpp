// What only the affine format has: widths, biases, and codes packed in words.
#include <array>
#include <cmath>
#include <cstring>

#include "ops/calls.hpp"
#include "support/checks.hpp"
#include "support/variants.hpp"

namespace turnout::test {
namespace {

using std::int64_t;

TURNOUT_SUITE_OF_VARIANTS(AffineWeights, affine_kinds(), {kBFloat16, kFloat16}, {8});

// One-hot tokens give the weights themselves. Rounding a product before its bias is added would be
// far off where the two cancel.
TEST_P(AffineWeights, AreRoundedOnce) {
  constexpr int64_t kRows = 18;
  constexpr int64_t kColumns = 128;
  const PlainWeight plain = Random(1).weight(kind(), {kRows, kColumns});
  const Weight weight = plain.pack(device());
  const double half_step = dtype() == kBFloat16 ? 0x1p-8 : 0x1p-11;
  // As in W4, float16 rounds a float32 scale too, where no bias can cancel the product.
  const bool twice = kind().zero_points && kind().scale_dtype == kFloat32 && dtype() == kFloat16;
  for (int64_t first = 0; first < kColumns; first += tokens()) {
    Values one_hot(tokens() * kColumns);
    for (int64_t i = 0; i < tokens(); ++i) one_hot[i * kColumns + first + i] = 1;
    const Array x = make_array(dtype(), {tokens(), kColumns}, one_hot);
    const Values expected = reference_linear(x, plain).values;
    const Values found = read(run_linear(x, weight));
    for (std::size_t i = 0; i < found.size(); ++i) {
      ASSERT_NEAR(found[i], expected[i],
                  (twice ? 2 : 1.01) * half_step * std::abs(expected[i]) + 0x1p-24)
          << "row " << i % kRows << ", column " << first + i / kRows;
    }
  }
}

TURNOUT_SUITE_ON_BOTH_DEVICES(AffineCodes);

TEST_P(AffineCodes, MayBePackedInWords) {
  for (const int bits : {2, 3, 4, 5, 6, 8}) {
    const PlainWeight plain =
        Random(bits).weight({Format::Affine, 32, kBFloat16, false, false, bits}, {5, 96});
    const Values codes = read(plain.codes.codes);
    const Array words(DType::UInt32, {5, 3 * int64_t{bits}});
    auto* bytes = static_cast<std::uint8_t*>(words.data());
    std::memset(bytes, 0, codes.size() * bits / 8);
    for (std::size_t bit = 0; bit < codes.size() * bits; ++bit)
      bytes[bit / 8] |= (static_cast<int>(codes[bit / bits]) >> bit % bits & 1) << bit % 8;
    const Weight packed =
        Weight::from_codes(Format::Affine, {.codes = copy_to(device(), words),
                                            .scales = copy_to(device(), *plain.codes.scales),
                                            .biases = copy_to(device(), *plain.codes.biases),
                                            .bits = bits});
    EXPECT_TRUE(has_values(packed.dequantize(), read(plain.pack().dequantize()))) << bits;
  }
}

TEST_P(AffineCodes, KeepBiasesThatDwarfTheirScales) {
  Values codes(64, 255);
  const PlainWeight plain = {Format::Affine,
                             {.codes = make_array(DType::UInt8, {1, 64}, codes),
                              .scales = make_array(kFloat16, {1, 2}, {0x1p-10, 0}),
                              .biases = make_array(kFloat16, {1, 2}, {100, -64}),
                              .bits = 8}};
  const Weight weight = plain.pack(device());
  EXPECT_TRUE(has_values(weight.dequantize(), plain.decode_row(0, 0)));
  const Values sum = read(run_linear(make_array(kFloat16, {1, 64}, Values(64, 1)), weight));
  EXPECT_NEAR(sum[0], 32 * (100.25 - 64), 1);
}

TEST(AffineFormat, NamesWhatItCannotHold) {
  constexpr ErrorCode kBad = ErrorCode::InvalidArgument;
  const auto spoiled = [](const auto& spoil) {
    return [spoil] {
      PlainWeight weight = Random(1).weight(kAffine3, {3, 64});
      spoil(weight.codes);
      (void)weight.pack();
    };
  };
  const Values nan_last = {0, 0, 0, 0, 0, std::nan("")};
  EXPECT_TRUE(fails_with(kBad, {"code at [1, 2] is 8", "0 to 7"}, spoiled([](Codes& c) {
                           static_cast<std::uint8_t*>(c.codes.data())[66] = 8;
                         })));
  EXPECT_TRUE(fails_with(kBad, {"bias at [2, 1] is NaN"}, spoiled([&](Codes& c) {
                           c.biases = make_array(kFloat32, {3, 2}, nan_last);
                         })));
  EXPECT_TRUE(fails_with(kBad, {"zero point at [0, 0] is 9"}, spoiled([](Codes& c) {
                           c.biases.reset();
                           c.zero_points = make_array(DType::UInt8, {3, 2}, Values(6, 9));
                         })));
  EXPECT_TRUE(fails_with(kBad, {"neither"}, spoiled([](Codes& c) { c.biases.reset(); })));
  EXPECT_TRUE(fails_with(kBad, {"needs bits"}, spoiled([](Codes& c) { c.bits = 0; })));
  EXPECT_TRUE(fails_with(kBad, {"bits is 7"}, spoiled([](Codes& c) { c.bits = 7; })));
  EXPECT_TRUE(fails_with(kBad, {"7 words"},
                         spoiled([](Codes& c) { c.codes = Array(DType::Int32, {3, 7}); })));

  const Array dense = Random(1).array(kFloat32, {4, 64});
  const Weight three = quantize(dense, Format::Affine, {.bits = 3});
  const auto joined = [&](const QuantizeOptions& options) {
    return [&, options] {
      (void)Weight::concat(std::array{three, quantize(dense, Format::Affine, options)});
    };
  };
  EXPECT_TRUE(fails_with(kBad, {"bits 4"}, joined({})));
  EXPECT_TRUE(
      fails_with(kBad, {"zero points", "biases"}, joined({.zero_points = true, .bits = 3})));
  EXPECT_TRUE(fails_with(kBad, {"w4 has one width"},
                         [&] { (void)quantize(dense, Format::W4, {.bits = 3}); }));
  const WeightLayout layout(Format::Affine, {4, 64});
  const Array memory(DType::UInt8, {static_cast<int64_t>(layout.nbytes())});
  EXPECT_TRUE(fails_with(kBad, {"3 bits"}, [&] { layout.pack(memory, three); }));
}

}  // namespace
}  // namespace turnout::test
