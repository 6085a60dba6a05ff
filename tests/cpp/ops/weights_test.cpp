// Making, joining and reading back weights of every kind.
#include <algorithm>
#include <array>
#include <cmath>
#include <utility>

#include "ops/calls.hpp"
#include "support/checks.hpp"
#include "support/variants.hpp"

namespace turnout::test {
namespace {

using std::int64_t;

/// As float32 holds them.
Values values_of(const PlainWeight& weight) {
  const Dims& shape = weight.codes.codes.shape();
  Values all;
  for (int64_t row = 0; row < (shape.size() == 3 ? shape[0] : 1) * weight.rows(); ++row) {
    for (const double value : weight.decode_row(row / weight.rows(), row % weight.rows()))
      all.push_back(static_cast<float>(value));
  }
  return all;
}

TURNOUT_SUITE_OF_VARIANTS(Weights, all_weight_kinds(), {kBFloat16}, {1});

TEST_P(Weights, KeepTheirValuesThroughCodesAndJoins) {
  Random random(1);
  for (const int64_t columns : {kind().column_multiple(), 256 + kind().column_multiple()}) {
    const PlainWeight first = random.weight(kind(), {130, columns});
    const PlainWeight second = random.weight(kind(), {70, columns});
    const Weight joined = Weight::concat(std::array{first.pack(device()), second.pack(device())});
    const Weight stack = Weight::stack(std::array{joined, joined});
    Values expected;
    for (const PlainWeight* part : {&first, &second, &first, &second}) {
      std::ranges::copy(values_of(*part), std::back_inserter(expected));
    }
    EXPECT_TRUE(has_values(stack.dequantize(), expected));
    EXPECT_EQ(values_of({kind().format, stack.to_codes()}), expected);
    EXPECT_EQ(stack.format(), kind().format);
  }
}

TEST_P(Weights, QuantizeAlikeOnEveryDevice) {
  if (kind().zero_points && kind().group_size == kPerRow) return;
  const QuantizeOptions options = {kind().group_size, kind().zero_points, kind().bits};
  const Dims shape = {2, 140, 256 + kind().column_multiple()};
  Values values = read(Random(2).array(kFloat32, shape));
  std::fill_n(values.begin(), shape[2] + 128, 0);
  for (int64_t i = 0; i < 128; ++i) values[2 * shape[2] + i] = std::abs(values[2 * shape[2] + i]);
  const Array dense = make_array(kFloat32, shape, values);
  const Array result = quantize(copy_to(device(), dense), kind().format, options).dequantize();
  EXPECT_TRUE(has_values(
      result, values_of({kind().format, quantize(dense, kind().format, options).to_codes()})));

  const Values rounded = read(result);
  double errors = 0;
  for (std::size_t i = 0; i < values.size(); ++i) errors += std::pow(rounded[i] - values[i], 2);
  const bool four_bits = kind().format == Format::Nvfp4 || kind().format == Format::Mxfp4 ||
                         kind().format == Format::W4;
  double bound = four_bits ? 0.13 : 0.03;
  // A group spans about five deviations, and rounding is off by 0.29 of a step.
  if (kind().bits != 0) bound = 0.29 * 5.8 / ((1 << kind().bits) - 1);
  EXPECT_LT(std::sqrt(errors / static_cast<double>(values.size())), bound);
}

TURNOUT_SUITE_OF_VARIANTS(AllCodes, {kMxfp4, kW4, kFp8}, {kBFloat16, kFloat16}, {32});

// The scales are powers of two, so one-hot tokens give each code's value exactly.
TEST_P(AllCodes, AreExact) {
  constexpr int64_t kRows = 16;
  PlainWeight weight = Random(1).weight(kind(), {kRows, tokens()});
  const auto fill = [](Array& array, const auto& value_at) {
    Values values(array.element_count());
    for (int64_t i = 0; i < std::ssize(values); ++i) values[i] = static_cast<double>(value_at(i));
    array = make_array(array.dtype(), array.shape(), values);
  };
  const Format format = kind().format;
  fill(weight.codes.codes, [&](int64_t i) {
    if (format == Format::W4) return i % 16 - 8;
    return format == Format::Fp8 && i % 128 == 127 ? 0 : i % 256;
  });
  fill(*weight.codes.scales,
       [&](int64_t i) { return format == Format::Mxfp4 ? 119.0 + static_cast<double>(i) : 0.25; });
  if (weight.codes.zero_points) fill(*weight.codes.zero_points, [](int64_t i) { return i - 8; });
  Values identity(tokens() * tokens());
  for (int64_t i = 0; i < tokens(); ++i) identity[i * tokens() + i] = 1;
  const Array x = make_array(dtype(), {tokens(), tokens()}, identity);
  EXPECT_TRUE(has_values(run_linear(x, weight.pack(device())), reference_linear(x, weight).values));
}

TURNOUT_SUITE_ON_BOTH_DEVICES(Formats);

TEST_P(Formats, Mxfp4KeepsEveryExponent) {
  Values bytes(253);
  for (std::size_t i = 0; i < bytes.size(); ++i) bytes[i] = static_cast<double>(i);
  PlainWeight weight = Random(1).weight(kMxfp4, {1, 253 * int64_t{32}});
  weight.codes.scales = make_array(DType::UInt8, {1, 253}, bytes);
  EXPECT_TRUE(has_values(weight.pack(device()).dequantize(), values_of(weight)));
}

TEST_P(Formats, AGroupOfZerosWithAHugeScaleHidesNothing) {
  Values codes(32, 0x21);
  std::fill_n(codes.begin(), 16, 0);
  const PlainWeight weight = {
      Format::Mxfp4,
      {make_array(DType::UInt8, {1, 32}, codes), make_array(DType::UInt8, {1, 2}, {250, 127})}};
  EXPECT_TRUE(has_values(
      run_linear(make_array(kFloat16, {1, 64}, Values(64, 1)), weight.pack(device())), {24}));
}

TEST(WeightFormats, TakeLittleMoreThanTheirBits) {
  const Array dense = Random(1).array(kFloat32, {128, 2048});
  const auto bits = [&](Format format, const QuantizeOptions& options) {
    return 8.0 * static_cast<double>(quantize(dense, format, options).nbytes()) /
           static_cast<double>(dense.element_count());
  };
  EXPECT_NEAR(bits(Format::Mxfp4, {}), 4.25, 0.02);
  EXPECT_NEAR(bits(Format::W4, {32, true}), 4.625, 0.02);
  EXPECT_NEAR(bits(Format::Fp8, {}), 8, 0.05);
  EXPECT_NEAR(bits(Format::Mxfp8, {}), 8.25, 0.02);
  for (const int width : {2, 3, 4, 5, 6, 8}) {
    EXPECT_NEAR(bits(Format::Affine, {.group_size = 32, .bits = width}), width + 1, 0.02);
    EXPECT_NEAR(bits(Format::Affine, {.group_size = 64, .bits = width}), width + 0.5, 0.02);
  }
}

TEST(WeightFormats, JoinOneGroupWithOneScalePerRow) {
  const PlainWeight grouped = Random(1).weight({Format::W4, 32}, {3, 32});
  const PlainWeight per_row = Random(2).weight(kW4, {3, 32});
  const Weight quantized = quantize(grouped.pack().dequantize(), Format::W4, {32});
  const Values joined = read(Weight::concat(std::array{quantized, per_row.pack()}).dequantize());
  EXPECT_EQ(Values(joined.begin(), joined.begin() + 96), read(quantized.dequantize()));
  EXPECT_EQ(Values(joined.begin() + 96, joined.end()), values_of(per_row));
}

TEST_P(Formats, RefuseJustTheBytesThatAreNoCodes) {
  for (const WeightKind& kind : {kW4, kFp8}) {
    const PlainWeight weight = Random(1).weight(kind, {2, 64});
    const Array scales = copy_to(device(), *weight.codes.scales);
    for (int byte = 0; byte < 256; ++byte) {
      auto& place = static_cast<std::uint8_t*>(weight.codes.codes.data())[byte % 128];
      const std::uint8_t old = std::exchange(place, static_cast<std::uint8_t>(byte));
      const auto pack = [&] {
        (void)Weight::from_codes(kind.format, {copy_to(device(), weight.codes.codes), scales});
      };
      const bool bad = kind.format == Format::W4 ? byte >= 8 && byte < 248 : byte % 128 == 127;
      EXPECT_EQ(static_cast<bool>(fails_with(ErrorCode::InvalidArgument, {"code at"}, pack)), bad)
          << byte;
      place = old;
    }
  }
}

TEST(WeightFormats, Fp8TakesOneScaleForAMatrixOfAnySize) {
  for (const int64_t rows : {1, 127, 128, 129, 256}) {
    for (const int64_t columns : {64, 128, 256}) {
      PlainWeight weight = Random(1).weight(kFp8, {rows, columns});
      weight.codes.scales = make_array(kFloat32, {1, 1}, {0.5});
      EXPECT_TRUE(has_values(weight.pack().dequantize(), values_of(weight)));
    }
  }
}

TEST(WeightFormats, NameWhatTheyCannotHold) {
  const auto spoiled = [](const WeightKind& kind, const auto& spoil) {
    return [kind, spoil] {
      PlainWeight weight = Random(1).weight(kind, {3, 64});
      spoil(weight.codes);
      (void)weight.pack();
    };
  };
  const auto set = [](const Array& array, int index, int byte) {
    static_cast<std::uint8_t*>(array.data())[index] = static_cast<std::uint8_t>(byte);
  };
  constexpr ErrorCode kBad = ErrorCode::InvalidArgument;
  EXPECT_TRUE(fails_with(kBad, {"scale at [1, 1] is NaN"},
                         spoiled(kMxfp4, [&](auto& c) { set(*c.scales, 3, 255); })));
  EXPECT_TRUE(fails_with(kBad, {"code at [2, 2] is NaN"},
                         spoiled(kFp8, [&](auto& c) { set(c.codes, 130, 255); })));
  EXPECT_TRUE(fails_with(kBad, {"code at [0, 5] is 8"},
                         spoiled(kW4, [&](auto& c) { set(c.codes, 5, 8); })));
  EXPECT_TRUE(fails_with(kBad, {"zero point at [2, 0] is -9"},
                         spoiled(kW4, [&](auto& c) { set(*c.zero_points, 4, -9); })));
  EXPECT_TRUE(fails_with(kBad, {"[2, 2]", "[3, 1]"},
                         spoiled(kFp8, [](auto& c) { c.scales = Array(kFloat32, {2, 2}); })));
  EXPECT_TRUE(
      fails_with(kBad, {"only w4"}, spoiled(kW8, [](auto& c) { c.zero_points = c.codes; })));
}

}  // namespace
}  // namespace turnout::test
