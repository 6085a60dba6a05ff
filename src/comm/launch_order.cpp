#include "comm/launch_order.hpp"

#include <thread>
#include <utility>

#include "base/environment.hpp"
#include "base/fail.hpp"
#include "runtime/memory.hpp"

namespace turnout::comm {
namespace {

int hardware_queues() {
  const long asked = std::strtol(environment("CUDA_DEVICE_MAX_CONNECTIONS").c_str(), nullptr, 10);
  return asked > 0 ? static_cast<int>(std::min(asked, 32L)) : 8;
}

}  // namespace

LaunchOrder::LaunchOrder(detail::CommState& state)
    : state_(state), device_(state.options.device.index), last_(device_) {
  const int rank = state.topology.rank();
  const int threads = state.topology.gpu_sharers(rank, true);
  state.agree("Communicator", [&] {
    if (state.topology.sm_budget(rank) == 0) {
      fail(ErrorCode::InvalidArgument, state.topology.gpu_sharers(rank),
           " ranks share a GPU that has only ", state.topology.info(rank).sm_count, " SMs");
    }
    if (threads > hardware_queues()) {
      fail(ErrorCode::InvalidArgument, threads,
           " thread ranks share a GPU, but their streams only ", hardware_queues(),
           " hardware queues; set CUDA_DEVICE_MAX_CONNECTIONS, to at most 32, before CUDA starts");
    }
    return std::string();
  });
  if (threads == 1) return;
  own_stream_.emplace(device_);
  const RankInfo& own = state.topology.info(rank);
  for (int peer = 0; peer < state.topology.size(); ++peer) {
    const RankInfo& info = state.topology.info(peer);
    if (info.gpu == own.gpu && info.process == own.process) sharers_.push_back(peer);
  }
  state.health->set_hint(
      ". These ranks share a GPU and a process: each needs a stream of its own and "
      "CUDA_DEVICE_MAX_CONNECTIONS=32, and loading a kernel or freeing memory waits for the "
      "others");
}

void LaunchOrder::enqueue(std::string_view operation, Stream stream,
                          const std::function<void(Stream)>& launch, Among among) {
  if (cuda::is_capturing(device_, stream)) return launch(stream);
  if (cuda::is_default(stream)) stream = nullptr;
  // The ranks' kernels would wait behind each other on the default stream, so there the host waits
  // instead. They pass a host barrier first, so that none is still loading a kernel while another's
  // spins.
  const bool blocks = own_stream_ && stream == nullptr;
  if (blocks) {
    cuda::synchronize(device_, nullptr);
    stream = own_stream_->get();
    if (among == Among::AllRanks)
      state_.control.all_gather("a collective on the default stream", "", nullptr, sharers_);
  }
  const bool other_thread =
      std::exchange(last_thread_, std::this_thread::get_id()) != std::this_thread::get_id();
  if (last_stream_ && (stream != *last_stream_ || (cuda::is_per_thread(stream) && other_thread))) {
    // A new stream that starts by waiting for an event can hold up another thread's kernel, for
    // which the event is waiting. Among threads that share a GPU, the host therefore waits instead.
    if (own_stream_) {
      finish();
    } else {
      last_.hold_back(stream);
    }
  }
  launch(stream);
  last_.record(stream);
  last_stream_ = stream;
  if (!blocks) return;
  finish();
  state_.health->check(operation);
}

void LaunchOrder::finish() const {
  for (int polls = 0; !last_.has_happened(); ++polls) {
    state_.health->poll_cancellation();
    std::this_thread::sleep_for(std::chrono::microseconds(polls < 1000 ? 1 : 200));
  }
}

}  // namespace turnout::comm
