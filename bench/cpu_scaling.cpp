// Times one token through a layer of Qwen3-30B-A3B's shapes on the CPU, against a plain read of the
// same memory. It prints one row of a table, for the threads that TURNOUT_NUM_THREADS gives.
#include <algorithm>
#include <array>
#include <chrono>
#include <cstdio>
#include <functional>
#include <random>
#include <vector>

#include "base/float_bits.hpp"
#include "base/parallel.hpp"
#include "turnout/moe.hpp"

namespace turnout {
namespace {

constexpr i64 kHidden = 2048;
constexpr i64 kIntermediate = 768;
constexpr i64 kExperts = 128;
constexpr int kTopK = 8;
constexpr i64 kTokens = 256;
/// Several times the largest caches.
constexpr i64 kMemoryBytes = i64{1400} << 20;
constexpr int kRounds = 9;

Array random_matrix(i64 rows, i64 columns, float bound) {
  static std::minstd_rand engine;
  std::uniform_real_distribution<float> uniform(-bound, bound);
  const Array matrix(DType::BFloat16, {rows, columns});
  std::generate_n(static_cast<u16*>(matrix.data()), rows * columns,
                  [&] { return float_to_bf16(uniform(engine)); });
  return matrix;
}

/// Equal experts, each in its own part of `memory` from `used` on.
Weight experts_in(const Array& memory, i64& used, const Weight& expert) {
  const WeightLayout layout(expert.format(), {kExperts, expert.shape()[0], expert.shape()[1]},
                            expert.layout().options());
  const auto bytes = static_cast<i64>(layout.nbytes());
  const Tensor own(static_cast<u8*>(memory.data()) + used, DType::UInt8, {bytes}, Device::cpu());
  for (i64 index = 0; index < kExperts; ++index) layout.pack(own, expert, {index, 0});
  used += round_up(bytes, 256);
  return layout.view(Array(own, nullptr));
}

/// Each thread reads four streams, which is faster than one.
void read_all(const u8* first, i64 bytes) {
  constexpr i64 kStreams = 4;
  constexpr i64 kLine = 64;
  const i64 stream_bytes = bytes / (thread_count() * kStreams * kLine) * kLine;
  parallel_for_in_runs(thread_count(), [&](i64 task) {
    const u8* own = first + task * kStreams * stream_bytes;
    for (i64 at = 0; at < stream_bytes; at += kLine) {
      for (i64 stream = 0; stream < kStreams; ++stream) {
        const u8* line = own + stream * stream_bytes + at;
        __builtin_prefetch(line + 16 * kLine, 0, 2);
        (void)*static_cast<const volatile u8*>(line);
      }
    }
  });
}

/// The median time of each. They take turns.
std::array<double, 3> seconds_of(const std::array<std::function<void()>, 3>& works) {
  std::array<std::array<double, kRounds>, 3> rounds;
  for (int round = 0; round < kRounds; ++round) {
    for (std::size_t i = 0; i < works.size(); ++i) {
      const auto start = std::chrono::steady_clock::now();
      works[i]();
      rounds[i][round] =
          std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
    }
  }
  std::array<double, 3> medians = {};
  std::ranges::transform(rounds, medians.begin(), [](auto& own) {
    std::ranges::sort(own);
    return own[kRounds / 2];
  });
  return medians;
}

void run() {
  const Array memory(DType::UInt8, {kMemoryBytes});
  const Array router = random_matrix(kExperts, kHidden, 0.04F);
  const Array first = random_matrix(2 * kIntermediate, kHidden, 0.04F);
  const Array down = random_matrix(kHidden, kIntermediate, 0.04F);
  const Array tokens = random_matrix(kTokens, kHidden, 1);
  const Array out(DType::BFloat16, {1, kHidden});
  std::printf("| %d |", thread_count());
  for (const Format format : {Format::Nvfp4, Format::Mxfp4, Format::W4, Format::W8}) {
    const Weight parts[] = {quantize(first, format, {.rounding = Rounding::Plain}),
                            quantize(down, format, {.rounding = Rounding::Plain})};
    const auto expert_bytes = static_cast<i64>(parts[0].nbytes() + parts[1].nbytes());
    std::vector<MoE> layers;
    i64 used = 0;
    while (used + (kExperts + 1) * expert_bytes <= kMemoryBytes) {
      const Weight firsts = experts_in(memory, used, parts[0]);
      layers.emplace_back(router, firsts, experts_in(memory, used, parts[1]), MoEOptions{kTopK});
    }
    const Array workspace(DType::UInt8, {static_cast<i64>(layers[0].workspace_bytes(1))});
    const i64 calls = std::min(2 * thread_count(), 16);
    const i64 round_bytes = calls * (kTopK * expert_bytes + 2 * kExperts * kHidden);
    std::size_t call = 0;
    const auto decode = [&](int bits) {
      for (i64 i = 0; i < calls; ++i, ++call) {
        auto* token = static_cast<u16*>(tokens.data()) + call % kTokens * kHidden;
        layers[call % layers.size()](
            Tensor(token, DType::BFloat16, {1, kHidden}, Device::cpu()), out,
            {nullptr, workspace.data(), static_cast<std::size_t>(workspace.shape()[0]), {bits}});
      }
    };
    i64 reads = 0;
    const auto [read, usual, bytes] =
        seconds_of({[&] {
                      read_all(static_cast<const u8*>(memory.data()) +
                                   reads++ % (used / round_bytes) * round_bytes,
                               round_bytes);
                    },
                    [&] { decode(16); }, [&] { decode(8); }});
    std::printf(" %.0f us, %.0f%% and %.0f%% of %.0f GB/s |",
                usual / static_cast<double>(calls) * 1e6, 100 * read / usual, 100 * read / bytes,
                static_cast<double>(round_bytes) / read / 1e9);
  }
  std::puts("");
}

}  // namespace
}  // namespace turnout

int main() { turnout::run(); }
