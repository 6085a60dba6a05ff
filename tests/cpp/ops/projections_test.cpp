#include "turnout/projections.hpp"

#include <cmath>
#include <numeric>

#include "ops/calls.hpp"
#include "ops/trial.hpp"
#include "support/checks.hpp"
#include "support/variants.hpp"

namespace turnout::test {
namespace {

using std::int64_t;

Expected columns_of(const Expected& all, int64_t width, int64_t begin, int64_t end) {
  Expected part;
  for (int64_t i = 0; i < std::ssize(all.values); ++i) {
    if (i % width < begin || i % width >= end) continue;
    part.values.push_back(all.values[i]);
    part.magnitudes.push_back(all.magnitudes[i]);
  }
  return part;
}

Expected plus(Expected sums, const Values& addends) {
  for (std::size_t i = 0; i < addends.size(); ++i) {
    sums.values[i] += addends[i];
    sums.magnitudes[i] += std::abs(addends[i]);
  }
  return sums;
}

Expected grouped_conv(const Expected& u, const Values& base, const Values& delta, int64_t length) {
  const int64_t width = std::ssize(base) / 2;
  Expected y = {Values(u.values.size()), Values(u.values.size())};
  for (int64_t i = 0; i < std::ssize(u.values); ++i) {
    const int64_t token = i / width;
    for (int64_t tap = 0; tap < 2 && tap <= token % length; ++tap) {
      const double factor =
          base[tap * width + i % width] + delta[((token * 2 + tap) * width + i % width) / 16];
      y.values[i] += factor * u.values[i - tap * width];
      y.magnitudes[i] += std::abs(factor) * u.magnitudes[i - tap * width];
    }
  }
  return y;
}

/// It moves `state` on. Tokens outside every sequence give zeros.
Expected causal_conv(const Expected& u, const Values& taps, const Values& offsets,
                     const Values& slots, Expected& state) {
  const int64_t width = std::ssize(taps) / 4;
  Expected y = {Values(u.values.size()), Values(u.values.size())};
  for (std::size_t sequence = 0; sequence < slots.size(); ++sequence) {
    const auto slot = static_cast<int64_t>(slots[sequence]);
    for (int64_t column = 0; column < width; ++column) {
      std::vector<std::pair<double, double>> rows(3);
      const auto in_state = [&](int64_t row) { return (slot * 3 + row) * width + column; };
      for (int row = 0; row < 3 && slot >= 0; ++row)
        rows[row] = {state.values[in_state(row)], state.magnitudes[in_state(row)]};
      for (auto token = static_cast<int64_t>(offsets[sequence]);
           token < static_cast<int64_t>(offsets[sequence + 1]); ++token) {
        const int64_t at = token * width + column;
        rows.emplace_back(u.values[at], u.magnitudes[at]);
        double sum = 0;
        for (int tap = 0; tap < 4; ++tap) {
          sum += taps[column * 4 + tap] * rows[rows.size() - 4 + tap].first;
          y.magnitudes[at] += std::abs(taps[column * 4 + tap]) * rows[rows.size() - 4 + tap].second;
        }
        y.values[at] = sum / (1 + std::exp(-sum));
      }
      for (int row = 0; row < 3 && slot >= 0; ++row) {
        std::tie(state.values[in_state(row)], state.magnitudes[in_state(row)]) =
            rows[rows.size() - 3 + row];
      }
    }
  }
  return y;
}

Expected exactly(const Tensor& tensor) {
  const Values values = read(tensor);
  return plus({Values(values.size()), Values(values.size())}, values);
}

/// One trial's weight and input, with their product.
struct Product {
  Product(Trial& trial, const Variant& variant, int64_t rows, const Dims& leading = {})
      : rows(rows),
        matrix(trial.random.weight(
                   variant.kind, {rows, trial.random.choice({128, 640}) +
                                            (trial.scatters ? variant.kind.column_multiple() : 0)}),
               variant.device),
        x(trial.input(variant.dtype, leading.size() == 0
                                         ? Dims{variant.tokens, matrix.plain.columns()}
                                         : Dims{leading[0], leading[1], matrix.plain.columns()})),
        expected(reference_linear(x, matrix.plain)),
        workspace(projection_workspace_bytes(matrix.packed, variant.tokens)) {}

  int64_t rows;
  Matrix matrix;
  Fenced x;
  Expected expected;
  std::size_t workspace;
};

/// Four trials: plain or scattered tensors, called directly or through a graph.
template <class Body>
void for_each_trial(const Variant& variant, const Body& body) {
  for (int64_t index = 0; index < 4 && !::testing::Test::HasFailure(); ++index) {
    SCOPED_TRACE("trial " + std::to_string(index));
    Trial trial(variant.device, static_cast<std::uint64_t>(variant.tokens * 4 + index));
    body(trial);
  }
}

std::vector<Variant> projection_variants(Device device) {
  std::vector<Variant> all = variants(device, {kNvfp4}, {kBFloat16}, {0, 1, 12, 40, 300});
  for (const Variant& more : variants(device, one_kind_of_each_format(), {kFloat16, kFloat32}, {6}))
    all.push_back(more);
  return all;
}

class Projections : public OnVariant {};
INSTANTIATE_TEST_SUITE_P(Cpu, Projections, ::testing::ValuesIn(projection_variants(Device::cpu())),
                         ::testing::PrintToStringParamName());
INSTANTIATE_TEST_SUITE_P(Gpu, Projections, ::testing::ValuesIn(projection_variants(Device::cuda())),
                         ::testing::PrintToStringParamName());

TEST_P(Projections, Add) {
  for_each_trial(GetParam(), [&](Trial& trial) {
    const Product p(trial, GetParam(), trial.random.integer(1, 300));
    const Fenced residual = trial.input(dtype(), {tokens(), p.rows});
    const Expected expected = plus(p.expected, read(residual));
    ASSERT_TRUE(trial.run(p.workspace, [&](const Context& context) {
      linear_add(p.x, p.matrix.packed, residual, context);
    }));
    EXPECT_TRUE(matches_linear(residual, expected));
  });
}

TEST_P(Projections, Pair) {
  for_each_trial(GetParam(), [&](Trial& trial) {
    const Product p(trial, GetParam(), trial.random.integer(1, 300));
    const Matrix other(
        trial.random.weight(trial.scatters ? kBf16 : kind(),
                            {trial.random.integer(0, 200), p.matrix.plain.columns()}),
        device());
    const Fenced first = trial.output(dtype(), {tokens(), p.rows});
    const Fenced second = trial.output(dtype(), {tokens(), other.plain.rows()});
    ASSERT_TRUE(trial.run(p.workspace + projection_workspace_bytes(other.packed, tokens()),
                          [&](const Context& context) {
                            linear_pair(p.x, p.matrix.packed, other.packed, first, second, context);
                          }));
    EXPECT_TRUE(matches_linear(first, p.expected));
    EXPECT_TRUE(matches_linear(second, reference_linear(p.x, other.plain)));
  });
}

void check_swiglu(Trial& trial, const Variant& variant, int64_t half) {
  const Product p(trial, variant, 2 * half);
  const Expected gate = columns_of(p.expected, p.rows, 0, half);
  Expected expected = columns_of(p.expected, p.rows, half, p.rows);
  for (std::size_t i = 0; i < gate.values.size(); ++i) {
    expected.values[i] *= gate.values[i] / (1 + std::exp(-gate.values[i]));
    expected.magnitudes[i] *= gate.magnitudes[i];
  }
  const Fenced out = trial.output(variant.dtype, {variant.tokens, half});
  ASSERT_TRUE(trial.run(p.workspace, [&](const Context& context) {
    linear_swiglu(p.x, p.matrix.packed, out, context);
  }));
  EXPECT_TRUE(matches_fused(out, expected));
}

TEST_P(Projections, SwiGlu) {
  for_each_trial(GetParam(), [&](Trial& trial) {
    check_swiglu(
        trial, GetParam(),
        trial.scatters ? trial.random.choice({1, 77, 464}) : 64 * trial.random.integer(1, 3));
  });
}

TEST_P(Projections, AttentionInputs) {
  for_each_trial(GetParam(), [&](Trial& trial) {
    std::vector<Tensor> outs;
    int64_t rows = 0;
    for (int64_t count = trial.random.integer(3, 4); count > 0; --count) {
      outs.push_back(
          trial.output(dtype(), {tokens(), trial.random.choice({0, 1, 8, 63, 64, 72, 128, 201})}));
      rows += outs.back().shape()[1];
    }
    const Product p(trial, GetParam(), rows);
    ASSERT_TRUE(trial.run(p.workspace, [&](const Context& context) {
      attn_input_proj(p.x, p.matrix.packed, outs, context);
    }));
    int64_t begin = 0;
    for (const Tensor& out : outs) {
      EXPECT_TRUE(matches_linear(out, columns_of(p.expected, rows, begin, begin + out.shape()[1])))
          << "from row " << begin;
      begin += out.shape()[1];
    }
  });
}

void check_causal_conv(Trial& trial, const Variant& variant, int64_t channels) {
  Random& random = trial.random;
  const Product p(trial, variant, channels + random.choice({0, 37, 128}));
  // Sequences are empty, shorter than the state or longer, and padding may lie at either end.
  Values offsets = {static_cast<double>(std::min(variant.tokens, random.integer(0, 1)))};
  while (offsets.back() + 1 < static_cast<double>(variant.tokens)) {
    offsets.push_back(std::min(static_cast<double>(variant.tokens),
                               offsets.back() + random.choice({0, 1, 1, 2, 3, 4, 9, 70})));
  }
  const int64_t sequences = std::ssize(offsets) - 1;
  Values slots;
  for (int64_t i = 0; i < sequences; ++i)
    slots.push_back(random.integer(0, 5) == 0 ? -1 : static_cast<double>(sequences - i));
  const CausalConv conv = {
      trial.input(random.choice({variant.dtype, kFloat32}), {channels, 4}, 0.5),
      trial.input(variant.dtype, {sequences + 2, 3, channels}), trial.integers({sequences}, slots),
      trial.integers({sequences + 1}, offsets)};
  Expected state = exactly(*conv.state);
  const Expected expected = causal_conv(columns_of(p.expected, p.rows, 0, channels),
                                        read(conv.weights), offsets, slots, state);

  const Fenced qkv = trial.output(variant.dtype, {variant.tokens, channels});
  const Fenced z = trial.output(variant.dtype, {variant.tokens, p.rows - channels});
  const auto if_misaligned =
      static_cast<std::size_t>(conv.state->element_count() * 4 + sequences * 16 + 1024);
  ASSERT_TRUE(trial.run(p.workspace + if_misaligned, [&](const Context& context) {
    gdn_input_proj(p.x, p.matrix.packed, conv, qkv, z, context);
  }));
  EXPECT_TRUE(matches_fused(qkv, expected));
  EXPECT_TRUE(matches_linear(z, columns_of(p.expected, p.rows, channels, p.rows)));
  EXPECT_TRUE(matches_linear(*conv.state, state));
}

TEST_P(Projections, CausalConvolution) {
  for_each_trial(GetParam(), [&](Trial& trial) {
    check_causal_conv(trial, GetParam(), trial.random.choice({1, 64, 131, 320}));
  });
}

void check_grouped_conv(Trial& trial, const Variant& variant, int64_t width) {
  const int64_t batch = std::gcd(variant.tokens, trial.random.choice({1, 2, 6}));
  const int64_t length = variant.tokens / batch;
  const Product p(trial, variant, width, {batch, length});
  const Fenced base = trial.input(trial.random.choice({variant.dtype, kFloat32}), {2, width});
  const Fenced delta =
      trial.input(trial.random.choice({variant.dtype, kFloat32}), {batch, length, 2, width / 16});
  const Fenced u = trial.input(variant.dtype, {batch, length, width});
  const Fenced out = trial.output(variant.dtype, u.shape());
  ASSERT_TRUE(trial.run(
      dynamic_grouped_conv_workspace_bytes(width, variant.tokens),
      [&](const Context& context) { dynamic_grouped_conv(u, base, delta, out, context); }));
  EXPECT_TRUE(matches_fused(out, grouped_conv(exactly(u), read(base), read(delta), length)));

  const Expected expected =
      plus(grouped_conv(p.expected, read(base), read(delta), length), read(u));
  ASSERT_TRUE(trial.run(p.workspace, [&](const Context& context) {
    linear_dynamic_grouped_conv_add(p.x, p.matrix.packed, base, delta, u, context);
  }));
  EXPECT_TRUE(matches_fused(u, expected));
}

TEST_P(Projections, GroupedConvolution) {
  for_each_trial(GetParam(), [&](Trial& trial) {
    check_grouped_conv(trial, GetParam(), 16 * trial.random.integer(1, 20));
  });
}

// A GEMV's block then has more columns than it fetches at once, or than it multiplies at once.
TEST(GpuProjection, FewTokensOfWideWeights) {
  TURNOUT_SKIP_WITHOUT_GPU();
  for (const Variant& variant : variants(Device::cuda(), {kNvfp4}, {kBFloat16}, {1, 2, 3, 8, 14})) {
    Trial trial(variant.device, static_cast<std::uint64_t>(variant.tokens * 4));
    const int64_t width = variant.tokens == 2 ? 35008 : (variant.tokens > 8 ? 4992 : 9984);
    check_causal_conv(trial, variant, width - 5);
    check_grouped_conv(trial, variant, width);
    check_swiglu(trial, variant, 2880);
  }
}

TURNOUT_SUITE_ON_BOTH_DEVICES(Projection);

// The weight's rows are one-hot, so the product is exact however its sums are split.
TEST_P(Projection, OneTokenAtATimeEqualsAllAtOnce) {
  constexpr int64_t kBatch = 3;
  constexpr int64_t kWidth = 128;
  Values identity(kWidth * kWidth);
  for (int64_t i = 0; i < kWidth; ++i) identity[i * kWidth + i] = 1;
  const Weight weight =
      quantize(make_array(kFloat32, {kWidth, kWidth}, identity), Format::BFloat16).to(device());
  Random random(1);
  const Array taps = random.array(kBFloat16, {80, 1, 4}, device());
  const Array start = random.array(kBFloat16, {kBatch, 3, 80});
  for (const int64_t length : {7, 100}) {
    const Array x = random.array(kBFloat16, {kBatch, length, kWidth}, device());
    const Workspace workspace(projection_workspace_bytes(weight, kBatch * length), device());
    const auto feed = [&](int64_t step) {
      const Array state = copy_to(device(), start);
      const Fenced qkv(kBFloat16, {kBatch, length, 80}, device());
      const Fenced z(kBFloat16, {kBatch, length, kWidth - 80}, device());
      for (int64_t t = 0; t < length; t += step) {
        const auto part = [&](const Tensor& all) {
          return slice(all, 1, t, std::min(length, t + step));
        };
        gdn_input_proj(part(x), weight, CausalConv{taps, state}, part(qkv), part(z),
                       workspace.context());
      }
      return std::pair<Array, Array>(qkv, state);
    };
    const auto [whole, whole_state] = feed(length);
    for (const int64_t step : {1, 2, 5}) {
      const auto [pieces, state] = feed(step);
      EXPECT_TRUE(same_bits(pieces, whole)) << step << " of " << length;
      EXPECT_TRUE(same_bits(state, whole_state)) << step << " of " << length;
    }
  }
}

TEST_P(Projection, BadArgumentsWriteNothing) {
  const Weight weight = Matrix(kNvfp4, {33, 64}, device()).packed;
  const Weight narrower = Matrix(kNvfp4, {33, 32}, device()).packed;
  const Array x = Random(1).array(kBFloat16, {4, 64}, device());
  const Fenced out(kBFloat16, {4, 33}, device());
  const Fenced state(kBFloat16, {2, 3, 20}, device());
  const Array taps = Random(2).array(kFloat32, {20, 4}, device());
  const Tensor qkv = slice(out, 1, 0, 20);
  const Tensor z = slice(out, 1, 20, 33);
  const Workspace workspace(projection_workspace_bytes(weight, 4), device());
  const auto gdn = [&](const CausalConv& conv) {
    return [&, conv] { gdn_input_proj(x, weight, conv, qkv, z, workspace.context()); };
  };
  const Array three = make_array(DType::Int32, {3}, {0, 3, 2}, device());
  constexpr ErrorCode kBad = ErrorCode::InvalidArgument;

  EXPECT_TRUE(fails_with(kBad, {"linear_add", "residual", "[4, 20]", "[4, 33]"},
                         [&] { linear_add(x, weight, qkv); }));
  EXPECT_TRUE(fails_with(kBad, {"residual overlaps x"},
                         [&] { linear_add(x, weight, slice(x, 1, 0, 33)); }));
  EXPECT_TRUE(fails_with(kBad, {"out[1] overlaps out[0]", "[4, 33]"},
                         [&] { linear_pair(x, weight, weight, out, out); }));
  EXPECT_TRUE(fails_with(kBad, {"[33, 64]", "[33, 32]"},
                         [&] { linear_pair(x, weight, narrower, out, out); }));
  EXPECT_TRUE(fails_with(kBad, {"[33, 64]", "even"}, [&] { linear_swiglu(x, weight, out); }));
  EXPECT_TRUE(
      fails_with(kBad, {"[4, 20]", "33 rows"}, [&] { attn_input_proj(x, weight, {&qkv, 1}); }));
  EXPECT_TRUE(
      fails_with(kBad, {"conv has shape [19, 4]", "[20, 4]"}, gdn({slice(taps, 0, 0, 19)})));
  EXPECT_TRUE(fails_with(kBad, {"state has shape [2, 2, 20]"}, gdn({taps, slice(state, 1, 0, 2)})));
  EXPECT_TRUE(
      fails_with(kBad, {"state_slots has shape [3]", "1 sequence"}, gdn({taps, state, three})));
  EXPECT_TRUE(fails_with(ErrorCode::InvalidType, {"seq_offsets is float32"},
                         gdn({taps, state, std::nullopt, taps})));
  EXPECT_TRUE(fails_with(kBad, {"[4, 33]", "multiple of 16"},
                         [&] { linear_dynamic_grouped_conv_add(x, weight, taps, taps, out); }));
  if (!device().is_cuda()) {
    const Array halves = make_array(DType::Int32, {3}, {0, 2, 4});
    EXPECT_TRUE(fails_with(kBad, {"seq_offsets[2] is 2"}, gdn({taps, state, std::nullopt, three})));
    EXPECT_TRUE(fails_with(kBad, {"state_slots[1] is 3"},
                           gdn({taps, state, slice(three, 0, 0, 2), halves})));
    EXPECT_TRUE(fails_with(kBad, {"holds 1 twice"},
                           gdn({taps, state, make_array(DType::Int8, {2}, {1, 1}), halves})));
  }
  EXPECT_TRUE(out.untouched());
  EXPECT_TRUE(state.untouched());
}

TEST(GpuProjection, WildOffsetsAndSlotsStayInBounds) {
  TURNOUT_SKIP_WITHOUT_GPU();
  const Weight weight = Matrix(kNvfp4, {40, 64}, Device::cuda()).packed;
  Trial trial(Device::cuda(), 0);
  const CausalConv conv = {trial.input(kFloat32, {32, 4}), trial.input(kBFloat16, {2, 3, 32}),
                           trial.integers({4}, {1, 2, -7, 1e9}),
                           trial.integers({5}, {-1e9, 7, 2, 1e9, 5})};
  for (const int64_t tokens : {8, 9}) {
    const Fenced x = trial.input(kBFloat16, {tokens, 64});
    const Fenced qkv = trial.output(kBFloat16, {tokens, 32});
    const Fenced z = trial.output(kBFloat16, {tokens, 8});
    EXPECT_TRUE(trial.run(projection_workspace_bytes(weight, tokens), [&](const Context& context) {
      gdn_input_proj(x, weight, conv, qkv, z, context);
    }));
  }
}

}  // namespace
}  // namespace turnout::test
