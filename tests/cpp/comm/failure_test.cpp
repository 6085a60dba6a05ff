#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <latch>
#include <thread>

#include "comm/collective_checks.hpp"
#include "comm/diagnosis.hpp"

namespace turnout::test {
namespace {

using namespace std::chrono_literals;

TURNOUT_SUITE_ON_BOTH_DEVICES(Failure);

TEST_P(Failure, ARankThatNeverJoinsIsNamedByAll) {
  for (const int absent : {0, 2}) {
    const World world = {device(), {4}, 0.5};
    run_unjoined(world, [&](int index, std::span<const comm::UniqueId> ids) {
      if (index == absent) return;
      expect_comm_error(absent, absent == 0 ? "tried 127.0.0.1:" : "did not arrive",
                        [&] { return comm::Communicator(ids[0], 4, index, world.options(index)); });
    });
  }
}

TEST_P(Failure, ARankThatNeverArrivesIsNamedAndTheOutputIsNaN) {
  for (const i64 part : {4, 300000}) {
    const World world = {device(), {4}, device().is_cuda() ? 2 : 0.7};
    run_unjoined(world, [&](int index, std::span<const comm::UniqueId> ids) {
      {
        Rank rank(device(), {ids[0], 4, index, world.options(index)});
        const CollectiveTrial trial(rank, {.part = part});
        rank.comm.barrier();
        if (index != 3) {
          expect_comm_error(3, "did not arrive in time", [&] { run_to_the_end(rank, trial); });
          EXPECT_TRUE(trial.is_all_nan());
        }
        expect_comm_error(3, "did not arrive in time", [&] { await_failure(rank); });
        expect_comm_error(3, "all_reduce: ", [&] { trial.start(); });
        expect_comm_error(3, "allocate_window: ", [&] { return rank.comm.allocate_window(1); });
      }
      regroup(world, index, 3, ids[1]);
    });
  }
}

TEST(Blame, ARankThatClosesAfterATimeoutWasLate) {
  using comm::PeerState, comm::detail::Cause, comm::detail::Phase;
  const auto verdict = [](Cause cause) {
    const comm::FailureReport report = {0, {cause, Phase::Barrier, 1}};
    return comm::diagnose({{0, report}}, {PeerState::Alive, PeerState::Closed}).message;
  };
  EXPECT_TRUE(verdict(Cause::Timeout).starts_with("rank 1 did not arrive in time"));
  EXPECT_TRUE(verdict(Cause::Gone).starts_with("rank 1 has closed its communicator"));
}

TEST_P(Failure, RanksThatDisagreeGetAnError) {
  using Case = CollectiveTrial::Case;
  const std::vector<std::tuple<Case, Case, std::string>> cases = {
      {{.part = 8}, {.part = 9}, "called all_reduce on 9 elements of float32"},
      {{.part = 8}, {.part = 900000}, "on 8 elements"},
      {{.part = 900000}, {.part = 8}, "on 900000 elements"},
      {{.part = 8}, {.dtype = DType::Int32, .part = 8}, "of int32"},
      {{.part = 8}, {Collective::AllGather, DType::Float32, 8}, "all_gather"},
      {{.collective = Collective::Broadcast, .root = 1},
       {.collective = Collective::Broadcast},
       "from rank"}};
  for (const auto& each : cases) {
    run_ranks({device(), {3}}, [&](Rank& rank) {
      const CollectiveTrial trial(rank, rank.index == 2 ? std::get<1>(each) : std::get<0>(each));
      const std::string message = comm_error_of([&] {
                                    rank.comm.barrier();
                                    run_to_the_end(rank, trial);
                                  }).what();
      EXPECT_NE(message.find("rank 2 called"), std::string::npos) << message;
      EXPECT_NE(message.find(std::get<2>(each)), std::string::npos) << message;
    });
  }
  run_ranks({device(), {2}}, [](Rank& rank) {
    const std::string message = comm_error_of([&] {
                                  if (rank.index == 0)
                                    static_cast<void>(rank.comm.allocate_window(8));
                                  static_cast<void>(rank.comm.split(0));
                                }).what();
    EXPECT_NE(message.find("rank 1 called split"), std::string::npos) << message;
  });
}

TEST_P(Failure, AbortEndsEveryKindOfWaitFromAnotherThread) {
  const World world = {device(), {4}, 1000};
  run_unjoined(world, [&](int index, std::span<const comm::UniqueId> ids) {
    {
      Rank rank(device(), {ids[0], 4, index, world.options(index)});
      const comm::DeviceCommunicator device = rank.comm.device_communicator();
      const CollectiveTrial trial(rank, {.part = 5000});
      rank.comm.barrier();
      const std::jthread aborter([&] {
        std::this_thread::sleep_for(100ms);
        if (index == 1) rank.comm.abort();
      });
      expect_comm_error(1, "has aborted", [&] {
        if (index == 0) static_cast<void>(rank.comm.allocate_window(8));
        if (index == 1) run_to_the_end(rank, trial);
        if (index == 2) rank.run(TimedWait{{device.handle(), {}}});
        await_failure(rank);
      });
    }
    regroup(world, index, 1, ids[1]);
  });
}

TEST_P(Failure, SetUpCanBeCancelled) {
  for (const int index : {0, 1}) {
    int questions = 0;
    comm::Options options = World{device(), {2}, 1000}.options(index);
    options.cancelled = [&] { return ++questions > 3; };
    expect_comm_error(index, "cancelled",
                      [&] { return comm::Communicator(comm::unique_id(), 2, index, options); });
  }
}

TEST_P(Failure, ClosingFailsOnlyThoseWhoStillNeedTheRank) {
  for (int round = 0; round < 10; ++round) {
    run_ranks({device(), {4}, 1000}, [&](Rank& rank) {
      const CollectiveTrial trial(rank,
                                  {static_cast<Collective>(round % 5), DType::Float32, 20000});
      trial.start();
      if (rank.index == round % 4) rank.comm.close();
      trial.expect_right();
    });
  }
  std::latch closed(1);
  run_ranks({device(), {3}, 1000}, [&](Rank& rank) {
    const CollectiveTrial trial(rank, {});
    if (rank.index == 1) {
      rank.comm.close();
      return closed.count_down();
    }
    closed.wait();
    expect_comm_error(1, "has closed", [&] { run_to_the_end(rank, trial); });
  });
}

enum class Moment : unsigned char { Joining, Registering, InAKernel, InACollective };

class Killed : public ::testing::TestWithParam<std::tuple<Device, Moment>> {};

TEST_P(Killed, TheSurvivorsNameItAndCarryOn) {
  const auto [device, moment] = GetParam();
  if (device.is_cuda()) TURNOUT_SKIP_WITHOUT_GPU();
  // A rank that dies before it has connected shows only as a timeout.
  const double timeout = moment != Moment::Joining ? 1000 : device.is_cuda() ? 8 : 2;
  const World world = {
      .device = device, .nodes = {3}, .timeout = timeout, .processes = true, .victim = 1};
  run_unjoined(world, [&, moment = moment](int index, std::span<const comm::UniqueId> ids) {
    const auto die_at = [&](Moment now) {
      if (index == 1 && now == moment) raise(SIGKILL);
    };
    expect_comm_error(1, moment == Moment::Joining ? "did not arrive" : "has died", [&] {
      die_at(Moment::Joining);
      Rank rank(world.device, {ids[0], 3, index, world.options(index)});
      die_at(Moment::Registering);
      const comm::Window window = rank.comm.allocate_window(1 << 24);
      const comm::DeviceCommunicator device = rank.comm.device_communicator();
      const CollectiveTrial trial(rank, {.part = 1 << 20}, window.data());
      rank.comm.barrier();
      std::thread([index] {
        std::this_thread::sleep_for(100ms);
        if (index == 1) raise(SIGKILL);
      }).detach();
      if (moment == Moment::InAKernel)
        rank.run(
            Barriers{{device.handle(), window.handle(), nullptr, 1 << 30}, device.handle().world});
      while (true) run_to_the_end(rank, trial);
    });
    regroup(world, index, 1, ids[1]);
  });
}

const auto kMoments = ::testing::Values(Moment::Joining, Moment::Registering, Moment::InAKernel,
                                        Moment::InACollective);
INSTANTIATE_TEST_SUITE_P(Cpu, Killed,
                         ::testing::Combine(::testing::Values(Device::cpu()), kMoments));
INSTANTIATE_TEST_SUITE_P(Gpu, Killed,
                         ::testing::Combine(::testing::Values(Device::cuda()), kMoments));

TEST(Forked, AChildNeitherUsesNorEndsItsParentsCommunicator) {
  run_ranks({.device = Device::cpu(), .nodes = {2}, .processes = true}, [](Rank& rank) {
    const pid_t child = fork();
    if (child == 0) {
      expect_refusal(ErrorCode::InvalidArgument, "forked", [&] { rank.comm.barrier(); });
      {
        const comm::Communicator dropped = std::move(rank.comm);
      }
      _exit(::testing::Test::HasFailure() ? 1 : 0);
    }
    int status = -1;
    waitpid(child, &status, 0);
    EXPECT_EQ(status, 0);
    check_collectives(rank, 3, 100);
  });
}

TEST(Forked, AChildDoesNotHideItsParentsDeath) {
  run_ranks({.device = Device::cpu(), .nodes = {2}, .processes = true, .victim = 1},
            [](Rank& rank) {
              pid_t child = rank.index == 1 ? fork() : -1;
              if (child == 0) {
                std::this_thread::sleep_for(60s);
                _exit(0);
              }
              const Tensor id(&child, DType::Int32, {1});
              rank.comm.broadcast(id, id, 1);
              if (rank.index == 1) raise(SIGKILL);
              expect_comm_error(1, "has died", [&] { rank.comm.barrier(); });
              ASSERT_GT(child, 0);
              kill(child, SIGKILL);
            });
}

}  // namespace
}  // namespace turnout::test
