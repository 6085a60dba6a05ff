#include <csignal>
#include <mutex>
#include <set>
#include <thread>

#include "comm/shuffled_network.hpp"
#include "comm/vectors.hpp"
#include "runtime/graph.hpp"
#include "runtime/memory.hpp"

namespace turnout::test {
namespace {

using comm::Mailboxes;
using comm::Message;

TURNOUT_SUITE_ON_BOTH_DEVICES(Messages);

/// More than the rings between two ranks hold.
std::size_t beyond_rings(Device device) { return device.is_cuda() ? 20000003 : 1200007; }

Tensor bytes_tensor(Rank& rank, std::size_t count, unsigned seed) {
  return tensor_of(rank, DType::UInt8, seeded_bytes(count, seed));
}

/// Waits for the rank's stream, where it has one, and throws if the communicator has failed.
void finish_messages(const Rank& rank) {
  if (rank.device.is_cuda()) cuda::synchronize(0, rank.stream());
  rank.comm.check();
}

/// Seeded messages between any two ranks, or from one to itself, in one exchange on each.
void exchange_at_random(Rank& rank, const Mailboxes& mailboxes, unsigned seed, int count,
                        std::size_t largest) {
  std::mt19937 random(seed);
  std::vector<Message> sends;
  std::vector<Message> receives;
  std::vector<std::vector<u8>> expected;
  for (int nth = 0; nth < count; ++nth) {
    const int from = static_cast<int>(random() % rank.size);
    const int to = static_cast<int>(random() % rank.size);
    const std::size_t bytes = largest >> random() % 24;
    const std::size_t skew = random() % 2 * (random() % 16);
    const auto skewed = [&](unsigned contents) {
      std::vector<u8> values = seeded_bytes(bytes, contents);
      values.insert(values.begin(), skew, 0);
      return Tensor(static_cast<u8*>(tensor_of(rank, DType::UInt8, values).data()) + skew,
                    DType::UInt8, {static_cast<i64>(bytes)}, rank.device);
    };
    if (from == rank.index) sends.push_back({skewed(seed + nth), to, nth});
    if (to != rank.index) continue;
    receives.push_back({skewed(~0U / 2), from, nth});
    expected.push_back(seeded_bytes(bytes, seed + nth));
  }
  rank.comm.barrier();
  mailboxes.exchange(sends, receives, {rank.stream()});
  finish_messages(rank);
  for (std::size_t i = 0; i < receives.size(); ++i)
    EXPECT_TRUE(vector_of(rank, receives[i].tensor) == expected[i]) << seed << ", " << i;
  rank.comm.barrier();
}

void exchange_in_every_way(Rank& rank) {
  const Mailboxes mailboxes = rank.comm.mailboxes();
  for (unsigned seed = 0; seed < 4; ++seed)
    exchange_at_random(rank, mailboxes, seed, 8 * rank.size, beyond_rings(rank.device));
  // Several launches, with messages that no ring holds among them.
  exchange_at_random(rank, mailboxes, 4, 150 * rank.size, 1200007);
}

TEST_P(Messages, NoneOfAnExchangeWaitsForAnother) {
  for (const int size : {1, 2, 5}) run_ranks({device(), {size}}, exchange_in_every_way);
}

TEST_P(Messages, CrossANetworkThatReorders) {
  const ShuffledNetwork network;
  run_ranks({device(), {2, 1}, 60}, exchange_in_every_way);
}

TEST_P(Messages, SmallProcessesOverUcx) {
  TURNOUT_SKIP_WITHOUT_UCX();
  run_ranks({device(), {2, 1}, 120, true},
            [](Rank& rank) { exchange_at_random(rank, rank.comm.mailboxes(), 0, 30, 3000001); });
}

TEST_P(Messages, ArriveInOrderThoughTheSenderHasClosed) {
  const ShuffledNetwork network;
  for (const std::vector<int>& nodes : {std::vector{2}, std::vector{1, 1}}) {
    run_ranks({device(), nodes}, [](Rank& rank) {
      const Mailboxes mailboxes = rank.comm.mailboxes();
      const std::array<std::size_t, 4> sizes = {beyond_rings(rank.device), 5, 0, 70000};
      std::vector<Tensor> tensors;
      tensors.reserve(sizes.size());
      for (const std::size_t bytes : sizes)
        tensors.push_back(bytes_tensor(rank, bytes, rank.index));
      rank.comm.barrier();
      for (const Tensor& tensor : tensors) {
        if (rank.index == 0) mailboxes.send(tensor, 1, 7, {rank.stream()});
        if (rank.index == 0) continue;
        std::this_thread::sleep_for(std::chrono::milliseconds(10));
        mailboxes.receive(tensor, 0, 7, {rank.stream()});
      }
      finish_messages(rank);
      for (const Tensor& tensor : tensors)
        EXPECT_TRUE(vector_of(rank, tensor) == seeded_bytes(tensor.element_count(), 0));
    });
  }
}

TEST_P(Messages, EndsThatDisagreeAreAnErrorAndLeaveNaN) {
  struct Case {
    DType dtype;
    int elements;
    int tag;
    const char* words;
  };
  for (const Case& sent : {Case{DType::Float32, 5, 0, "sent 5 elements of float32, but rank 1"},
                           Case{DType::Int32, 4, 0, "int32, but rank 1 expected 4 elements"},
                           Case{DType::Float32, 4, -3, "tag -3, but rank 1 expected a"}}) {
    run_ranks({device(), {2}}, [&](Rank& rank) {
      const Mailboxes mailboxes = rank.comm.mailboxes();
      const Case own = rank.index == 0 ? sent : Case{DType::Float32, 4, 0, ""};
      const Tensor tensor = tensor_of(rank, own.dtype, std::vector<int>(own.elements));
      rank.comm.barrier();
      expect_comm_error(0, sent.words, [&] {
        if (rank.index == 0) mailboxes.send(tensor, 1, own.tag, {rank.stream()});
        if (rank.index == 1) mailboxes.receive(tensor, 0, own.tag, {rank.stream()});
        await_failure(rank);
      });
      EXPECT_EQ(vector_of<int>(rank, tensor), std::vector(own.elements, -rank.index));
    });
  }
}

// Rank 1 is only late, and comes first among the lanes.
TEST_P(Messages, APeerThatDiesIsNamedBeforeOneThatIsLate) {
  run_ranks({device(), {3}, 60, true, {}, 2}, [](Rank& rank) {
    const Mailboxes mailboxes = rank.comm.mailboxes();
    const std::array<Message, 2> receives = {Message{bytes_tensor(rank, 8, 0), 1},
                                             Message{bytes_tensor(rank, 8, 0), 2}};
    rank.comm.barrier();
    if (rank.index == 2) static_cast<void>(std::raise(SIGKILL));
    expect_comm_error(2, "has died: rank 0 waited for a message", [&] {
      if (rank.index == 0) mailboxes.exchange({}, receives, {rank.stream()});
      await_failure(rank);
    });
  });
}

TEST_P(Messages, BadArgumentsAreRefused) {
  run_ranks({device(), {1}}, [](Rank& rank) {
    const Mailboxes mailboxes = rank.comm.mailboxes();
    auto* const data = static_cast<u8*>(rank.allocate(64));
    const auto at = [&](int offset) {
      return std::array{Message{{data + offset, DType::UInt8, {8}, rank.device}}};
    };
    constexpr ErrorCode kValue = ErrorCode::InvalidArgument;
    expect_refusal(kValue, "peer is 1", [&] { mailboxes.send(at(0)[0].tensor, 1); });
    expect_refusal(kValue, "contiguous",
                   [&] { mailboxes.receive({data, DType::UInt8, {4}, {2}, rank.device}, 0); });
    for (const int offset : {1, 8, 15})
      expect_refusal(kValue, "overlaps", [&] { mailboxes.exchange(at(8), at(offset)); });
    mailboxes.exchange(at(8), at(16), {rank.stream()});
    finish_messages(rank);
    rank.comm.close();
    expect_refusal(kValue, "closed", [&] { mailboxes.exchange(at(8), at(0)); });
  });
}

TEST(CpuMessages, ComeFromAnyRankByTheirTag) {
  run_ranks({Device::cpu(), {4}}, [](Rank& rank) {
    const Mailboxes mailboxes = rank.comm.mailboxes();
    const Tensor tensor = bytes_tensor(rank, 700001, rank.index);
    // Those of the first tag have closed by the time of the second.
    if (rank.index > 0) return mailboxes.send(tensor, 0, rank.index == 1 ? 2 : 1);
    std::set<int> senders;
    for (const int tag : {1, 1, 2}) {
      const int sender = mailboxes.receive_from_any(tensor, tag);
      EXPECT_EQ(sender == 1, tag == 2);
      EXPECT_TRUE(vector_of(rank, tensor) == seeded_bytes(700001, sender));
      senders.insert(sender);
    }
    EXPECT_EQ(senders, (std::set{1, 2, 3}));
    EXPECT_THROW(static_cast<void>(mailboxes.receive_from_any(tensor)), comm::CommError);
  });
}

TEST(GpuMessages, AreCapturedInGraphs) {
  TURNOUT_SKIP_WITHOUT_GPU();
  std::mutex capturing;  // The strictest capture forbids other threads most calls.
  run_ranks({Device::cuda(), {3}}, [&](Rank& rank) {
    const Mailboxes mailboxes = rank.comm.mailboxes();
    const std::size_t bytes = beyond_rings(rank.device);
    const Message send = {bytes_tensor(rank, bytes, 0), (rank.index + 1) % 3};
    const Message receive = {bytes_tensor(rank, bytes, 0), (rank.index + 2) % 3};
    rank.comm.barrier();
    std::unique_lock lock(capturing);
    const cuda::Graph graph(
        0, rank.stream(), [&] { mailboxes.exchange({&send, 1}, {&receive, 1}, {rank.stream()}); });
    lock.unlock();
    for (int replay = 1; replay < 4; ++replay) {
      rank.write(send.tensor.data(), seeded_bytes(bytes, 3 * replay + rank.index).data(), bytes);
      rank.comm.barrier();
      graph.replay(rank.stream());
      EXPECT_TRUE(vector_of(rank, receive.tensor) ==
                  seeded_bytes(bytes, 3 * replay + receive.peer));
    }
    rank.comm.barrier();
  });
}

// Each rank's sender and receiver are threads, and meanwhile it keeps waiting for the whole GPU.
TEST(GpuMessages, PassBetweenCpuRanks) {
  TURNOUT_SKIP_WITHOUT_GPU();
  const ShuffledNetwork network;
  for (const std::vector<int>& nodes : {std::vector{2}, std::vector{1, 1}}) {
    run_ranks({Device::cpu(), nodes}, [](Rank& rank) {
      const Mailboxes mailboxes = rank.comm.mailboxes();
      comm::run_threads(2, [&](comm::CpuThreads threads) {
        const cuda::OwnedStream stream(0);
        const int peer = 1 - rank.index;
        for (const i64 bytes : {20000003, 0, 9}) {
          std::vector<u8> values = seeded_bytes(bytes, rank.index);
          const Tensor tensor(cuda::allocate(0, bytes), DType::UInt8, {bytes}, Device::cuda());
          cuda::upload(0, tensor.data(), values.data(), bytes, stream.get());
          if (threads.rank() == 0) {
            mailboxes.send(tensor, peer, 0, {stream.get()});
          } else {
            EXPECT_EQ(mailboxes.receive_from_any(tensor, 0, {stream.get()}), peer);
            cuda::download(0, values.data(), tensor.data(), bytes, stream.get());
            EXPECT_TRUE(values == seeded_bytes(bytes, peer));
          }
          cuda::free(0, tensor.data());
        }
      });
      rank.comm.barrier();
    });
  }
}

}  // namespace
}  // namespace turnout::test
