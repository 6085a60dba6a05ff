// libnccl.so.2, used as NCCL's own examples use NCCL: one thread drives all the ranks in groups.
#include <nccl.h>

#include <deque>
#include <numeric>
#include <thread>

#include "comm/ranks.hpp"
#include "runtime/memory.hpp"

namespace turnout::test {
namespace {

#define EXPECT_NCCL(call) EXPECT_EQ(call, ncclSuccess) << ncclGetLastError(nullptr)

using Ints = std::vector<int>;

void expect_nccl_error(ncclResult_t result, ncclResult_t expected, const std::string& words) {
  EXPECT_EQ(result, expected);
  EXPECT_NE(std::string(ncclGetLastError(nullptr)).find(words), std::string::npos)
      << ncclGetLastError(nullptr);
}

/// What `ncclCommGetAsyncError` gives once that is no longer `from`.
ncclResult_t state_after(ncclComm_t comm, ncclResult_t from) {
  ncclResult_t state = from;
  for (int turn = 0; turn < 12000 && state == from; ++turn) {
    std::this_thread::sleep_for(std::chrono::milliseconds(5));
    EXPECT_NCCL(ncclCommGetAsyncError(comm, &state));
  }
  return state;
}

class Nccl : public OnDevice {
 protected:
  static constexpr int kSize = 3;

  void SetUp() override {
    OnDevice::SetUp();
    if (IsSkipped() || HasFatalFailure()) return;
    setenv("TURNOUT_NCCL_DEVICE", device().is_cuda() ? "cuda" : "cpu", 1);
    setenv("TURNOUT_NCCL_TIMEOUT", "20", 1);
    for (int rank = 0; rank < kSize && device().is_cuda(); ++rank)
      streams_[rank] = static_cast<cudaStream_t>(owned_streams_.emplace_back(0).get());
    ASSERT_EQ(ncclCommInitAll(comms_.data(), kSize, std::array{0, 0, 0}.data()), ncclSuccess)
        << ncclGetLastError(nullptr);
  }

  void TearDown() override {
    for (ncclComm_t comm : comms_) EXPECT_NCCL(ncclCommDestroy(comm));
    for (void* data : memory_) EXPECT_NCCL(ncclMemFree(data));
  }

  /// For each rank, `count` numbers from 1000 x the rank on.
  std::array<int*, kSize> buffers(std::size_t count) {
    std::array<int*, kSize> all{};
    for (int rank = 0; rank < kSize; ++rank) {
      EXPECT_NCCL(ncclMemAlloc(&memory_.emplace_back(), count * sizeof(int)));
      all[rank] = static_cast<int*>(memory_.back());
      const Ints values = counting(1000 * rank, count);
      if (!device().is_cuda()) std::ranges::copy(values, all[rank]);
      if (device().is_cuda())
        cuda::upload(0, all[rank], values.data(), count * sizeof(int), nullptr);
    }
    return all;
  }

  static Ints counting(int first, std::size_t count) {
    Ints values(count);
    std::iota(values.begin(), values.end(), first);
    return values;
  }

  static Ints read(const int* data, std::size_t count) {
    if (!device().is_cuda()) return {data, data + count};
    Ints values(count);
    cuda::drain(0);
    cuda::download(0, values.data(), data, count * sizeof(int), nullptr);
    return values;
  }

  /// Makes `calls(rank, comm, stream)` for each rank, in one group.
  template <class Calls>
  ncclResult_t in_group(const Calls& calls) {
    EXPECT_NCCL(ncclGroupStart());
    for (int rank = 0; rank < kSize; ++rank) calls(rank, comms_[rank], streams_[rank]);
    return ncclGroupEnd();
  }

  void expect_a_sum() {
    const auto x = buffers(2);
    EXPECT_NCCL(in_group([&](int rank, ncclComm_t comm, cudaStream_t stream) {
      EXPECT_NCCL(ncclAllReduce(x[rank], x[rank], 2, ncclInt, ncclSum, comm, stream));
    }));
    for (const int* data : x) EXPECT_EQ(read(data, 2), (Ints{3000, 3003}));
  }

  void expect_an_all_to_all_of_messages(std::size_t part) {
    const auto x = buffers(kSize * part);
    const auto out = buffers(kSize * part);
    EXPECT_NCCL(in_group([&](int rank, ncclComm_t comm, cudaStream_t stream) {
      EXPECT_NCCL(ncclGroupStart());
      for (int peer = 0; peer < kSize; ++peer) {
        EXPECT_NCCL(ncclRecv(out[rank] + peer * part, part, ncclInt, peer, comm, stream));
        EXPECT_NCCL(ncclSend(x[rank] + peer * part, part, ncclInt, peer, comm, stream));
      }
      EXPECT_NCCL(ncclGroupEnd());
    }));
    for (int rank = 0; rank < kSize; ++rank) {
      for (int peer = 0; peer < kSize; ++peer) {
        EXPECT_TRUE(read(out[rank] + peer * part, part) ==
                    counting(1000 * peer + rank * static_cast<int>(part), part));
      }
    }
  }

  std::array<ncclComm_t, kSize> comms_{};
  std::array<cudaStream_t, kSize> streams_{};

 private:
  std::deque<cuda::OwnedStream> owned_streams_;
  std::vector<void*> memory_;
};

INSTANTIATE_TEST_SUITE_P(Cpu, Nccl, ::testing::Values(Device::cpu()));
INSTANTIATE_TEST_SUITE_P(Gpu, Nccl, ::testing::Values(Device::cuda()));

TEST_P(Nccl, CollectivesCountElementsOfOnePart) {
  const auto x = buffers(6);
  std::vector<std::array<int*, kSize>> out(8);
  for (auto& each : out) each = buffers(6);
  EXPECT_NCCL(in_group([&](int rank, ncclComm_t comm, cudaStream_t stream) {
    const auto on_root = [&](int* data) { return rank == 1 ? data : nullptr; };
    const int* const in = x[rank];
    EXPECT_NCCL(ncclAllReduce(in, out[0][rank], 2, ncclInt, ncclAvg, comm, stream));
    EXPECT_NCCL(ncclReduce(in, on_root(out[1][rank]), 2, ncclUint32, ncclProd, 1, comm, stream));
    EXPECT_NCCL(ncclReduceScatter(in, out[2][rank], 2, ncclInt, ncclMax, comm, stream));
    EXPECT_NCCL(ncclBroadcast(on_root(x[rank]), out[3][rank], 8, ncclFloat8e5m2, 1, comm, stream));
    EXPECT_NCCL(ncclAllGather(in, out[4][rank], 1, ncclUint64, comm, stream));
    EXPECT_NCCL(ncclAlltoAll(in, out[5][rank], 2, ncclFloat, comm, stream));
    EXPECT_NCCL(ncclGather(in, on_root(out[6][rank]), 4, ncclBfloat16, 1, comm, stream));
    EXPECT_NCCL(ncclScatter(on_root(x[rank]), out[7][rank], 2, ncclInt, 1, comm, stream));
  }));
  const Ints gathered = {0, 1, 1000, 1001, 2000, 2001};
  EXPECT_EQ(read(out[1][1], 3), (Ints{0, 1001 * 2001, 1002}));
  EXPECT_EQ(read(out[6][1], 6), gathered);
  for (int rank = 0; rank < kSize; ++rank) {
    const int at = 2 * rank;
    const int untouched = 1000 * rank + 2;
    EXPECT_EQ(read(out[0][rank], 3), (Ints{1000, 1001, untouched}));
    EXPECT_EQ(read(out[2][rank], 3), (Ints{2000 + at, 2001 + at, untouched}));
    EXPECT_EQ(read(out[3][rank], 3), (Ints{1000, 1001, untouched}));
    EXPECT_EQ(read(out[4][rank], 6), gathered);
    EXPECT_EQ(read(out[5][rank], 6),
              (Ints{at, at + 1, 1000 + at, 1001 + at, 2000 + at, 2001 + at}));
    EXPECT_EQ(read(out[7][rank], 3), (Ints{1000 + at, 1001 + at, untouched}));
  }
}

TEST_P(Nccl, CollectivesRunInPlace) {
  std::vector<std::array<int*, kSize>> x(5);
  for (auto& each : x) each = buffers(3);
  EXPECT_NCCL(in_group([&](int rank, ncclComm_t comm, cudaStream_t stream) {
    EXPECT_NCCL(ncclAllGather(x[0][rank] + rank, x[0][rank], 1, ncclInt, comm, stream));
    EXPECT_NCCL(
        ncclReduceScatter(x[1][rank], x[1][rank] + rank, 1, ncclInt, ncclMin, comm, stream));
    EXPECT_NCCL(ncclBcast(x[2][rank], 3, ncclInt, 2, comm, stream));
    EXPECT_NCCL(ncclGather(x[3][rank] + rank, x[3][rank], 1, ncclInt, 1, comm, stream));
    EXPECT_NCCL(ncclScatter(x[4][rank], x[4][rank] + rank, 1, ncclInt, 1, comm, stream));
    EXPECT_NCCL(ncclSend(x[2][rank], 3, ncclInt, rank, comm, stream));
    EXPECT_NCCL(ncclRecv(x[2][rank], 3, ncclInt, rank, comm, stream));
  }));
  EXPECT_EQ(read(x[3][1], 3), (Ints{0, 1001, 2002}));
  for (int rank = 0; rank < kSize; ++rank) {
    EXPECT_EQ(read(x[0][rank], 3), (Ints{0, 1001, 2002}));
    EXPECT_EQ(read(x[1][rank], 3)[rank], rank);
    EXPECT_EQ(read(x[2][rank], 3), counting(2000, 3));
    EXPECT_EQ(read(x[4][rank], 3)[rank], 1000 + rank);
  }
}

TEST_P(Nccl, GroupedMessagesDoNotWaitForEachOther) {
  expect_an_all_to_all_of_messages(device().is_cuda() ? 3000001 : 200003);
}

TEST_P(Nccl, RanksMayShareTheDefaultStream) {
  streams_ = {};
  expect_a_sum();
  expect_an_all_to_all_of_messages(device().is_cuda() ? 3000001 : 5);
}

TEST_P(Nccl, SplitsByColourAndKey) {
  std::array<ncclComm_t, kSize> parts{};
  EXPECT_NCCL(in_group([&](int rank, ncclComm_t comm, cudaStream_t /*stream*/) {
    EXPECT_NCCL(
        ncclCommSplit(comm, rank == 1 ? NCCL_SPLIT_NOCOLOR : 5, -rank, &parts[rank], nullptr));
  }));
  EXPECT_EQ(parts[1], nullptr);
  const auto x = buffers(1);
  EXPECT_NCCL(in_group([&](int rank, ncclComm_t /*comm*/, cudaStream_t stream) {
    if (rank == 1) return;
    Ints place(3, -1);
    EXPECT_NCCL(ncclCommUserRank(parts[rank], place.data()));
    EXPECT_NCCL(ncclCommCount(parts[rank], &place[1]));
    EXPECT_NCCL(ncclCommCuDevice(parts[rank], &place[2]));
    EXPECT_EQ(place, (Ints{1 - rank / 2, 2, 0}));
    EXPECT_NCCL(ncclBcast(x[rank], 1, ncclInt, 0, parts[rank], stream));
  }));
  for (ncclComm_t part : parts) EXPECT_NCCL(ncclCommFinalize(part));
  EXPECT_EQ(read(x[0], 1), Ints{2000});
  for (ncclComm_t part : parts) EXPECT_NCCL(ncclCommDestroy(part));
  expect_nccl_error(ncclCommDestroy(parts[0]), ncclInvalidArgument, "has been destroyed");
  expect_a_sum();
}

TEST_P(Nccl, OneThreadJoinsSeveralRanksWithoutBlocking) {
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = 0;
  ncclUniqueId id;
  EXPECT_NCCL(ncclGetUniqueId(&id));
  for (int rank = 0; rank < kSize; ++rank) {
    EXPECT_NCCL(ncclCommDestroy(comms_[rank]));
    EXPECT_EQ(ncclCommInitRankConfig(&comms_[rank], kSize, id, rank, &config), ncclInProgress);
  }
  for (ncclComm_t comm : comms_) EXPECT_NCCL(state_after(comm, ncclInProgress));
  expect_a_sum();

  ncclComm_t alone = nullptr;
  EXPECT_NCCL(ncclGetUniqueId(&id));
  EXPECT_EQ(ncclCommInitRankScalable(&alone, 2, 0, 1, &id, &config), ncclInProgress);
  expect_nccl_error(ncclSend(&id, 0, ncclInt, 1, alone, nullptr), ncclInvalidUsage,
                    "not been set up");
  EXPECT_NCCL(ncclCommAbort(alone));
}

TEST_P(Nccl, AnAbortEndsTheOthersWaits) {
  const auto x = buffers(1);
  std::thread waiter([&] {
    const ncclResult_t result = ncclRecv(x[0], 1, ncclInt, 1, comms_[0], streams_[0]);
    EXPECT_EQ(result, device().is_cuda() ? ncclSuccess : ncclRemoteError);
  });
  if (device().is_cuda()) waiter.join();
  EXPECT_NCCL(ncclCommAbort(std::exchange(comms_[2], nullptr)));
  if (waiter.joinable()) waiter.join();
  for (const int rank : {0, 1})
    expect_nccl_error(state_after(comms_[rank], ncclSuccess), ncclRemoteError,
                      "rank 2 has aborted");
}

TEST_P(Nccl, AGroupOfAbortsWaitsForNoTimeout) {
  std::array<ncclComm_t, 2> others{};
  ASSERT_EQ(ncclCommInitAll(others.data(), 2, std::array{0, 0}.data()), ncclSuccess);
  const auto x = buffers(1);
  if (device().is_cuda()) {
    EXPECT_NCCL(ncclRecv(x[0], 1, ncclInt, 1, others[0], streams_[0]));
  }
  EXPECT_NCCL(ncclGroupStart());
  EXPECT_NCCL(ncclCommAbort(std::exchange(comms_[0], nullptr)));
  EXPECT_NCCL(ncclCommAbort(others[0]));
  EXPECT_NCCL(ncclGroupEnd());
  for (ncclComm_t comm : {comms_[1], others[1]})
    expect_nccl_error(state_after(comm, ncclSuccess), ncclRemoteError, "rank 0 has aborted");
  EXPECT_NCCL(ncclCommDestroy(others[1]));
}

TEST_P(Nccl, RanksThatDisagreeGetAnError) {
  const auto x = buffers(2);
  in_group([&](int rank, ncclComm_t comm, cudaStream_t stream) {
    ncclAllReduce(x[rank], x[rank], rank == 2 ? 2 : 1, ncclInt, ncclSum, comm, stream);
  });
  for (ncclComm_t comm : comms_) {
    expect_nccl_error(state_after(comm, ncclSuccess), ncclRemoteError,
                      "rank 2 called all_reduce on 2 elements");
  }
}

TEST_P(Nccl, ACallThatOneRankRefusesPairsWithNoLaterOne) {
  const auto x = buffers(1);
  const ncclResult_t result = in_group([&](int rank, ncclComm_t comm, cudaStream_t stream) {
    if (rank == 1) ncclAllReduce(x[rank], x[rank], 1, ncclNumTypes, ncclSum, comm, stream);
    ncclAllReduce(x[rank], x[rank], 1, ncclInt, ncclSum, comm, stream);
  });
  expect_nccl_error(result, ncclInvalidArgument, "no datatype 12");
  expect_nccl_error(state_after(comms_[0], ncclSuccess), ncclRemoteError, "rank 1 refused a call");
}

TEST_P(Nccl, ASplitThatOneRankRefusesPairsWithNoLaterOne) {
  std::array<ncclComm_t, kSize> parts{};
  const ncclResult_t result = in_group([&](int rank, ncclComm_t comm, cudaStream_t /*stream*/) {
    if (rank == 1) ncclCommSplit(comm, 0, 0, nullptr, nullptr);
    ncclCommSplit(comm, 0, 0, &parts[rank], nullptr);
  });
  expect_nccl_error(result, ncclInvalidArgument, "newcomm is null");
  ASSERT_EQ(parts, (std::array<ncclComm_t, kSize>{}));
  expect_nccl_error(state_after(comms_[0], ncclSuccess), ncclRemoteError, "rank 1 refused a call");
}

TEST_P(Nccl, AGatherPairsWithNoScatter) {
  const auto x = buffers(kSize);
  const auto out = buffers(kSize);
  in_group([&](int rank, ncclComm_t comm, cudaStream_t stream) {
    (rank == 1 ? ncclScatter : ncclGather)(x[rank], out[rank], 1, ncclInt, rank % 2, comm, stream);
  });
  expect_nccl_error(state_after(comms_[0], ncclSuccess), ncclRemoteError,
                    "rank 1 sent a part of a scatter (number 1 of");
}

TEST_P(Nccl, BadCallsAreNamedAndTheRanksCarryOn) {
  const auto x = buffers(2);
  const auto expect_refused = [&](ncclResult_t code, const std::string& words, const auto& call) {
    expect_nccl_error(in_group([&](int rank, ncclComm_t comm, cudaStream_t stream) {
                        call(x[rank], rank, comm, stream);
                      }),
                      code, words);
  };
  const auto reducing = [](ncclDataType_t type, ncclRedOp_t op, size_t count = 1) {
    return [=](int* data, int /*rank*/, ncclComm_t comm, cudaStream_t stream) {
      ncclAllReduce(data, data, count, type, op, comm, stream);
    };
  };
  expect_refused(ncclInvalidUsage, "not reduce ncclFloat8e5m2", reducing(ncclFloat8e5m2, ncclSum));
  expect_refused(ncclInvalidUsage, "ncclUint32 only by", reducing(ncclUint32, ncclMax));
  expect_refused(ncclInvalidArgument, "no op 5", reducing(ncclInt, ncclNumOps));
  expect_refused(ncclInvalidArgument, "below 2^44", reducing(ncclInt, ncclSum, ~size_t{0}));
  expect_refused(ncclInvalidArgument, "root is 3", [](int* data, int, auto comm, auto stream) {
    ncclGather(data, data, 1, ncclInt, 3, comm, stream);
  });
  expect_refused(ncclInvalidArgument, "at address", [](int*, int, auto comm, auto stream) {
    ncclBcast(nullptr, 1, ncclInt, 0, comm, stream);
  });
  expect_refused(ncclInvalidArgument, "peer is -1", [](int* data, int, auto comm, auto stream) {
    ncclSend(data, 1, ncclInt, -1, comm, stream);
  });
  expect_refused(ncclInvalidUsage, "to itself", [](int* data, int rank, auto comm, auto stream) {
    ncclRecv(data, 1, ncclInt, rank, comm, stream);
  });
  if (device().is_cuda()) {
    expect_refused(ncclInvalidUsage, "a stream of its own", [&](int* data, int, auto comm, auto) {
      ncclBcast(data, 1, ncclInt, 0, comm, streams_[0]);
    });
  }
  expect_nccl_error(ncclGroupEnd(), ncclInvalidUsage, "ncclGroupEnd: this thread has started no");
  expect_nccl_error(ncclCommCount(comms_[0], nullptr), ncclInvalidArgument, "is null");
  expect_nccl_error(ncclMemFree(x[0] + 1), ncclInvalidArgument, "is not from ncclMemAlloc");
  ncclComm_t none = comms_[0];
  expect_nccl_error(ncclCommInitRank(&none, 2, {}, 0), ncclInvalidArgument, "ncclCommInitRank: ");
  EXPECT_EQ(none, nullptr);
  expect_a_sum();
}

}  // namespace
}  // namespace turnout::test
