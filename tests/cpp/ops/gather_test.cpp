#include "turnout/gather.hpp"

#include <cmath>

#include "ops/calls.hpp"
#include "ops/shapes.hpp"
#include "ops/trial.hpp"
#include "support/checks.hpp"
#include "support/variants.hpp"

namespace turnout::test {
namespace {

using ops::followed_by;
using ops::product_of;
using std::int64_t;

struct Sizes {
  int64_t rows;
  int64_t depth;
  int64_t columns;
};

/// Appends a[left][:, begin:end] b[right][begin:end, :], or zeros if a matrix does not exist.
void append_product(Expected& out, const Values& a, const Values& b, Sizes size, int64_t left,
                    int64_t right, int64_t begin, int64_t end) {
  const bool exists = left >= 0 && right >= 0 && left * size.rows * size.depth < std::ssize(a) &&
                      right * size.depth * size.columns < std::ssize(b);
  for (int64_t row = 0; row < size.rows; ++row) {
    const Expected sums =
        exists && begin < end
            ? weighted_sum(
                  std::span(a).subspan((left * size.rows + row) * size.depth + begin, end - begin),
                  b.data() + (right * size.depth + begin) * size.columns, size.columns)
            : weighted_sum({}, nullptr, size.columns);
    out.values.insert(out.values.end(), sums.values.begin(), sums.values.end());
    out.magnitudes.insert(out.magnitudes.end(), sums.magnitudes.begin(), sums.magnitudes.end());
  }
}

/// Indices for entries [outer, inner]. The left one is [outer, 1], and the right one [inner] or
/// both.
struct Choice {
  Choice(Trial& trial, Device device, int64_t left_count, int64_t right_count, int64_t entries) {
    Random& random = trial.random;
    const auto draw = [&](int64_t count, int64_t limit) {
      Values values;
      // Only the GPU takes an index out of range.
      const int64_t beyond = device.is_cuda() && random.integer(0, 2) == 0 ? 1 : 0;
      while (std::ssize(values) < count)
        values.push_back(static_cast<double>(random.integer(-beyond, limit - 1 + beyond)));
      return values;
    };
    const bool counts_left = random.integer(0, 2) == 0;
    const bool counts_right = right_count < 20 && random.integer(0, 3) == 0;
    const int64_t inner = counts_right ? right_count : random.integer(1, 3);
    const int64_t outer = counts_left ? left_count : entries;
    const Values lhs = draw(outer, left_count);
    const Values rhs = draw(outer * inner, right_count);
    if (!counts_left) indices.lhs = trial.integers({outer, 1}, lhs);
    if (!counts_right) indices.rhs = trial.integers({outer, inner}, rhs);
    shape = {outer, inner};
    for (int64_t i = 0; i < outer * inner; ++i) {
      pairs.emplace_back(counts_left ? i / inner : static_cast<int64_t>(lhs[i / inner]),
                         counts_right ? i % inner : static_cast<int64_t>(rhs[i]));
    }
  }

  [[nodiscard]] Expected expected(const Values& a, const Values& b, Sizes size) const {
    Expected out;
    for (const auto& [left, right] : pairs)
      append_product(out, a, b, size, left, right, 0, size.depth);
    return out;
  }

  GatherIndices indices;
  Dims shape;
  std::vector<std::pair<int64_t, int64_t>> pairs;
};

Tensor transposed(const Tensor& tensor) {
  Dims shape = tensor.shape();
  Dims strides = tensor.strides();
  std::swap(shape[-1], shape[-2]);
  std::swap(strides[-1], strides[-2]);
  return {tensor.data(), tensor.dtype(), shape, strides, tensor.device()};
}

/// Matrices in either order. Unless the trial scatters them, their lines are aligned, with NaN
/// between them.
Tensor matrices(Trial& trial, DType dtype, const Dims& batch, int64_t rows, int64_t columns,
                bool flipped) {
  if (flipped) return transposed(matrices(trial, dtype, batch, columns, rows, false));
  const Array values = trial.random.array(dtype, followed_by(batch, {rows, columns}));
  if (trial.scatters) return trial.place(values);
  const Tensor lines = slice(trial.output(dtype, followed_by(batch, {rows, round_up(columns, 8)})),
                             batch.size() + 1, 0, columns);
  copy(values, lines);
  return lines;
}

void check_gather_mm(Trial& trial, Device device, DType dtype, Sizes size, int64_t lefts,
                     int64_t rights, int64_t entries, bool flip_a, bool flip_b) {
  const Tensor a = matrices(trial, dtype, {lefts, 1}, size.rows, size.depth, flip_a);
  const Tensor b = matrices(trial, dtype, {rights}, size.depth, size.columns, flip_b);
  const Choice choice(trial, device, lefts, rights, entries);
  const GatherSizes sizes = gather_mm_sizes(a, b, choice.indices);
  ASSERT_EQ(sizes.out_shape, followed_by(choice.shape, {size.rows, size.columns}));
  const Fenced out = trial.output(dtype, sizes.out_shape);
  ASSERT_TRUE(trial.run(sizes.workspace_bytes, [&](const Context& context) {
    gather_mm(a, b, choice.indices, out, context);
  }));
  EXPECT_TRUE(matches_linear(out, choice.expected(read(a), read(b), size)))
      << to_string(a.shape()) << to_string(a.strides()) << " by " << to_string(b.shape())
      << to_string(b.strides());
}

struct Typed {
  Device device;
  DType dtype;

  friend std::ostream& operator<<(std::ostream& stream, const Typed& typed) {
    return stream << to_string(typed.dtype);
  }
};

class Gather : public ::testing::TestWithParam<Typed> {
 protected:
  void SetUp() override {
    if (device().is_cuda()) TURNOUT_SKIP_WITHOUT_GPU();
  }
  static Device device() { return GetParam().device; }
  static DType dtype() { return GetParam().dtype; }
};

auto every_type(Device device) {
  return ::testing::Values(Typed{device, kBFloat16}, Typed{device, kFloat16},
                           Typed{device, kFloat32});
}
INSTANTIATE_TEST_SUITE_P(Cpu, Gather, every_type(Device::cpu()),
                         ::testing::PrintToStringParamName());
INSTANTIATE_TEST_SUITE_P(Gpu, Gather, every_type(Device::cuda()),
                         ::testing::PrintToStringParamName());

TEST_P(Gather, AnyShapesStridesAndIndices) {
  for (std::uint64_t seed = 0; seed < 64 && !HasFailure(); ++seed) {
    SCOPED_TRACE("seed " + std::to_string(seed));
    Trial trial(device(), seed);
    Random& random = trial.random;
    const Sizes size = {random.choice({1, 1, 3, 17, 70}), random.choice({0, 1, 8, 45, 64, 200}),
                        random.choice({1, 9, 64, 140})};
    const int64_t lefts = random.integer(1, 5);
    const int64_t rights = random.integer(1, 6);
    check_gather_mm(trial, device(), dtype(), size, lefts, rights,
                    random.integer(0, size.rows == 1 ? 60 : 4), seed / 4 % 2 == 1,
                    seed / 8 % 2 == 1);
  }
}

// K wraps around the ring, and is split.
TEST_P(Gather, SmallCaseOfEachOrder) {
  for (std::uint64_t order = 0; order < 4; ++order) {
    Trial trial(device(), 2 * order);
    check_gather_mm(trial, device(), dtype(), {2, 1100, 70}, 3, 2, 9, order % 2 == 1,
                    order / 2 == 1);
  }
}

// As an MoE layer lists its experts: one row each, which has a sort of its own.
TEST_P(Gather, SmallListOfMatrices) {
  const Sizes size = {1, 24, 40};
  for (const DType type : {DType::Int32, DType::Int64}) {
    Trial trial(device(), 0);
    const int64_t beyond = device().is_cuda() ? 1 : 0;
    Values ids(700);
    for (double& id : ids) id = static_cast<double>(trial.random.integer(-beyond, 2 + beyond));
    const Tensor a = matrices(trial, dtype(), {std::ssize(ids)}, 1, size.depth, false);
    const Tensor b = matrices(trial, dtype(), {3}, size.depth, size.columns, true);
    const Array list = make_array(type, {std::ssize(ids)}, ids, device());
    const GatherIndices indices = {std::nullopt, list};
    const GatherSizes sizes = gather_mm_sizes(a, b, indices);
    const Fenced out = trial.output(dtype(), sizes.out_shape);
    ASSERT_TRUE(trial.run(sizes.workspace_bytes,
                          [&](const Context& context) { gather_mm(a, b, indices, out, context); }));
    const Values left = read(a);
    const Values right = read(b);
    Expected expected;
    for (int64_t row = 0; row < std::ssize(ids); ++row) {
      append_product(expected, left, right, size, row, static_cast<int64_t>(ids[row]), 0,
                     size.depth);
    }
    EXPECT_TRUE(matches_linear(out, expected));
  }
}

TEST_P(Gather, ManyRowsShareAMatrix) {
  for (const bool flipped : {false, true}) {
    Trial trial(device(), flipped ? 2 : 0);
    check_gather_mm(trial, device(), dtype(), {100, 136, 330}, 4, 2, 4, false, flipped);
  }
}

TEST_P(Gather, MoreMatricesThanOneSortTakes) {
  for (std::uint64_t seed = 0; seed < 2; ++seed) {
    Trial trial(device(), seed);
    check_gather_mm(trial, device(), dtype(), {2, 8, 3}, 30, 9000, 30, false, true);
  }
}

TEST_P(Gather, VectorsAndRepeatedBatches) {
  Trial trial(device(), 0);
  const Fenced vector = trial.input(dtype(), {24});
  const Fenced matrix = trial.input(dtype(), {24, 24});
  const Tensor repeated(matrix.data(), dtype(), {2, 24, 24}, {0, 24, 1}, device());
  const Fenced scalar = trial.integers({}, {1});
  const auto check = [&](const Tensor& a, const Tensor& b, const GatherIndices& indices,
                         const Dims& shape, Sizes size) {
    const GatherSizes sizes = gather_mm_sizes(a, b, indices);
    ASSERT_EQ(sizes.out_shape, shape);
    const Fenced out = trial.output(dtype(), shape);
    ASSERT_TRUE(trial.run(sizes.workspace_bytes,
                          [&](const Context& context) { gather_mm(a, b, indices, out, context); }));
    Expected expected;
    while (std::ssize(expected.values) < product_of(shape))
      append_product(expected, read(a), read(b), size, 0, 0, 0, 24);
    EXPECT_TRUE(matches_linear(out, expected)) << to_string(shape);
  };
  check(vector, vector, {}, {}, {1, 24, 1});
  check(vector, repeated, {}, {2, 24}, {1, 24, 24});
  check(repeated, vector, {}, {2, 24}, {24, 24, 1});
  check(repeated, repeated, {scalar, scalar}, {24, 24}, {24, 24, 24});
}

TEST_P(Gather, Segments) {
  for (std::uint64_t seed = 0; seed < 32 && !HasFailure(); ++seed) {
    SCOPED_TRACE("seed " + std::to_string(seed));
    Trial trial(device(), seed);
    Random& random = trial.random;
    const Sizes size = {random.choice({1, 20, 100}), random.choice({0, 7, 64, 230}),
                        random.choice({1, 30, 140})};
    const Tensor a = matrices(trial, dtype(), {}, size.rows, size.depth, seed / 4 % 2 == 1);
    const Tensor b = matrices(trial, dtype(), {}, size.depth, size.columns, seed / 8 % 2 == 1);
    const Dims shape = random.choice({Dims{2}, Dims{0, 2}, Dims{5, 2}, Dims{2, 2, 2}});
    const int64_t beyond = device().is_cuda() ? 1 : 0;
    Values bounds;
    Expected expected;
    while (std::ssize(bounds) < product_of(shape)) {
      const int64_t begin = random.integer(-beyond, size.depth / 2);
      const int64_t end = random.integer(size.depth / 3, size.depth + beyond);
      bounds.insert(bounds.end(), {static_cast<double>(begin), static_cast<double>(end)});
      append_product(expected, read(a), read(b), size, begin < 0 || end > size.depth ? -1 : 0, 0,
                     begin, end);
    }
    const Fenced segments = trial.integers(shape, bounds);
    const GatherSizes sizes = segmented_mm_sizes(a, b, segments);
    const Fenced out = trial.output(dtype(), sizes.out_shape);
    ASSERT_TRUE(trial.run(sizes.workspace_bytes, [&](const Context& context) {
      segmented_mm(a, b, segments, out, context);
    }));
    EXPECT_TRUE(matches_linear(out, expected));
  }
}

TEST_P(Gather, BadArgumentsWriteNothing) {
  Trial trial(device(), 0);
  const Fenced a = trial.input(dtype(), {2, 3, 4});
  const Fenced b = trial.input(dtype(), {3, 4, 4});
  const Fenced out = trial.output(dtype(), {2, 3, 4});
  const Fenced two = trial.integers({2}, {1, 3});
  const Workspace workspace(gather_mm_sizes(a, b, {.rhs = two}).workspace_bytes, device());
  const auto call = [&](const Tensor& second, const GatherIndices& indices, const Tensor& result) {
    return [&, second, indices, result] {
      gather_mm(a, second, indices, result, workspace.context());
    };
  };
  constexpr ErrorCode kBad = ErrorCode::InvalidArgument;
  EXPECT_TRUE(
      fails_with(kBad, {"gather_mm", "[2, 3, 4] and b has shape [2, 3, 4]"}, call(a, {}, out)));
  EXPECT_TRUE(fails_with(kBad, {"[2]", "[3]", "broadcast"}, call(b, {}, out)));
  EXPECT_TRUE(fails_with(kBad, {"out has shape [3, 4, 4]", "[2, 3, 4]"}, call(b, {.rhs = two}, b)));
  EXPECT_TRUE(fails_with(kBad, {"out overlaps a"}, call(b, {.rhs = two}, a)));
  EXPECT_TRUE(fails_with(ErrorCode::InvalidType, {"rhs_indices is", "int32"},
                         call(b, {.rhs = trial.input(dtype(), {2})}, out)));
  EXPECT_TRUE(fails_with(ErrorCode::InvalidType, {"b is float64"},
                         call(trial.input(DType::Float64, {4, 4}), {}, out)));
  EXPECT_TRUE(fails_with(kBad, {"segmented_mm", "[2, 3, 4]", "[M, K]"},
                         [&] { segmented_mm(a, b, two, out, {}); }));
  if (!device().is_cuda()) {
    EXPECT_TRUE(
        fails_with(kBad, {"rhs_indices at [1] is 3", "below 3"}, call(b, {.rhs = two}, out)));
  }
  EXPECT_TRUE(out.untouched());
}

TURNOUT_SUITE_OF_VARIANTS(GatherQmm, one_kind_of_each_format(), {kBFloat16, kFloat32}, {5, 400});

TEST_P(GatherQmm, MatchesTheReference) {
  for (std::uint64_t seed = 0; seed < 4 && !HasFailure(); ++seed) {
    SCOPED_TRACE("seed " + std::to_string(seed));
    Trial trial(device(), seed);
    const Sizes size = {seed == 3 ? 3 : 1, int64_t{kind().column_multiple()} * 3 + 128,
                        trial.scatters ? 67 : 130};
    const Matrix stack(kind(), {3, size.columns, size.depth}, device());
    Values b(static_cast<std::size_t>(3 * size.depth * size.columns));
    for (int64_t row = 0; row < 3 * size.columns; ++row) {
      const Values values = stack.plain.decode_row(row / size.columns, row % size.columns);
      for (int64_t k = 0; k < size.depth; ++k)
        b[(row / size.columns * size.depth + k) * size.columns + row % size.columns] = values[k];
    }
    const Fenced x = trial.input(dtype(), {7, 1, size.rows, size.depth});
    const Choice choice(trial, device(), 7, 3, tokens());
    const GatherSizes sizes = gather_qmm_sizes(x, stack.packed, choice.indices);
    const Fenced out = trial.output(dtype(), sizes.out_shape);
    ASSERT_TRUE(trial.run(sizes.workspace_bytes, [&](const Context& context) {
      gather_qmm(x, stack.packed, choice.indices, out, context);
    }));
    EXPECT_TRUE(matches_linear(out, choice.expected(read(x), b, size)));
  }
}

}  // namespace
}  // namespace turnout::test
