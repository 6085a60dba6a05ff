// The layer across ranks, against the same layer on one.
#include <unistd.h>

#include <cmath>
#include <csignal>
#include <mutex>
#include <thread>

#include "comm/ranks.hpp"
#include "comm/shuffled_network.hpp"
#include "moe/parallel/parallel_data.hpp"
#include "runtime/graph.hpp"
#include "support/checks.hpp"
#include "support/random.hpp"
#include "turnout/parallel.hpp"

namespace turnout::test {
namespace {

struct Model {
  i64 experts = 11;
  i64 hidden = 128;
  i64 width = 64;
  MoEOptions options = {3};
  bool biases = false;
  bool shared = false;
  WeightKind kind = kNvfp4;
  DType dtype = DType::BFloat16;
  u64 seed = 1;
  Numerics numerics = {};
};

/// A layer's weights, from which any rank can take its share.
class Weights {
 public:
  Weights(const Model& model, Device device) : model_(model), device_(device) {
    Random random(model.seed);
    router_.emplace(random.array(DType::BFloat16, {model.experts, model.hidden}, {}, 0.1));
    for (i64 expert = 0; expert <= model.experts; ++expert) {
      gate_ups_.push_back(random.weight(model.kind, {2 * model.width, model.hidden}).pack());
      downs_.push_back(random.weight(model.kind, {model.hidden, model.width}).pack());
    }
    gate_.emplace(random.array(DType::Float32, {model.hidden}, {}, 0.1));
    down_bias_ = read(random.array(DType::Float32, {model.experts, model.hidden}));
  }

  [[nodiscard]] MoE whole() const {
    return build(experts_of(0, 1, model_.experts),
                 [](const auto&... arguments) { return MoE(arguments...); });
  }

  [[nodiscard]] ParallelMoE share(Rank& rank, ParallelOptions parallel) const {
    parallel.dtype = model_.dtype;
    const std::vector<int> own =
        experts_of(rank.index, rank.size, model_.experts, parallel.placement);
    return build(own.empty() ? std::vector{0} : own, [&](const auto&... arguments) {
      return ParallelMoE(arguments..., rank.comm, parallel);
    });
  }

 private:
  template <class Make>
  auto build(const std::vector<int>& experts, const Make& make) const
      -> decltype(make(std::declval<Tensor>(), std::declval<Weight>(), std::declval<Weight>(),
                       MoEOptions(), MoEExtras())) {
    std::vector<Weight> gate_ups;
    std::vector<Weight> downs;
    Values biases;
    for (const int expert : experts) {
      gate_ups.push_back(gate_ups_[expert]);
      downs.push_back(downs_[expert]);
      std::copy_n(down_bias_.begin() + expert * model_.hidden, model_.hidden,
                  std::back_inserter(biases));
    }
    const Array bias = make_array(DType::Float32, {std::ssize(experts), model_.hidden}, biases);
    MoEExtras extras;
    if (model_.biases) extras.biases.down = bias;
    if (model_.shared) extras.shared = {gate_ups_.back().to(device_), downs_.back().to(device_)};
    if (model_.shared && model_.options.routing.kind == Routing::Kind::SoftmaxTopK)
      extras.shared->gate = *gate_;
    return make(Tensor(*router_), Weight::stack(gate_ups).to(device_),
                Weight::stack(downs).to(device_), model_.options, extras);
  }

  Model model_;
  Device device_;
  std::optional<Array> router_;
  std::optional<Array> gate_;
  std::vector<Weight> gate_ups_;
  std::vector<Weight> downs_;
  Values down_bias_;
};

enum class Choice : unsigned char { Routed, OneExpert, WithSkips };

/// One rank's tokens for one call, and what a single rank makes of them.
struct Batch {
  Batch(const MoE& whole, DType dtype, i64 tokens, Choice how, u64 seed)
      : choice(how),
        x(Random(seed).array(dtype, {tokens, whole.hidden_size()}, whole.device())),
        ids(DType::Int32, {tokens, whole.options().top_k}, whole.device()),
        weights(DType::Float32, ids.shape(), whole.device()),
        out(dtype, x.shape(), whole.device()) {
    const Array memory(DType::UInt8, {static_cast<i64>(whole.workspace_bytes(tokens))},
                       whole.device());
    const Context context = {nullptr, memory.data(), whole.workspace_bytes(tokens)};
    whole.route(x, ids, weights, context);
    chosen = read(ids);
    for (Random random(seed); double& id : chosen) {
      if (how == Choice::OneExpert) id = static_cast<double>(whole.num_experts() - 1);
      if (how == Choice::WithSkips)
        id = random.choice<double>({id, id, -1, static_cast<double>(whole.num_experts())});
    }
    copy(make_array(DType::Int32, ids.shape(), chosen), ids);
    if (how == Choice::Routed) whole(x, out, context);
    if (how != Choice::Routed) whole.experts(x, ids, weights, out, context);
    expected.values = read(out);
    double largest = 0;
    for (const double value : expected.values) largest = std::max(largest, std::abs(value));
    expected.magnitudes.assign(expected.values.size(), largest);
  }

  void run(const ParallelMoE& layer, const Tensor& result, const Context& context,
           i64 total = 0) const {
    if (choice == Choice::Routed) return layer(x, result, total, context);
    layer.experts(x, ids, weights, result, total, context);
  }

  Choice choice;
  Array x;
  Array ids;
  Array weights;
  Array out;
  Values chosen;
  Expected expected;
};

Context context_for(Rank& rank, const ParallelMoE& layer, const Numerics& numerics = {}) {
  const std::vector<char> garbage(layer.workspace_bytes(numerics), -1);
  void* const memory = rank.allocate(garbage.size());
  rank.write(memory, garbage.data(), garbage.size());
  return {rank.stream(), memory, garbage.size(), numerics};
}

Array fetched(const Rank& rank, const Tensor& tensor) {
  Array host(tensor.dtype(), tensor.shape());
  rank.read(host.data(), tensor.data(), tensor.element_count() * size_of(tensor.dtype()));
  return host;
}

void expect_like_one_rank(const World& world, const Model& model, const ParallelOptions& parallel) {
  const Weights weights(model, world.device);
  const MoE whole = weights.whole();
  const i64 most = parallel.max_tokens;
  // Each call's way of routing, and the token counts that the ranks take in turn.
  const std::vector<std::pair<Choice, std::vector<i64>>> calls = {
      {Choice::Routed, {most}},           {Choice::Routed, {0}},
      {Choice::Routed, {1, 0, 0}},        {Choice::Routed, {0, most}},
      {Choice::WithSkips, {7, 1, 0, 33}}, {Choice::OneExpert, {most, most - 1}}};
  std::vector<std::vector<Batch>> batches(world.size());
  std::vector<i64> counts(model.experts);
  for (int rank = 0; rank < world.size(); ++rank) {
    for (const auto& [choice, tokens] : calls) {
      const Batch& batch =
          batches[rank].emplace_back(whole, model.dtype, tokens[rank % tokens.size()], choice,
                                     10 * rank + batches[rank].size());
      for (const double id : batch.chosen) {
        if (id >= 0 && id < static_cast<double>(model.experts))
          counts[static_cast<std::size_t>(id)] += 2;
      }
    }
  }
  run_ranks(world, [&](Rank& rank) {
    const ParallelMoE layer = weights.share(rank, parallel);
    const Context context = context_for(rank, layer, model.numerics);
    void* const memory = rank.allocate(most * model.hidden * sizeof(float));
    rank.comm.barrier();
    for (const Batch& batch : batches[rank.index]) {
      const Tensor out(memory, model.dtype, batch.x.shape(), rank.device);
      batch.run(layer, out, context);
      const Array first = fetched(rank, out);
      batch.run(layer, out, context);
      EXPECT_TRUE(same_bits(fetched(rank, out), first));
      rank.comm.check();
      EXPECT_TRUE(model.numerics.activation_bits == 8 ? matches_within(first, batch.expected, 0.08)
                                                      : matches_moe(first, batch.expected))
          << "rank " << rank.index << " of " << rank.size << ", " << to_string(out.shape());
    }
    rank.comm.barrier();
    std::vector<i64> own(model.experts);
    for (const int expert : layer.local_experts()) own[expert] = counts[expert];
    EXPECT_EQ(layer.expert_counts(true), own);
    EXPECT_EQ(layer.expert_counts(), std::vector<i64>(model.experts));
    EXPECT_LT(layer.nbytes(), whole.nbytes() * (layer.local_experts().size() + 3) / model.experts);
  });
}

TURNOUT_SUITE_ON_BOTH_DEVICES(Parallel);

TEST_P(Parallel, MatchesOneRank) {
  for (const int size : {1, 2, 3, 4, 8})
    expect_like_one_rank({device(), {size}, 120}, {.shared = size % 2 == 0},
                         {.max_tokens = device().is_cuda() ? 601 : 40});
}

TEST_P(Parallel, WithEveryFeatureAndAnyPlacement) {
  const World world = {device(), {3}, 120};
  const ParallelOptions scattered = {35, {2, 0, 2, 2, 0, 0, 2, 0, 2, 2, 2, 0}};  // Rank 1 has none.
  const Routing groups = {Routing::Kind::SigmoidGroups, true, 3, 2, 2.5};
  expect_like_one_rank(world,
                       {12,
                        128,
                        64,
                        {4, groups, {Activation::Kind::ClampedSwiGlu}},
                        true,
                        true,
                        kW8,
                        DType::Float16},
                       scattered);
  expect_like_one_rank(world, {12, 75, 40, {1, {Routing::Kind::SigmoidInput}}, false, true, kBf16},
                       scattered);
  expect_like_one_rank(
      world, {.options = {10}, .dtype = device().is_cuda() ? DType::BFloat16 : DType::Float32},
      {35});
}

TEST_P(Parallel, AcrossNodes) {
  const ShuffledNetwork network;
  expect_like_one_rank({device(), {2, 2}, 120}, {.shared = true}, {.max_tokens = 70});
  expect_like_one_rank({device(), {1, 2}, 120}, {.shared = true, .dtype = DType::Float16}, {35});
  expect_like_one_rank({device(), {3, 1, 2}, 120},
                       {12, 75, 40, {2, {Routing::Kind::SigmoidInput}}, false, false, kBf16}, {35});
}

// There may be enough tokens for them to travel in 8 bits, whatever a call brings.
TEST_P(Parallel, InEightBits) {
  const ShuffledNetwork network;
  const Model model = {.experts = 4, .hidden = 272, .shared = true, .numerics = {8}};
  Model weighted = model;
  weighted.options = {3, {Routing::Kind::SigmoidInput}};
  expect_like_one_rank({device(), {3}, 120}, model, {.max_tokens = 70});
  expect_like_one_rank({device(), {2, 1}, 120}, weighted, {.max_tokens = 70});
}

TEST_P(Parallel, OverUcx) {
  TURNOUT_SKIP_WITHOUT_UCX();
  expect_like_one_rank({device(), {2, 2}, 120}, {.shared = true}, {.max_tokens = 70});
}

TEST_P(Parallel, SmallProcesses) {
  expect_like_one_rank({device(), {2}, 120, true}, {.shared = true}, {35});
}

TEST_P(Parallel, SmallProcessesOverUcx) {
  TURNOUT_SKIP_WITHOUT_UCX();
  expect_like_one_rank({device(), {2, 1}, 120, true}, {}, {35});
}

TEST_P(Parallel, ManyCallsWithChangingRoutingAndRandomDelays) {
  constexpr int kRanks = 4;
  constexpr int kBatches = 23;
  const int calls = device().is_cuda() ? 100000 : environment("TSAN_OPTIONS").empty() ? 10000 : 500;
  const Model model = {.hidden = 64};
  const Weights weights(model, device());
  const MoE whole = weights.whole();
  std::vector<Batch> batches;
  batches.reserve(kBatches);
  for (int i = 0; i < kBatches; ++i)
    batches.emplace_back(whole, model.dtype, i % 6, static_cast<Choice>(i % 3), i);
  run_ranks({device(), {kRanks}, 120}, [&](Rank& rank) {
    // Two layers share their windows.
    const std::array layers = {weights.share(rank, {5}), weights.share(rank, {5})};
    const Context context = context_for(rank, layers[0]);
    constexpr i64 kInFlight = 50;
    const Dims all = {kInFlight, 5, model.hidden};
    auto* const results =
        static_cast<u16*>(rank.allocate(kInFlight * 5 * model.hidden * sizeof(u16)));
    Random random(rank.index);
    rank.comm.barrier();
    for (int call = 0; call < calls; call += kInFlight) {
      std::array<const Batch*, kInFlight> picked{};
      for (i64 i = 0; i < kInFlight; ++i) {
        if (random.integer(0, 99) == 0)
          std::this_thread::sleep_for(std::chrono::microseconds(random.integer(1, 500)));
        const Batch& batch = *(picked.at(i) = &batches[random.integer(0, kBatches - 1)]);
        batch.run(layers.at(i % 3 / 2),
                  {results + i * 5 * model.hidden, model.dtype, batch.x.shape(), rank.device},
                  context);
      }
      const Array host = fetched(rank, {results, model.dtype, all});
      rank.comm.check();
      for (i64 i = 0; i < kInFlight; ++i) {
        const Tensor result(static_cast<u16*>(host.data()) + i * 5 * model.hidden, model.dtype,
                            picked.at(i)->x.shape());
        ASSERT_TRUE(matches_moe(result, picked.at(i)->expected)) << "call " << call + i;
      }
    }
    rank.comm.barrier();
  });
}

TEST_P(Parallel, MistakesAreErrorsOnEveryRank) {
  const Weights weights({}, device());
  const Weights other({.seed = 2}, device());
  const MoE whole = weights.whole();
  const std::array batches = {Batch(whole, DType::BFloat16, 4, Choice::Routed, 1),
                              Batch(whole, DType::BFloat16, 9, Choice::Routed, 1)};
  for (const bool too_many : {true, false}) {
    run_ranks({device(), {3}, 120}, [&](Rank& rank) {
      constexpr ErrorCode kValue = ErrorCode::InvalidArgument;
      expect_refusal(kValue, "its model's fingerprint",
                     [&] { return (rank.index == 2 ? other : weights).share(rank, {8}); });
      expect_refusal(kValue, "rank 1 gives 9 as max_tokens",
                     [&] { return weights.share(rank, {8 + rank.index}); });
      expect_refusal(kValue, "placement's fingerprint",
                     [&] { return weights.share(rank, {8, std::vector(11, rank.index)}); });
      const std::array layers = {weights.share(rank, {8}), weights.share(rank, {8})};
      const Context context = context_for(rank, layers[0]);
      const Batch& batch = batches.at(too_many && rank.index == 2 ? 1 : 0);
      const Tensor out(rank.allocate(9 * 256), DType::BFloat16, batch.x.shape(), rank.device);
      const std::vector<char> zeros(9 * 256);
      rank.write(out.data(), zeros.data(), zeros.size());
      bool started = true;
      expect_comm_error(2, too_many ? "has 9 tokens, but max_tokens is 8" : "called another layer",
                        [&] {
                          // On a GPU, only a call that has been queued writes anything.
                          started = !rank.device.is_cuda() && !too_many;
                          rank.comm.barrier();
                          batch.run(layers.at(!too_many && rank.index == 2 ? 1 : 0), out, context);
                          started = true;
                          await_failure(rank);
                        });
      const Values values = read(fetched(rank, out));
      const auto spoilt =
          std::ranges::count_if(values, [](double value) { return std::isnan(value); });
      EXPECT_TRUE(spoilt == std::ssize(values) ||
                  (spoilt == 0 && (!started || !rank.device.is_cuda())))
          << spoilt << " NaNs, started " << started;
    });
  }
}

TEST_P(Parallel, ARankThatDiesIsNamedAndNoResultPasses) {
  const World world = {
      .device = device(), .nodes = {3}, .timeout = 120, .processes = true, .victim = 1};
  const Weights weights({}, device());
  const Batch batch(weights.whole(), DType::BFloat16, 4, Choice::Routed, 1);
  run_ranks(world, [&](Rank& rank) {
    const ParallelMoE layer = weights.share(rank, {8});
    const Context context = context_for(rank, layer);
    rank.comm.barrier();
    std::thread([index = rank.index] {
      std::this_thread::sleep_for(std::chrono::milliseconds(200));
      if (index == 1) raise(SIGKILL);
    }).detach();
    expect_comm_error(1, "has died", [&] {
      while (true) {
        batch.run(layer, batch.out, context);
        const Array result = fetched(rank, batch.out);
        if (!matches_moe(result, batch.expected)) {
          EXPECT_TRUE(std::isnan(read(result)[0]));
          rank.comm.check();
          FAIL() << "a wrong result passed";
        }
      }
    });
  });
}

/// As a layer whose weights take that long to read.
ParallelMoE load_slowly(Rank& rank, const std::function<void()>& delay) {
  Random random(1);
  const Array router = random.array(DType::BFloat16, {rank.size, 64});
  const Weight gate_up = random.weight(kW8, {1, 128, 64}).pack();
  const Weight down = random.weight(kW8, {1, 64, 64}).pack();
  return detail::ParallelData::make(rank.comm, {4}, [&] {
    delay();
    return ops::Share(router, gate_up, down, {1}, {}, nullptr);
  });
}

TEST(Loading, ASlowRankIsWaitedFor) {
  run_ranks({Device::cpu(), {3}, 0.5}, [](Rank& rank) {
    const auto dawdle = [&](int slow) {
      if (rank.index == slow) std::this_thread::sleep_for(std::chrono::milliseconds(800));
    };
    dawdle(1);
    EXPECT_EQ(load_slowly(rank, [&] { dawdle(2); }).local_experts(), std::vector{rank.index});
  });
}

void expect_named_while_loading(int signal, const std::string& words) {
  const World world = {
      .device = Device::cpu(), .nodes = {3}, .timeout = 2, .processes = true, .victim = 2};
  run_ranks(world, [&](Rank& rank) {
    expect_comm_error(2, words, [&] {
      return load_slowly(rank, [&] {
        if (rank.index == 2) raise(signal);
        // It is still loading, which must not hide what has become of the next rank.
        if (rank.index == 1) await_failure(rank);
      });
    });
  });
}

TEST(Loading, ARankThatDiesIsNamed) { expect_named_while_loading(SIGKILL, "has died"); }
TEST(Loading, ARankThatIsFrozenIsNamed) { expect_named_while_loading(SIGSTOP, "did not arrive"); }

TEST(GpuParallel, IsCapturedInAGraph) {
  TURNOUT_SKIP_WITHOUT_GPU();
  const Weights weights({.shared = true}, Device::cuda());
  const MoE whole = weights.whole();
  std::vector<Batch> batches;
  batches.reserve(5);
  for (int i = 0; i < 5; ++i) batches.emplace_back(whole, DType::BFloat16, 30, Choice::Routed, i);
  std::mutex capturing;
  run_ranks({Device::cuda(), {4}, 120}, [&](Rank& rank) {
    const ParallelMoE layer = weights.share(rank, {601});
    const Context context = context_for(rank, layer);
    const Tensor x(rank.allocate(30 * 256), DType::BFloat16, {30, 128}, rank.device);
    const Tensor out(rank.allocate(30 * 256), DType::BFloat16, {30, 128}, rank.device);
    rank.comm.barrier();
    std::unique_lock lock(capturing);
    const cuda::Graph graph(0, rank.stream(), [&] { layer(x, out, context); });
    lock.unlock();
    rank.comm.barrier();
    for (std::size_t replay = 0; replay < 5; ++replay) {
      const Batch& batch = batches[(replay + rank.index) % 5];
      copy(batch.x, x, rank.stream());
      graph.replay(rank.stream());
      EXPECT_TRUE(matches_moe(fetched(rank, out), batch.expected));
    }
    rank.comm.barrier();
  });
}

}  // namespace
}  // namespace turnout::test
