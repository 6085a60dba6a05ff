#include "turnout/moe.hpp"

#include <algorithm>
#include <cmath>

#include "ops/calls.hpp"
#include "support/checks.hpp"
#include "support/random.hpp"
#include "support/variants.hpp"

namespace turnout::test {
namespace {

using std::int64_t;

constexpr Routing kUnnormalized{Routing::Kind::SoftmaxTopK, false};
constexpr Routing kTopKFirst{Routing::Kind::TopKSoftmax};

/// The three calls in turn, so that a failure names the stage at fault.
void check_all_calls(const Layer& layer, DType dtype, int64_t tokens,
                     const CallOptions& options = {}) {
  ASSERT_TRUE(RouteCall(layer, dtype, tokens, options).check());
  ASSERT_TRUE(ExpertsCall(layer, dtype, tokens, options).check());
  ASSERT_TRUE(LayerCall(layer, dtype, tokens, options).check());
}

TURNOUT_SUITE_OF_VARIANTS(MoeTokens, {kNvfp4}, {kBFloat16},
                          {0, 1, 2, 3, 8, 16, 17, 24, 33, 64, 100, 129, 256, 300, 1000, 3000});

TEST_P(MoeTokens, MatchesTheReference) {
  const LayerShape shape{.experts = 12, .hidden = 512, .intermediate = 192, .top_k = 4};
  check_all_calls({kind(), shape, device()}, dtype(), tokens());
}

TURNOUT_SUITE_OF_VARIANTS(
    MoeFormats, {kNvfp4, kW8, {Format::W8, 128, kFloat32}, {Format::W8, kPerRow}, kBf16, kFp16},
    {kBFloat16, kFloat16, kFloat32}, {5, 300});

TEST_P(MoeFormats, MatchesTheReference) {
  check_all_calls({kind(), {}, device()}, dtype(), tokens());
}

TURNOUT_SUITE_OF_VARIANTS(Moe, {kNvfp4}, {kBFloat16}, {5, 300});

TEST_P(Moe, EveryRouter) {
  for (const Routing routing : {Routing{}, kUnnormalized, kTopKFirst}) {
    SCOPED_TRACE(testing::Message() << "router " << static_cast<int>(routing.kind)
                                    << ", renormalize " << routing.renormalize);
    check_all_calls({kind(), {.routing = routing}, device()}, dtype(), tokens());
  }
}

TEST_P(Moe, TheRouterKeepsItsPrecision) {
  for (const DType router : {kFloat16, kFloat32}) {
    const Layer layer(kind(), {.experts = 7, .router_dtype = router}, device());
    EXPECT_TRUE(RouteCall(layer, dtype(), tokens()).check()) << to_string(router);
  }
}

TEST_P(Moe, TiesGoToTheLowerExpert) {
  const Layer drawn(kind(), {.experts = 70, .hidden = 64, .intermediate = 64}, {});
  Values router(std::size_t{70} * 64);
  for (const int expert : {69, 37, 5}) router[expert * std::size_t{64}] = 1;
  const Layer layer(make_array(kBFloat16, {70, 64}, router), drawn.gate_up, drawn.down, {5},
                    device());
  Values expected;
  for (int64_t token = 0; token < tokens(); ++token)
    expected.insert(expected.end(), {5, 37, 69, 0, 1});
  const Array x = make_array(dtype(), {tokens(), 64}, Values(tokens() * 64, 1));
  EXPECT_TRUE(has_values(run_route(x, layer.moe).ids, expected));
}

TEST_P(Moe, LargeLogitsDoNotOverflow) {
  const Layer layer(kind(), {.routing = kUnnormalized}, device());
  const Array x = Random(1).array(dtype(), {tokens(), 256}, {}, 500);
  const Routes routes = run_route(x, layer.moe);
  EXPECT_TRUE(matches_routing(routes.ids, routes.weights,
                              reference_route(x, layer.router, layer.moe.options())));
}

TEST_P(Moe, ManyExperts) {
  const LayerShape shape{.experts = 512, .hidden = 64, .intermediate = 32, .top_k = 10};
  check_all_calls({kind(), shape, device()}, dtype(), tokens());
}

TEST_P(Moe, TheMostExpertsAndChoices) {
  const LayerShape shape{.experts = 4096, .hidden = 32, .intermediate = 16, .top_k = 32};
  check_all_calls({kind(), shape, device()}, dtype(), tokens());
}

TEST_P(Moe, EveryExpertChosen) {
  for (const int experts : {1, 3}) {
    check_all_calls({kind(), {.experts = experts, .top_k = experts}, device()}, dtype(), tokens());
  }
}

TEST_P(Moe, OddSizes) {
  const LayerShape shape{.experts = 5, .hidden = 131, .intermediate = 77};
  check_all_calls({kBf16, shape, device()}, dtype(), tokens());
}

TEST_P(Moe, GateUpAndDownInDifferentFormats) {
  const Layer first(kNvfp4, {}, {});
  const Layer second(kW8, {}, {});
  check_all_calls({first.router, first.gate_up, second.down, {2}, device()}, dtype(), tokens());
}

TEST_P(Moe, WideIdsAndNarrowWeights) {
  const Layer layer(kind(), {}, device());
  for (const DType weights : {kBFloat16, kFloat16}) {
    EXPECT_TRUE(
        ExpertsCall(layer, dtype(), tokens(), {.id_dtype = DType::Int64, .weight_dtype = weights})
            .check())
        << to_string(weights);
  }
}

TEST_P(Moe, IdsOutOfRangeAddNothing) {
  const Layer layer(kind(), {}, device());
  CallOptions options;
  options.expert_of = [](Random& random, int64_t, int) {
    return random.choice<int64_t>({0, 3, 7, 8, -1, INT32_MAX, INT32_MIN});
  };
  EXPECT_TRUE(ExpertsCall(layer, dtype(), tokens(), options).check());
  // These would be valid ids if they were cut to 32 bits.
  options.id_dtype = DType::Int64;
  options.expert_of = [](Random& random, int64_t, int) {
    return random.choice<int64_t>({0, 7, int64_t{1} << 32, (int64_t{-1} << 32) + 3});
  };
  EXPECT_TRUE(ExpertsCall(layer, dtype(), tokens(), options).check());
}

TEST_P(Moe, SkewedRouting) {
  const Layer layer(kind(), {.experts = 64, .hidden = 128, .intermediate = 64}, device());
  const auto skewed = [](Random& random, int64_t, int) {
    return random.integer(0, 3) == 0 ? 41 : random.integer(0, random.integer(0, 63));
  };
  EXPECT_TRUE(ExpertsCall(layer, dtype(), 10 * tokens(), {.expert_of = skewed}).check());
}

TEST_P(Moe, AnyPlacement) {
  const Layer layer(kind(), {}, device());
  for (const Placement placement : kPlacements) {
    check_all_calls(layer, dtype(), tokens(),
                    {.inputs = placement, .outputs = placement, .id_dtype = DType::Int64});
  }
}

TEST_P(Moe, TheLayerIsRouteThenExperts) {
  const Layer layer(kind(), {}, device());
  const Array x = Random(1).array(dtype(), {tokens() / 5, 5, 256});
  const Routes routes = run_route(x, layer.moe);
  EXPECT_TRUE(matches_moe(run_layer(x, layer.moe), reference_experts(x, layer.gate_up, layer.down,
                                                                     routes.ids, routes.weights)));
}

TEST_P(Moe, NanStaysInItsToken) {
  const Layer layer(kind(), {}, device());
  Values values = read(Random(1).array(dtype(), {tokens(), 256}));
  const Array clean = run_layer(make_array(dtype(), {tokens(), 256}, values), layer.moe);
  values[3] = std::nan("");
  const Array x = make_array(dtype(), {tokens(), 256}, values);
  const Array out = run_layer(x, layer.moe);
  for (const double value : read(slice(out, 0, 0, 1))) ASSERT_TRUE(std::isnan(value));
  const Values others = read(slice(clean, 0, 1, tokens()));
  EXPECT_TRUE(matches_moe(slice(out, 0, 1, tokens()), {others, Values(others.size(), 1)}));
  for (const double id : read(run_route(x, layer.moe).ids)) ASSERT_TRUE(id >= 0 && id < 8) << id;
}

TURNOUT_SUITE_ON_BOTH_DEVICES(MoeObject);

TEST_P(MoeObject, DescribesItself) {
  const Layer layer(kNvfp4, {.intermediate = 48, .routing = kTopKFirst}, device());
  EXPECT_EQ(layer.moe.device(), device());
  EXPECT_EQ(layer.moe.num_experts(), 8);
  EXPECT_EQ(layer.moe.hidden_size(), 256);
  EXPECT_EQ(layer.moe.intermediate_size(), 48);
  EXPECT_EQ(layer.moe.options().top_k, 2);
  EXPECT_EQ(layer.moe.options().routing.kind, Routing::Kind::TopKSoftmax);
  EXPECT_GE(layer.moe.nbytes(), layer.gate_up.pack().nbytes() + layer.down.pack().nbytes());
}

TEST_P(MoeObject, MovesBetweenDevices) {
  Layer layer(kNvfp4, {}, {});
  layer.moe = layer.moe.to(device());
  layer.moe.prepare(kBFloat16, 5);
  EXPECT_TRUE(LayerCall(layer, kBFloat16, 5).check());
  layer.moe = layer.moe.to(Device::cpu());
  EXPECT_TRUE(LayerCall(layer, kFloat32, 5).check());
}

TEST_P(MoeObject, WorkspaceGrowsNoFasterThanTheTokens) {
  const MoE layer = Layer(kNvfp4, {}, device()).moe;
  for (int64_t tokens = 1; tokens <= 81'920; tokens += 1 + tokens / 500) {
    ASSERT_LE(layer.workspace_bytes(tokens - 1), layer.workspace_bytes(tokens)) << tokens;
    ASSERT_LE(layer.workspace_bytes(tokens), tokens * layer.workspace_bytes(1)) << tokens;
  }
}

TEST_P(MoeObject, WorkspaceServesFewerTokensAndIds) {
  Random random(1);
  const Weight first = random.weight(kNvfp4, {40, 256, 512}).pack(device());
  const Weight down = random.weight(kNvfp4, {40, 512, 128}).pack(device());
  for (const bool weights_on_input : {false, true}) {
    const Experts experts(first, down, {.weights_on_input = weights_on_input});
    for (int64_t tokens = 1; tokens <= 20; ++tokens) {
      for (int top_k = 2; top_k <= 32; ++top_k) {
        ASSERT_GE(experts.workspace_bytes(tokens, top_k),
                  std::max(experts.workspace_bytes(tokens - 1, top_k),
                           experts.workspace_bytes(tokens, top_k - 1)))
            << tokens << " tokens, top " << top_k;
      }
    }
  }
}

}  // namespace
}  // namespace turnout::test
