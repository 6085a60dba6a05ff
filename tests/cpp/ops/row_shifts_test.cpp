// Each NVFP4 row is stored at the top of its scales' range, which 8-bit operands rely on.
#include <algorithm>
#include <array>
#include <cmath>

#include "ops/calls.hpp"
#include "support/checks.hpp"
#include "support/variants.hpp"
#include "weight/parts.hpp"
#include "weight/weight_data.hpp"

namespace turnout::test {
namespace {

testing::AssertionResult fills_the_range(const Weight& weight) {
  const Weight host = weight.to(Device::cpu());
  const auto [data, layout, borrowed] = detail::WeightData::of(host).packed();
  for (i64 index = 0; index < layout.experts * layout.padded_rows(); ++index) {
    const i64 expert = index / layout.padded_rows();
    const i64 row = index % layout.padded_rows();
    int largest = 0;
    for (int group = 0; group < 4 * layout.chunks(); ++group) {
      const u8* chunk = data + layout.chunk_offset(expert, row / quant::kPanelRows, group / 4);
      const auto own = static_cast<int>(row % quant::kPanelRows);
      largest = std::max<int>(largest, chunk[layout.encoding.scale_offset(own, group % 4)]);
    }
    const float scale = quant::load_scale(quant::ScaleType::E4M3, largest, 1);
    if (scale != 0 && (scale < 256 || scale >= 512))
      return testing::AssertionFailure() << "the largest scale of row " << index << " is " << scale;
  }
  return testing::AssertionSuccess();
}

TURNOUT_SUITE_ON_BOTH_DEVICES(RowShifts);

TEST_P(RowShifts, FollowTheirRows) {
  Random random(1);
  const auto coded = [&](i64 rows) {
    const PlainWeight plain = random.weight(kNvfp4, {rows, 80});
    Values bytes(rows * 5);
    // Of either sign, with subnormals, and a first row of zeros.
    for (i64 i = 5; i < rows * 5; ++i)
      bytes[i] = static_cast<double>(random.integer(0, i % 127) + 128 * random.integer(0, 1));
    Weight weight =
        Weight::from_codes(Format::Nvfp4, {copy_to(device(), plain.codes.codes),
                                           make_array(DType::UInt8, {rows, 5}, bytes, device())});
    for (double& byte : bytes) byte = std::fmod(byte, 128);
    EXPECT_TRUE(has_values(*weight.to_codes().scales, bytes));
    return weight;
  };
  Weight ragged = coded(70);
  const Weight whole = coded(64);
  EXPECT_TRUE(fills_the_range(ragged));
  EXPECT_TRUE(
      fills_the_range(quantize(random.array(kFloat32, {2, 70, 80}, device()), Format::Nvfp4)));
  // Rows of many sizes, so that the search moves some rows' largest scales into another binade.
  constexpr i64 kColumns = 576;
  Values sized = read(random.array(kFloat32, {128, kColumns}));
  for (i64 i = 0; i < std::ssize(sized); ++i) {
    const i64 row = i / kColumns;
    sized[i] *= std::pow(0.9, static_cast<double>(row));
  }
  EXPECT_TRUE(fills_the_range(
      quantize(make_array(kFloat32, {128, kColumns}, sized, device()), Format::Nvfp4)));
  EXPECT_TRUE(fills_the_range(Weight::concat(std::array{whole, ragged, whole})));
  const Weight stack = Weight::stack(std::array{ragged, coded(70), coded(70)});
  EXPECT_TRUE(fills_the_range(stack));
  EXPECT_TRUE(fills_the_range(detail::pad_halves(stack)));
  EXPECT_TRUE(fills_the_range(*detail::stack_alike(3, device(), [&](i64) { return ragged; })));
  EXPECT_TRUE(fills_the_range(stack.slice(0, 1, 3)));
  EXPECT_TRUE(fills_the_range(stack.slice(1, 3, 68)));
  EXPECT_TRUE(fills_the_range(stack.slice(2, 16, 48)));

  const WeightLayout layout = stack.layout();
  const auto size = static_cast<i64>(layout.nbytes());
  const Array memory = make_array(DType::UInt8, {size}, Values(size), device());
  layout.pack(memory, stack);
  layout.pack(memory, coded(9), {1, 31});
  EXPECT_TRUE(fills_the_range(layout.view(memory)));
}

}  // namespace
}  // namespace turnout::test
