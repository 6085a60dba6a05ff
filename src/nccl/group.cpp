#include "nccl/group.hpp"

#include <algorithm>
#include <mutex>
#include <utility>
#include <vector>

#include "nccl/results.hpp"
#include "runtime/stream.hpp"

namespace turnout::nccl {
namespace {

/// One rank's calls in a group.
struct Batch {
  std::shared_ptr<Rank> rank;
  std::vector<std::function<void()>> set_ups = {};
  std::vector<std::function<void()>> calls = {};
  std::vector<Stream> streams = {};
  std::vector<comm::Message> sends = {};
  std::vector<comm::Message> receives = {};
  std::vector<Stream> message_streams = {};
};

struct Group {
  int depth = 0;
  std::vector<Batch> batches;
  std::exception_ptr error;
};

thread_local Group this_group;

Batch& batch_of(const std::shared_ptr<Rank>& rank) {
  std::vector<Batch>& batches = this_group.batches;
  const auto found = std::ranges::find(batches, rank, &Batch::rank);
  return found != batches.end() ? *found : batches.emplace_back(Batch{rank});
}

void add_stream(std::vector<Stream>& streams, Stream stream) {
  if (cuda::is_default(stream)) stream = nullptr;
  if (std::ranges::count(streams, stream) == 0) streams.push_back(stream);
}

/// A message of a rank to itself needs both its ends in the group. In place, it is no work.
void pair_own_messages(Batch& batch, int rank) {
  const auto is_own = [&](const comm::Message& message) { return message.peer == rank; };
  auto send = std::ranges::find_if(batch.sends, is_own);
  auto receive = std::ranges::find_if(batch.receives, is_own);
  while (send != batch.sends.end() && receive != batch.receives.end()) {
    const Tensor& x = send->tensor;
    const Tensor& out = receive->tensor;
    const bool in_place =
        x.data() == out.data() && x.dtype() == out.dtype() && x.shape() == out.shape();
    send = in_place ? batch.sends.erase(send) : send + 1;
    receive = in_place ? batch.receives.erase(receive) : receive + 1;
    send = std::find_if(send, batch.sends.end(), is_own);
    receive = std::find_if(receive, batch.receives.end(), is_own);
  }
  if (send != batch.sends.end() || receive != batch.receives.end())
    throw UsageError("rank ", rank, " has a message to itself whose other end is not in the group");
}

/// One kernel, in the first stream. It follows the other streams, and they follow it.
void exchange_messages(Batch& batch) {
  Joined& joined = batch.rank->joined();
  pair_own_messages(batch, joined.comm.rank());
  const Device device = joined.comm.device();
  Stream first = batch.message_streams.front();
  if (!device.is_cuda()) batch.message_streams.clear();
  for (Stream other : batch.message_streams) cuda::order_after(device.index, first, other);
  joined.mailboxes.exchange(batch.sends, batch.receives, {first});
  for (Stream other : batch.message_streams) cuda::order_after(device.index, other, first);
}

bool waits_on_host(const Batch& batch) {
  if (!batch.set_ups.empty()) return true;
  const comm::detail::CommState& state = batch.rank->joined().state();
  return !state.options.device.is_cuda() ||
         (state.topology.gpu_sharers(state.topology.rank(), true) > 1 &&
          std::ranges::count(batch.streams, nullptr) > 0);
}

/// Ranks on one GPU wait for each other's kernels, which must not be queued behind each other. On
/// the default stream the communicator sees to that, if they are all there.
void check_streams(const Batch& one, const Batch& other) {
  if (one.streams.empty() || other.streams.empty()) return;
  const comm::detail::CommState& a = one.rank->joined().state();
  const comm::detail::CommState& b = other.rank->joined().state();
  if (!a.options.device.is_cuda() || a.options.device != b.options.device ||
      a.topology.secret() != b.topology.secret())
    return;
  for (Stream first : one.streams) {
    for (Stream second : other.streams) {
      if (first == nullptr ? second == nullptr : second != nullptr && second != first) continue;
      throw UsageError("ranks ", a.topology.rank(), " and ", b.topology.rank(), " share ",
                       a.options.device, " and use the streams ", first, " and ", second,
                       "; give each a stream of its own, or all of them the default one");
    }
  }
}

/// If the streams would deadlock, every collective is refused, and no message is sent.
void refuse_bad_streams(Group& group) {
  try {
    for (std::size_t second = 1; second < group.batches.size(); ++second) {
      for (std::size_t first = 0; first < second; ++first)
        check_streams(group.batches[first], group.batches[second]);
    }
  } catch (const UsageError& error) {
    group.error = std::current_exception();
    for (Batch& batch : group.batches) {
      if (!batch.calls.empty())
        std::ranges::fill(batch.calls, refusal(batch.rank->joined(), error));
      batch.message_streams.clear();
    }
  }
}

/// A call that fails does not keep the rest from starting, since other ranks wait for them.
void run_group(Group group) {
  refuse_bad_streams(group);
  std::vector<Batch>& batches = group.batches;
  std::size_t most_calls = 0;
  for (Batch& batch : batches) {
    batch.calls.insert(batch.calls.begin(), batch.set_ups.begin(), batch.set_ups.end());
    if (!batch.message_streams.empty()) batch.calls.emplace_back([&] { exchange_messages(batch); });
    most_calls = std::max(most_calls, batch.calls.size());
  }
  std::mutex mutex;
  const auto attempt = [&](const std::function<void()>& call) {
    try {
      call();
    } catch (const std::exception&) {
      const std::scoped_lock lock(mutex);
      if (!group.error) group.error = std::current_exception();
    }
  };
  if (batches.size() > 1 && std::ranges::any_of(batches, waits_on_host)) {
    comm::run_threads(static_cast<int>(batches.size()), [&](comm::CpuThreads threads) {
      std::ranges::for_each(batches[threads.rank()].calls, attempt);
    });
  } else {
    // The ranks take turns: a launch can wait for room in a queue, and so for an earlier kernel.
    for (std::size_t nth = 0; nth < most_calls; ++nth) {
      for (const Batch& batch : batches) {
        if (nth < batch.calls.size()) attempt(batch.calls[nth]);
      }
    }
  }
  if (group.error) std::rethrow_exception(group.error);
}

void end_group() {
  if (this_group.depth == 0) throw UsageError("this thread has started no group");
  if (--this_group.depth == 0) run_group(std::exchange(this_group, {}));
}

}  // namespace

bool is_grouping() { return this_group.depth > 0; }

void add_set_up(const std::shared_ptr<Rank>& rank, std::function<void()> work) {
  batch_of(rank).set_ups.push_back(std::move(work));
}

void add_collective(const std::shared_ptr<Rank>& rank, Stream stream, std::function<void()> work) {
  Batch& batch = batch_of(rank);
  add_stream(batch.streams, stream);
  batch.calls.push_back(std::move(work));
}

void add_message(const std::shared_ptr<Rank>& rank, Stream stream, const comm::Message& message,
                 bool sends) {
  Batch& batch = batch_of(rank);
  add_stream(batch.streams, stream);
  add_stream(batch.message_streams, stream);
  (sends ? batch.sends : batch.receives).push_back(message);
}

std::function<void()> refusal(const Joined& joined, const std::exception& error) {
  return [&joined, reason = std::string(error.what())] { joined.state().refuse(reason); };
}

ncclResult_t grouped(const char* function, const std::function<void()>& add) {
  ++this_group.depth;
  const ncclResult_t added = result_of(function, [&] {
    try {
      add();
    } catch (const std::exception&) {
      if (!this_group.error) this_group.error = std::current_exception();
      throw;
    }
  });
  const ncclResult_t ended = result_of(function, end_group);
  return added != ncclSuccess ? added : ended;
}

}  // namespace turnout::nccl

ncclResult_t ncclGroupStart() {
  ++turnout::nccl::this_group.depth;
  return ncclSuccess;
}
TURNOUT_NCCL_ALIAS(ncclGroupStart);

ncclResult_t ncclGroupEnd() { return turnout::nccl::result_of(__func__, turnout::nccl::end_group); }
TURNOUT_NCCL_ALIAS(ncclGroupEnd);
