// Weights in the caller's memory: packing, views and slices.
#include <algorithm>

#include "ops/calls.hpp"
#include "support/checks.hpp"
#include "support/variants.hpp"

namespace turnout::test {
namespace {

using std::int64_t;

Array zeros(const WeightLayout& layout, Device device) {
  const auto bytes = static_cast<int64_t>(layout.nbytes());
  return make_array(DType::UInt8, {bytes}, Values(bytes), device);
}

WeightLayout layout_for(const WeightKind& kind, const Dims& shape) {
  LayoutOptions options = {kind.group_size, kind.zero_points};
  if (kind.format == Format::W4 || kind.format == Format::W8 || kind.format == Format::Affine)
    options.scale_dtype = kind.scale_dtype;
  options.blocks = kind.format != Format::Fp8 || kind.blocks;
  options.bits = kind.bits;
  return {kind.format, shape, options};
}

Codes on(Device device, const Codes& codes) {
  const auto moved = [&](const std::optional<Array>& array) {
    return array ? std::optional(copy_to(device, *array)) : std::nullopt;
  };
  return {copy_to(device, codes.codes), moved(codes.scales), moved(codes.global_scale),
          moved(codes.zero_points),     moved(codes.biases), codes.bits};
}

void pack(const WeightLayout& layout, const Array& memory, const PlainWeight& rows,
          RowPlace place) {
  layout.pack(memory, PlainWeight{rows.format, on(memory.device(), rows.codes)}.view(), place);
}

TURNOUT_SUITE_OF_VARIANTS(WeightMemory, all_weight_kinds(), {kBFloat16}, {3});

TEST_P(WeightMemory, HoldsWhatWasPackedLastAndZerosElsewhere) {
  Random random(1);
  const int64_t columns = 128 + kind().column_multiple();
  const Dims shape = {3, 192, columns};
  const WeightLayout layout = layout_for(kind(), shape);
  const Array memory = zeros(layout, device());
  const Weight view = layout.view(memory);
  const int64_t unit = kind().blocks ? 64 : 1;
  Values expected(shape[0] * shape[1] * columns);
  for (int round = 0; round < 6; ++round) {
    const RowPlace place = {random.integer(0, 2), unit * random.integer(0, 191 / unit)};
    const int64_t experts = random.integer(1, 3 - place.expert);
    const int64_t rows = unit * random.integer(1, (192 - place.row) / unit);
    const PlainWeight part = random.weight(kind(), {experts, rows, columns});
    if (round % 2 == 0) {
      pack(layout, memory, part, place);
    } else {
      layout.pack(memory, part.pack(device()), place);
    }
    for (int64_t i = 0; i < experts * rows; ++i) {
      const int64_t row = (place.expert + i / rows) * shape[1] + place.row + i % rows;
      std::ranges::transform(part.decode_row(i / rows, i % rows), expected.begin() + row * columns,
                             [](double value) { return static_cast<float>(value); });
    }
    ASSERT_TRUE(has_values(view.dequantize(), expected)) << "round " << round;
  }
}

TEST_P(WeightMemory, AViewMultipliesAsItsOwnWeightDoes) {
  const PlainWeight plain = Random(2).weight(kind(), {200, 384});
  const Weight own = plain.pack(device());
  const Array memory = zeros(own.layout(), device());
  pack(own.layout(), memory, plain, {});
  const Array x = Random(3).array(dtype(), {tokens(), 384});
  EXPECT_TRUE(same_bits(run_linear(x, own.layout().view(memory)), run_linear(x, own)));
}

TEST_P(WeightMemory, SlicesKeepTheirValues) {
  Random random(4);
  const Dims shape = {3, 192, 384};
  const Weight whole = random.weight(kind(), shape).pack(device());
  const Values values = read(whole.dequantize());
  const Dims units = {1, kind().blocks ? 64 : 1, std::max(whole.group_size(), 1)};
  for (int round = 0; round < 6; ++round) {
    const int axis = round % 3;
    const int64_t count = shape[axis] / units[axis];
    const int64_t start = units[axis] * random.integer(0, count - 1);
    const int64_t stop = start + units[axis] * random.integer(1, count - start / units[axis]);
    Values expected;
    for (int64_t i = 0; i < std::ssize(values); ++i) {
      const int64_t index = Dims{i / 384 / 192, i / 384 % 192, i % 384}[axis];
      if (index >= start && index < stop) expected.push_back(values[i]);
    }
    std::optional<Array> memory;
    if (round >= 3) memory = zeros(whole.layout().slice(axis, start, stop), device());
    ASSERT_TRUE(has_values(whole.slice(axis, start, stop, memory).dequantize(), expected))
        << "axis " << axis << " from " << start << " to " << stop;
  }
}

TURNOUT_SUITE_ON_BOTH_DEVICES(BadPacking);

TEST_P(BadPacking, WritesNothing) {
  constexpr ErrorCode kBad = ErrorCode::InvalidArgument;
  const WeightLayout layout(Format::W8, {2, 64, 128});
  const Array memory = zeros(layout, device());
  const auto packing = [&](const WeightKind& kind, const Dims& shape, RowPlace place) {
    return [&, kind, shape, place] { pack(layout, memory, Random(1).weight(kind, shape), place); };
  };
  EXPECT_TRUE(fails_with(kBad, {"expert 2", "[2, 64, 128]"}, packing(kW8, {64, 128}, {2, 0})));
  EXPECT_TRUE(fails_with(kBad, {"row 1", "does not fit"}, packing(kW8, {64, 128}, {0, 1})));
  EXPECT_TRUE(fails_with(kBad, {"group size 64"}, packing({Format::W8, 64}, {64, 128}, {})));
  EXPECT_TRUE(
      fails_with(kBad, {"scale_dtype"}, packing({Format::W8, 32, kFloat32}, {64, 128}, {})));
  EXPECT_TRUE(same_bits(memory, zeros(layout, device())));
}

TEST(WeightLayouts, NameTheNearestSlicesThatWork) {
  const WeightLayout layout(Format::W4, {8, 768, 2048}, {.group_size = 128});
  EXPECT_EQ(layout.slice(-1, 128, 384).shape(), (Dims{8, 768, 256}));
  EXPECT_TRUE(fails_with(ErrorCode::InvalidArgument, {"128 columns", "128 or 256"},
                         [&] { (void)layout.slice(-1, 0, 192); }));
}

}  // namespace
}  // namespace turnout::test
