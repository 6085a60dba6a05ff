#include "ops/embedding.hpp"

#include <algorithm>
#include <cmath>

#include "support/checks.hpp"
#include "support/variants.hpp"

namespace turnout::test {
namespace {

TURNOUT_SUITE_OF_VARIANTS(Lookups, all_weight_kinds(), {kBFloat16}, {9});

/// With a workspace, since rows of an odd width are staged.
template <class Operator>
Array decoded_by(const Operator& op, DType dtype) {
  Array out(dtype, op.shape(), op.w.device());
  const std::size_t bytes = op.run(out, {{}, false});
  const Array workspace(DType::UInt8, {static_cast<std::int64_t>(bytes)}, op.w.device());
  ops::launch(op, out, {.workspace = workspace.data(), .workspace_bytes = bytes});
  return out;
}

Array look_up(const Weight& table, const Array& ids, DType dtype) {
  return decoded_by(ops::Embedding{ids, table}, dtype);
}

TEST_P(Lookups, GiveColumnsOfEveryMatrix) {
  const PlainWeight plain = Random(3).weight(kind(), {2, 70, 256});
  const Weight stack = plain.pack(device());
  // From the edge of a chunk, and from within one.
  for (const auto& [start, type] :
       {std::pair{64, DType::BFloat16}, {64, DType::Float32}, {80, DType::BFloat16}}) {
    Values expected;
    for (std::int64_t row = 0; row < 140; ++row) {
      const Values values = plain.decode_row(row / 70, row % 70);
      for (int column = start; column < 250; ++column)
        expected.push_back(static_cast<float>(values[column]));
    }
    const Array out = decoded_by(ops::DecodeColumns{stack, start, 250}, type);
    EXPECT_TRUE(has_values(out, read(make_array(type, out.shape(), expected, Device::cpu()))));
  }
}

TEST_P(Lookups, GiveTheDecodedRowsRoundedOnce) {
  Random random(1);
  const std::int64_t columns = 128 + kind().column_multiple();
  const PlainWeight plain = random.weight(kind(), {150, columns});
  const Weight table = plain.pack(device());
  Values ids = {0, 149};
  while (std::ssize(ids) < tokens()) ids.push_back(static_cast<double>(random.integer(0, 149)));
  Values rows;
  for (const double id : ids) {
    for (const double value : plain.decode_row(0, static_cast<std::int64_t>(id)))
      rows.push_back(static_cast<float>(value));
  }
  for (const DType type : {DType::BFloat16, DType::Float16, DType::Float32}) {
    const DType id_type = type == DType::Float16 ? DType::Int32 : DType::Int64;
    const Array out = look_up(table, make_array(id_type, {tokens()}, ids, device()), type);
    EXPECT_TRUE(has_values(out, read(make_array(type, out.shape(), rows, Device::cpu()))));
  }
}

TEST_P(Lookups, OfNoRowAreAnErrorOrNan) {
  const Weight table = Random(2).weight(kind(), {70, 128}).pack(device());
  const Array ids = make_array(DType::Int64, {3}, {70, -1, 1LL << 32}, device());
  const auto call = [&] { return look_up(table, ids, dtype()); };
  if (device().is_cuda()) {
    EXPECT_TRUE(std::ranges::all_of(read(call()), [](double value) { return std::isnan(value); }));
  } else {
    EXPECT_TRUE(fails_with(ErrorCode::InvalidArgument, {"holds 70", "70 rows"}, call));
  }
}

}  // namespace
}  // namespace turnout::test
