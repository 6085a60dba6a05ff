#include <algorithm>
#include <deque>
#include <mutex>
#include <thread>

#include "comm/collective_checks.hpp"
#include "comm/collectives.hpp"
#include "runtime/graph.hpp"
#include "runtime/memory.hpp"

namespace turnout::test {
namespace {

TURNOUT_SUITE_ON_BOTH_DEVICES(Collectives);

TEST_P(Collectives, GiveTheSameBitsAsSumsInOrder) {
  for (const int size : {1, 2, 3, 8, 11}) {
    run_ranks({device(), {size}}, [](Rank& rank) {
      check_collectives(rank, 7, rank.device.is_cuda() ? 3000017 : 150001);
      check_collectives(rank, rank.device.is_cuda() ? 280 : 70,
                        rank.device.is_cuda() ? 100000 : 5000);
    });
  }
}

void check_three_streams(Rank& rank) {
  std::deque<cuda::OwnedStream> streams;
  std::vector<CollectiveTrial> trials;
  for (const Collective collective :
       {Collective::AllReduce, Collective::AllToAll, Collective::AllReduce}) {
    trials.emplace_back(
        rank, CollectiveTrial::Case{collective, DType::BFloat16, trials.empty() ? 200000 : 9});
    if (rank.device.is_cuda()) streams.emplace_back(0);
  }
  // Allocating may wait for the kernels of a rank that is ahead.
  rank.comm.barrier();
  for (std::size_t round = 0; round < 20; ++round) {
    for (std::size_t i = 0; i < trials.size(); ++i)
      trials[i].start(rank.comm, streams.empty() ? nullptr : streams[(i + round) % 3].get());
  }
  rank.comm.barrier();
  for (const CollectiveTrial& trial : trials) trial.expect_right();
}

// The hazard is in a stream's first use, so the test repeats with new streams.
TEST_P(Collectives, ThreadsChangeStreams) {
  for (int turn = 0; turn < (device().is_cuda() ? 10 : 1); ++turn)
    run_ranks({device(), {4}}, check_three_streams);
}

TEST_P(Collectives, ProcessesHaveThreeInFlightOnDifferentStreams) {
  run_ranks({device(), {2}, 60, true}, check_three_streams);
}

// The Small cases are for compute-sanitizer, under which one process's kernels cannot wait for each
// other.
TEST_P(Collectives, SmallProcesses) {
  run_ranks({device(), {2}, 120, true}, [](Rank& rank) { check_collectives(rank, 28, 50000); });
}

TEST_P(Collectives, SmallProcessesOverUcx) {
  TURNOUT_SKIP_WITHOUT_UCX();
  run_ranks({device(), {2, 1}, 120, true}, [](Rank& rank) { check_collectives(rank, 21, 5000); });
}

TEST_P(Collectives, FlagsComeRoundWithoutPassingOldPacketsForNew) {
  run_ranks({device(), {3}}, [](Rank& rank) {
    const comm::CollectiveParams& params =
        comm::detail::Access::inside(rank.comm)->collectives->params();
    CollectiveTrial wide(rank, {.part = 13});
    const CollectiveTrial narrow(rank, {.part = 1});
    // Each round reuses the previous round's flag, whose packets may still be in the buffer. It
    // also wraps the flag around, and in the end the call count.
    for (const u64 laps : {u64{1}, u64{2}, u64{3}, u64{1} << 33}) {
      const u64 calls = (laps << 31) - 2;
      rank.write(params.shared.data, &calls, sizeof calls);
      wide.reseed(static_cast<int>(laps % 7));
      if (rank.index == 1) std::this_thread::sleep_for(std::chrono::milliseconds(5));
      wide.start();
      wide.expect_right();
      for (int call = 0; call < 3; ++call) narrow.start();
      narrow.expect_right();
    }
  });
}

TEST_P(Collectives, RefuseBadArgumentsAndCarryOn) {
  run_ranks({device(), {2}}, [](Rank& rank) {
    auto* const data = static_cast<float*>(rank.allocate(256));
    const auto floats = [&](int offset, i64 count) {
      return Tensor(data + offset, DType::Float32, {count}, rank.device);
    };
    const Tensor bytes(data, DType::UInt8, {4}, rank.device);
    const Tensor shorts(data, DType::Int16, {4}, rank.device);
    comm::Communicator& comm = rank.comm;
    constexpr ErrorCode kValue = ErrorCode::InvalidArgument;
    expect_refusal(ErrorCode::InvalidType, "x is int16", [&] { comm.all_reduce(shorts, shorts); });
    expect_refusal(ErrorCode::InvalidType, "out is uint8",
                   [&] { comm.broadcast(floats(8, 4), bytes, 0); });
    expect_refusal(kValue, "must have 8 elements",
                   [&] { comm.all_gather(floats(0, 4), floats(8, 4)); });
    expect_refusal(kValue, "does not divide among 2",
                   [&] { comm.all_to_all(floats(0, 3), floats(8, 3)); });
    expect_refusal(kValue, "overlap", [&] { comm.all_reduce(floats(0, 4), floats(3, 4)); });
    expect_refusal(kValue, "overlap",
                   [&] { comm.all_gather(floats(4 - 4 * rank.index, 4), floats(0, 8)); });
    expect_refusal(kValue, "root is 2", [&] { comm.broadcast(bytes, bytes, 2); });
    expect_refusal(kValue, "contiguous", [&] {
      comm.all_reduce({data, DType::Float32, {4}, {2}, rank.device}, floats(16, 4));
    });
    expect_refusal(kValue, "is on cuda:5", [&] {
      comm.all_reduce({data, DType::Float32, {4}, Device::cuda(5)}, floats(16, 4));
    });
    check_collectives(rank, 1, 10);
  });
}

/// Aligned tensors outside windows, from part of a step to several for each warp. The calls share
/// their buffers, so each finds the flags that another kind has left.
void check_lines(Rank& rank, std::initializer_list<i64> parts) {
  constexpr std::array kTypes = {DType::Float32, DType::BFloat16, DType::Int32, DType::Float16};
  void* const memory = rank.allocate(CollectiveTrial::room({.part = std::max(parts)}, rank.size));
  rank.comm.barrier();
  int seed = 0;
  for (const i64 part : parts) {
    for (const Collective collective :
         {Collective::AllReduce, Collective::ReduceScatter, Collective::AllGather}) {
      ++seed;
      const i64 elements = collective == Collective::AllReduce ? part : part / rank.size / 8 * 8;
      const CollectiveTrial trial(
          rank, {collective, kTypes.at(seed % 4), elements, seed / 3 % 2 == 0, 0, 0, seed}, memory);
      trial.start();
      trial.expect_right();
    }
  }
  std::vector<float> values(20000, static_cast<float>(2 * rank.index));
  const Tensor floats(memory, DType::Float32, {std::ssize(values)}, rank.device);
  rank.write(memory, values.data(), values.size() * sizeof(float));
  rank.comm.all_reduce(floats, floats, {rank.stream()}, comm::Reduction::Average);
  rank.read(values.data(), memory, values.size() * sizeof(float));
  EXPECT_EQ(std::ranges::count(values, static_cast<float>(rank.size - 1)), std::ssize(values));
  rank.comm.barrier();
}

TEST(GpuCollectives, ExchangeLinesAmongAnyNumberOfRanks) {
  TURNOUT_SKIP_WITHOUT_GPU();
  for (const int size : {8, 2, 3, 4, 5}) {
    run_ranks({Device::cuda(), {size}},
              [](Rank& rank) { check_lines(rank, {72, 20008, 700003, 100000, 800000}); });
  }
}

TEST(GpuCollectives, SmallProcessesExchangeLines) {
  TURNOUT_SKIP_WITHOUT_GPU();
  run_ranks({Device::cuda(), {3}, 120, true},
            [](Rank& rank) { check_lines(rank, {20008, 90001}); });
}

TEST(GpuCollectives, AreCapturedInGraphs) {
  TURNOUT_SKIP_WITHOUT_GPU();
  std::mutex capturing;  // The strictest capture forbids other threads most calls.
  run_ranks({Device::cuda(), {4}}, [&](Rank& rank) {
    std::vector<CollectiveTrial> trials;
    trials.reserve(6);
    for (int kind = 0; kind < 6; ++kind)
      trials.emplace_back(rank, CollectiveTrial::Case{static_cast<Collective>(kind % 5),
                                                      DType::Float16, kind == 5 ? 10 : 70001});
    rank.comm.barrier();
    std::unique_lock lock(capturing);
    const cuda::Graph graph(0, rank.stream(), [&] {
      std::ranges::for_each(trials, [](const auto& trial) { trial.start(); });
    });
    lock.unlock();
    rank.comm.barrier();
    for (int replay = 0; replay < 5; ++replay) {
      for (CollectiveTrial& trial : trials) trial.reseed(replay);
      graph.replay(rank.stream());
      for (const CollectiveTrial& trial : trials) trial.expect_right();
    }
    rank.comm.barrier();
  });
}

TEST(GpuCollectives, TwoAtOnceAreAnError) {
  TURNOUT_SKIP_WITHOUT_GPU();
  run_ranks({Device::cuda(), {2}}, [](Rank& rank) {
    const CollectiveTrial trial(rank, {});
    rank.comm.barrier();
    // Rank 1 stays away, so the first is still waiting when the second starts.
    if (rank.index == 0) {
      const cuda::OwnedStream other(0);
      const cuda::Graph graph(0, other.get(), [&] { trial.start(rank.comm, other.get()); });
      trial.start();
      graph.replay(other.get());
      cuda::synchronize(0, other.get());
    }
    expect_comm_error(0, "two collectives at once", [&] { await_failure(rank); });
  });
}

TEST(GpuCollectives, ThreadsMayShareTheDefaultStream) {
  TURNOUT_SKIP_WITHOUT_GPU();
  run_ranks({Device::cuda(), {4}}, [](Rank& rank) {
    for (const i64 part : {5, 100000}) {
      const CollectiveTrial trial(rank, {.part = part});
      trial.start(rank.comm, nullptr);
      trial.expect_right();
    }
  });
}

}  // namespace
}  // namespace turnout::test
