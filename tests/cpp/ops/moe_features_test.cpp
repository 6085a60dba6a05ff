// Sigmoid routers, biases, activations, shared experts and expert maps, against a naive evaluation.
#include <algorithm>
#include <cmath>
#include <numbers>
#include <numeric>

#include "ops/calls.hpp"
#include "ops/trial.hpp"
#include "support/checks.hpp"
#include "support/variants.hpp"

namespace turnout::test {
namespace {

using std::int64_t;
using Kind = Routing::Kind;

constexpr int64_t kHidden = 160;
constexpr int64_t kIntermediate = 96;

struct Features {
  int64_t experts;
  MoEOptions options;
  bool biases = false;
  int64_t shared_width = 0;
  bool gated = false;
  bool expert_scales = false;
};

double sigmoid(double value) { return 1 / (1 + std::exp(-value)); }

double activate(const Activation& activation, double gate, double up) {
  const double limit = activation.limit;
  switch (activation.kind) {
    case Activation::Kind::SwiGlu:
      return gate * sigmoid(gate) * up;
    case Activation::Kind::ClampedSwiGlu:
      gate = std::min(gate, limit);
      return (std::clamp(up, -limit, limit) + activation.beta) * gate *
             sigmoid(activation.alpha * gate);
    case Activation::Kind::SoftcappedSwiGlu:
      return activation.gate_cap * std::tanh(gate / activation.gate_cap) * sigmoid(gate) *
             activation.up_cap * std::tanh(up / activation.up_cap);
    case Activation::Kind::GeGlu:
      return gate / 2 * (1 + std::erf(gate / std::sqrt(2.0))) * up;
    case Activation::Kind::GeGluTanh:
      return gate / 2 * up *
             (1 +
              std::tanh(std::sqrt(2 / std::numbers::pi) * (gate + 0.044715 * std::pow(gate, 3))));
    default:
      return std::pow(std::max(up, 0.0), 2);
  }
}

/// From the best to the worst, and of equals the first.
std::vector<int64_t> ranking(const Values& scores) {
  std::vector<int64_t> order(scores.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, [&](int64_t a, int64_t b) { return scores[a] > scores[b]; });
  return order;
}

/// Exactly decoded matrices, with a bias that is zero unless one is drawn.
struct Affine {
  Affine(const PlainWeight& plain, const std::optional<Tensor>& given) : rows(plain.rows()) {
    const int64_t count = plain.codes.codes.rank() == 3 ? plain.codes.codes.shape()[0] : 1;
    for (int64_t row = 0; row < count * rows; ++row)
      weights.push_back(plain.decode_row(row / rows, row % rows));
    bias = given ? read(*given) : Values(weights.size());
  }

  Values operator()(const Values& x, int64_t expert = 0) const {
    Values y;
    for (int64_t row = expert * rows; row < (expert + 1) * rows; ++row) {
      y.push_back(std::inner_product(x.begin(), x.end(), weights[row].begin(), bias[row]));
    }
    return y;
  }

  int64_t rows;
  std::vector<Values> weights;
  Values bias;
};

class Model {
 public:
  Model(Trial& trial, const Features& features, const WeightKind& kind, Device device)
      : options_(features.options) {
    const int64_t experts = features.experts;
    const auto bias = [&](bool wanted, const Dims& shape,
                          double deviation) -> std::optional<Tensor> {
      if (!wanted) return std::nullopt;
      return trial.input(trial.random.choice({kBFloat16, kFloat32}), shape, deviation);
    };
    const auto matrix = [&](const Dims& shape,
                            const std::optional<Tensor>& offsets = std::nullopt) {
      const PlainWeight plain = trial.random.weight(kind, shape);
      parts_.emplace_back(plain, offsets);
      return plain.pack(device);
    };
    const auto floats = [&](int64_t rows, const std::optional<Tensor>& offsets) {
      const Array values = trial.random.array(kFloat32, {rows, kHidden}, {}, 0.1);
      parts_.emplace_back(PlainWeight{Format::BFloat16, {values}}, offsets);
      return trial.place(values);
    };
    MoEExtras extras = {{bias(features.biases, {experts}, 1),
                         bias(options_.routing.kind == Kind::SigmoidGroups, {experts}, 0.2),
                         bias(features.biases, {experts, inputs() * kIntermediate}, 1),
                         bias(features.biases, {experts, kHidden}, 1),
                         bias(features.expert_scales, {experts}, 1)}};
    scales_ = features.expert_scales ? read(*extras.biases.expert_scales) : Values(experts, 1);
    if (extras.biases.selection) selection_ = read(*extras.biases.selection);
    const Fenced router = floats(experts, extras.biases.router);
    const Weight gate_up =
        matrix({experts, inputs() * kIntermediate, kHidden}, extras.biases.gate_up);
    const Weight down = matrix({experts, kHidden, kIntermediate}, extras.biases.down);
    if (features.shared_width > 0)
      extras.shared = {matrix({inputs() * features.shared_width, kHidden}),
                       matrix({kHidden, features.shared_width})};
    if (features.gated) extras.shared->gate = floats(1, std::nullopt);
    layer = MoE(router, gate_up, down, options_, extras).to(Device::cpu()).to(device);
    const auto& [bias_of_router, selection, first_bias, down_bias, scales] = extras.biases;
    // Only a layer takes scales.
    own_router = scales
                     ? layer->parts().first
                     : Router(router, options_.top_k, options_.routing, bias_of_router, selection);
    own_experts = Experts(gate_up, down,
                          {options_.activation,
                           {first_bias, down_bias},
                           extras.shared,
                           options_.routing.kind == Kind::SigmoidInput});
  }

  /// Appends one token's ids and weights.
  void route(const Values& x, Values& ids, Values& weights) const {
    const Routing& routing = options_.routing;
    const Values logits = parts_[0](x);
    std::vector<int64_t> best =
        ranking(routing.kind == Kind::SigmoidGroups ? scores_in_groups(logits) : logits);
    best.resize(options_.top_k);
    const bool sigmoids = routing.kind == Kind::SigmoidGroups || routing.kind == Kind::SigmoidInput;
    const auto score = [&](int64_t id) {
      return sigmoids ? sigmoid(logits[id]) : std::exp(logits[id]);
    };
    double total = 0;
    for (const int64_t id : best) total += score(id);
    if (routing.kind == Kind::SigmoidInput || !routing.renormalize) total = 1;
    for (const int64_t id : best) {
      ids.push_back(static_cast<double>(id));
      weights.push_back(score(id) / total * routing.scale * scales_[id]);
    }
  }

  /// Adds `factor` times an expert's output to `y`. `first` is the number of its gate_up.
  void add_expert(const Values& x, std::size_t first, int64_t expert, double factor,
                  double* y) const {
    const Values both = parts_[first](x, expert);
    const std::size_t width = both.size() / inputs();
    Values hidden;
    for (std::size_t i = 0; i < width; ++i)
      hidden.push_back(activate(options_.activation, both[i], both[both.size() - width + i]));
    for (const double value : parts_[first + 1](hidden, expert)) *y++ += factor * value;
  }

  void add_routed(Values x, int64_t expert, double weight, double* y) const {
    const bool before = options_.routing.kind == Kind::SigmoidInput;
    for (double& value : x) value *= before ? weight : 1;
    add_expert(x, 1, expert, before ? 1 : weight, y);
  }

  void add_shared(const Values& x, double* y) const {
    if (parts_.size() > 3) add_expert(x, 3, 0, parts_.size() > 5 ? sigmoid(parts_[5](x)[0]) : 1, y);
  }

  std::optional<MoE> layer;
  // The same, made apart.
  std::optional<Router> own_router;
  std::optional<Experts> own_experts;

 private:
  [[nodiscard]] int64_t inputs() const {
    return options_.activation.kind == Activation::Kind::Relu2 ? 1 : 2;
  }

  [[nodiscard]] Values scores_in_groups(Values scores) const {
    for (std::size_t i = 0; i < scores.size(); ++i) scores[i] = sigmoid(scores[i]) + selection_[i];
    const int64_t size = std::ssize(scores) / options_.routing.groups;
    Values sums;
    for (auto first = scores.begin(); first != scores.end(); first += size) {
      const std::vector<int64_t> order = ranking(Values(first, first + size));
      sums.push_back(first[order[0]] + first[order[1]]);
    }
    const std::vector<int64_t> groups = ranking(sums);
    for (int place = options_.routing.top_groups; place < options_.routing.groups; ++place) {
      std::fill_n(scores.begin() + groups[place] * size, size, -1e9);
    }
    return scores;
  }

  MoEOptions options_;
  /// Router, gate_up and down, and then those of the shared expert and its gate.
  std::vector<Affine> parts_;
  Values selection_;
  Values scales_;
};

void check(const Variant& variant, const Features& features) {
  const int64_t tokens = variant.tokens;
  const int top_k = features.options.top_k;
  Trial trial(variant.device, static_cast<std::uint64_t>(tokens));
  const Model model(trial, features, variant.kind, variant.device);
  const MoE& layer = *model.layer;
  const Fenced x = trial.input(variant.dtype, {tokens, kHidden});
  const Fenced ids = trial.output(DType::Int32, {tokens, top_k});
  const Fenced weights = trial.output(kFloat32, {tokens, top_k});
  const Fenced routed = trial.output(variant.dtype, x.shape());
  const Fenced whole = trial.output(variant.dtype, x.shape());
  ASSERT_TRUE(trial.run(layer.workspace_bytes(tokens), [&](const Context& context) {
    layer.route(x, ids, weights, context);
    layer.experts(x, ids, weights, routed, context);
    layer(x, whole, context);
  }));

  const Router& router = *model.own_router;
  const Fenced own_ids = trial.output(DType::Int32, {tokens, top_k});
  const Fenced own_weights = trial.output(kFloat32, {tokens, top_k});
  ASSERT_TRUE(trial.run(router.workspace_bytes(tokens),
                        [&](const Context& context) { router(x, own_ids, own_weights, context); }));
  const Experts& experts = layer.parts().second;
  const Fenced in_turn = trial.output(variant.dtype, x.shape());
  ASSERT_TRUE(trial.run(experts.workspace_bytes(tokens, top_k), [&](const Context& context) {
    experts(x, own_ids, own_weights, in_turn, context);
  }));
  EXPECT_TRUE(same_bits(run_layer(x, MoE(router, *model.own_experts)), whole));

  Values right_ids;
  Values right_weights;
  Expected expected = {Values(tokens * kHidden), {}};
  const Values inputs = read(x);
  const auto token = [&](int64_t number) {
    return Values(inputs.begin() + number * kHidden, inputs.begin() + (number + 1) * kHidden);
  };
  for (int64_t slot = 0; slot < tokens * top_k; ++slot) {
    if (slot % top_k == 0) model.route(token(slot / top_k), right_ids, right_weights);
    model.add_routed(token(slot / top_k), static_cast<int64_t>(right_ids[slot]),
                     right_weights[slot], &expected.values[slot / top_k * kHidden]);
  }
  EXPECT_TRUE(has_values(ids, right_ids));
  EXPECT_TRUE(has_values(own_ids, right_ids));
  EXPECT_TRUE(matches_moe(weights, {right_weights, Values(right_weights.size(), 10)}));
  // One token has too few outputs for norms, so each error is bounded by a share of the largest.
  const auto matches = [&](const Tensor& actual) {
    expected.magnitudes.assign(expected.values.size(), std::ranges::max(expected.values));
    return matches_moe(actual, expected);
  };
  EXPECT_TRUE(matches(routed));
  for (int64_t number = 0; number < tokens; ++number)
    model.add_shared(token(number), &expected.values[number * kHidden]);
  EXPECT_TRUE(matches(whole));
  EXPECT_TRUE(matches(in_turn));
}

/// Experts alone, on ids that repeat and that name no expert. `map` may be empty.
void check_given_ids(const Variant& variant, const Features& features, int top_k,
                     const Values& map) {
  const int64_t tokens = variant.tokens;
  Trial trial(variant.device, static_cast<std::uint64_t>(tokens + top_k));
  const Model model(trial, features, variant.kind, variant.device);
  const int64_t known = map.empty() ? features.experts : std::ssize(map);
  Values ids(tokens * top_k);
  for (double& id : ids) id = static_cast<double>(trial.random.integer(-2, known + 1));
  ids[0] = ids[top_k - 1] = 1;
  const DType id_type = trial.random.choice({DType::Int32, DType::Int64});
  if (id_type == DType::Int64) ids[1] = 0x1p32 + 1;
  const Fenced x = trial.input(variant.dtype, {tokens, kHidden});
  const Fenced given = trial.place(make_array(id_type, {tokens, top_k}, ids));
  const Fenced weights = trial.input(trial.random.choice({kBFloat16, kFloat32}), {tokens, top_k});
  std::optional<Fenced> expert_map;
  if (!map.empty()) expert_map = trial.place(make_array(DType::Int32, {known}, map));
  const Fenced out = trial.output(variant.dtype, x.shape());
  const Experts& experts = *model.own_experts;
  ASSERT_TRUE(trial.run(experts.workspace_bytes(tokens, top_k), [&](const Context& context) {
    experts(x, given, weights, expert_map, out, context);
  }));

  Expected expected = {Values(tokens * kHidden), {}};
  const Values inputs = read(x);
  const Values factors = read(weights);
  for (int64_t token = 0; token < tokens; ++token) {
    const Values row(inputs.begin() + token * kHidden, inputs.begin() + (token + 1) * kHidden);
    double* const sums = &expected.values[token * kHidden];
    for (int64_t slot = token * top_k; slot < (token + 1) * top_k; ++slot) {
      auto id = static_cast<int64_t>(ids[slot]);
      if (id < 0 || id >= known) continue;
      if (!map.empty()) id = static_cast<int64_t>(map[id]);
      if (id >= 0 && id < features.experts) model.add_routed(row, id, factors[slot], sums);
    }
    model.add_shared(row, sums);
  }
  expected.magnitudes.assign(expected.values.size(), std::ranges::max(expected.values));
  EXPECT_TRUE(matches_moe(out, expected));
}

TURNOUT_SUITE_OF_VARIANTS(SmallFeatures, {kMxfp4}, {kBFloat16, kFloat32}, {1, 3, 13, 40, 301});
INSTANTIATE_TEST_SUITE_P(CpuReordered, SmallFeatures,
                         ::testing::ValuesIn(variants(Device::cpu(), {kReordered}, {kBFloat16},
                                                      {1, 40})),
                         ::testing::PrintToStringParamName());
INSTANTIATE_TEST_SUITE_P(GpuReordered, SmallFeatures,
                         ::testing::ValuesIn(variants(Device::cuda(), {kReordered}, {kBFloat16},
                                                      {1, 3, 40})),
                         ::testing::PrintToStringParamName());

TEST_P(SmallFeatures, GroupsWithASharedExpert) {
  check(GetParam(), {.experts = 32,
                     .options = {4, {Kind::SigmoidGroups, true, 8, 3, 2.5F}},
                     .shared_width = kIntermediate});
  check(GetParam(), {.experts = 40, .options = {3, {Kind::SigmoidGroups, false}}});
}

TEST_P(SmallFeatures, BiasesAndClamping) {
  const Activation clamped = {Activation::Kind::ClampedSwiGlu, 1.5F};
  check(GetParam(), {.experts = 5, .options = {2, {Kind::TopKSoftmax}, clamped}, .biases = true});
  check(GetParam(),
        {.experts = 5, .options = {2, {}, clamped}, .biases = true, .shared_width = 160});
}

TEST_P(SmallFeatures, GatedSharedExperts) {
  for (const int64_t width : {kIntermediate, 2 * kIntermediate}) {
    check(GetParam(), {.experts = 6, .options = {2}, .shared_width = width, .gated = true});
  }
}

TEST_P(SmallFeatures, ExpertScales) {
  check(GetParam(), {.experts = 6, .options = {2}, .expert_scales = true});
}

TEST_P(SmallFeatures, WeightsOnTheInputs) {
  check(GetParam(),
        {.experts = 4, .options = {1, {Kind::SigmoidInput}}, .shared_width = kIntermediate});
  check(GetParam(), {.experts = 4,
                     .options = {2, {Kind::SigmoidInput}},
                     .biases = true,
                     .shared_width = kIntermediate,
                     .gated = true});
}

TEST_P(SmallFeatures, Activations) {
  using enum Activation::Kind;
  check(GetParam(), {.experts = 4, .options = {2, {}, {GeGlu}}});
  check(GetParam(), {.experts = 4, .options = {2, {}, {GeGluTanh}}});
  check(GetParam(), {.experts = 4, .options = {2, {}, {ClampedSwiGlu, 0.5F, 1, 0}}});
  const Activation softcapped = {.kind = SoftcappedSwiGlu, .gate_cap = 0.5F, .up_cap = 1.5F};
  check(GetParam(), {.experts = 4, .options = {2, {}, softcapped}});
  check(GetParam(),
        {.experts = 4, .options = {2, {}, {Relu2}}, .biases = true, .shared_width = 160});
}

TEST_P(SmallFeatures, GivenIds) {
  const Values map = {-1, 2, 0, -1, 3, 1, 7};  // There is no expert 3, though a shared one follows.
  check_given_ids(GetParam(), {.experts = 3, .options = {1}}, 5, map);
  check_given_ids(GetParam(), {.experts = 3, .options = {1}}, 32, {});
  for (const int64_t width : {kIntermediate, 2 * kIntermediate}) {
    const Routing routing = {width == kIntermediate ? Kind::SigmoidInput : Kind::SoftmaxTopK};
    check_given_ids(GetParam(),
                    {.experts = 3, .options = {1, routing}, .shared_width = width, .gated = true},
                    5, map);
  }
}

TEST(MoeFeatures, ErrorsNameTheValue) {
  const Layer plain(kBf16, {.experts = 8, .hidden = 16, .intermediate = 8}, {});
  const Weight gate_up = plain.gate_up.pack();
  const auto make = [&](const MoEOptions& options, const MoEExtras& extras = {}) {
    return [&, options, extras] { MoE(plain.router, gate_up, plain.down.pack(), options, extras); };
  };
  const Array nan = make_array(kFloat32, {8}, {0, 0, std::nan(""), 0, 0, 0, 0, 0});
  constexpr ErrorCode kBad = ErrorCode::InvalidArgument;
  EXPECT_TRUE(fails_with(kBad, {"3 of 3 groups of 8"}, make({2, {Kind::SigmoidGroups, true, 3}})));
  EXPECT_TRUE(
      fails_with(kBad, {"top_k is 3", "1 to 2"}, make({3, {Kind::SigmoidGroups, true, 4, 1}})));
  EXPECT_TRUE(fails_with(kBad, {"selection bias"}, make({2}, {{.selection = nan}})));
  EXPECT_TRUE(fails_with(kBad, {"router bias[2] is nan"}, make({2}, {{.router = nan}})));
  EXPECT_TRUE(fails_with(kBad, {"down bias has shape [8]", "[8, 16]"}, make({2}, {{.down = nan}})));
  EXPECT_TRUE(
      fails_with(kBad, {"shared", "[8, 16, 16]"}, make({2}, {.shared = {{gate_up, gate_up}}})));
  EXPECT_TRUE(fails_with(kBad, {"limit -1"}, make({2, {}, {Activation::Kind::ClampedSwiGlu, -1}})));
}

}  // namespace
}  // namespace turnout::test
