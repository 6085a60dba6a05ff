#include "comm/messages/rings.hpp"

#include <algorithm>
#include <vector>

#include "comm/collectives.hpp"
#include "comm/kernels/messages.hpp"
#include "comm/kernels/sources.hpp"
#include "comm/windows.hpp"

namespace turnout::comm {
namespace {

RingLayout ring_layout(const Topology& topology) {
  // Between nodes the link is the limit, and each channel costs pinned memory.
  const int channels = topology.nodes() == 1 ? 16 : 2;
  return {.channels = std::min(channels, topology.least_sm_budget()),
          .size = topology.size(),
          .chunk_bytes = round_up(u64{256 << 10} / topology.size(), u64{16 << 10})};
}

/// Cuts a batch that is too long for one launch. Both ends of a message give it the same key: the
/// distance from the sender to the receiver, and its place in its lane. Each rank takes the keys in
/// order, so the lowest one that has not ended is running at both its ends.
std::vector<std::span<Transfer>> cut_by_distance(std::span<Transfer> transfers, int rank,
                                                 int size) {
  using Key = std::pair<int, int>;
  std::vector<int> seen(2 * static_cast<std::size_t>(size));
  std::vector<std::pair<Key, Transfer>> keyed;
  for (const Transfer& transfer : transfers) {
    const int distance = transfer.sends ? transfer.peer - rank : rank - transfer.peer;
    keyed.emplace_back(Key((distance + size) % size, seen[transfer.lane()]++), transfer);
  }
  std::ranges::sort(keyed, {}, [](const auto& entry) { return entry.first; });
  std::ranges::transform(keyed, transfers.begin(), [](const auto& entry) { return entry.second; });
  std::vector<std::span<Transfer>> launches;
  for (std::size_t begin = 0, end = 0; begin < keyed.size(); begin = end) {
    end = std::min(begin + kMaxTransfers, keyed.size());
    if (end < keyed.size() && keyed[end].first == keyed[end - 1].first) --end;
    launches.push_back(transfers.subspan(begin, end - begin));
  }
  return launches;
}

}  // namespace

cuda::KernelSource message_source() {
  return {"turnout_messages",
          "#include \"comm/kernels/messages.hpp\"\nusing namespace turnout::comm;\n"
          "extern \"C\" __global__ void __launch_bounds__(kMessageThreads, 1)\n"
          "turnout_messages(const __grid_constant__ MessageParams params) {\n"
          "  __shared__ MessageProgress progress;\n"
          "  run_messages(Block(), params, blockIdx.x, progress);\n}\n",
          sources()};
}

Rings::Rings(detail::CommState& state, std::string_view operation) {
  const Topology& topology = state.topology;
  if (const Device device = state.options.device; device.is_cuda()) {
    state.agree_after_loading(operation, [&] {
      // The lock keeps thread ranks from each compiling the same kernel.
      static auto* const mutex = new std::mutex;
      const std::scoped_lock lock(*mutex);
      kernel_ = &cuda::load(device.index, message_source());
      return std::string();
    });
  }
  const RingLayout& layout = params_.layout = ring_layout(topology);
  shared_ = allocate_window(
      state, layout.counts_bytes() + layout.slot(topology.largest_node(), 0, 0), operation);
  params_.shared = shared_->handle;
  if (topology.nodes() > 1) {
    net_buffer_ = allocate_net_buffer(state, layout.slot(2 * layout.size, 0, 0), operation);
    params_.net_buffer = net_buffer_->handle;
  }
  device_comm_ = detail::DeviceCommState::create(
      state, {.barriers = 0, .signals = 2 * layout.channels}, operation, false);
  params_.comm = device_comm_->handle();
  state.control.all_gather(operation, "");  // No kernel starts while a rank is still setting up.
}

bool Rings::run(detail::CommState& state, const char* operation, std::span<Transfer> transfers,
                SendEnds ends, Stream stream) const {
  MessageParams params = params_;
  params.confirms_on_node = ends == SendEnds::Received;
  params.confirms_across_nodes = ends != SendEnds::Buffered;
  if (transfers.size() <= kMaxTransfers)
    return transfers.empty() || launch(state, operation, transfers, params, stream);
  return std::ranges::all_of(
      cut_by_distance(transfers, params.comm.rank, params.comm.size),
      [&](std::span<Transfer> part) { return launch(state, operation, part, params, stream); });
}

bool Rings::launch(detail::CommState& state, const char* operation, std::span<Transfer> transfers,
                   MessageParams& params, Stream stream) const {
  if (transfers.size() > 1) std::ranges::stable_sort(transfers, {}, &Transfer::lane);
  u64 largest = 1;
  params.lanes = 0;
  for (std::size_t i = 0; i < transfers.size(); ++i) {
    params.transfers[i] = transfers[i];
    largest = std::max(largest, transfers[i].bytes());
    if (i == 0 || transfers[i].lane() != transfers[i - 1].lane())
      params.lane_starts[params.lanes++] = static_cast<u8>(i);
  }
  params.lane_starts[params.lanes] = static_cast<u8>(transfers.size());
  if (kernel_ == nullptr) {
    MessageProgress progress;
    return run_messages(Thread(), params, 0, progress);
  }
  const RingLayout& layout = params.layout;
  const auto channels =
      static_cast<unsigned>(std::min<u64>(layout.channels, ceil_div(largest, layout.chunk_bytes)));
  device_comm_->wake_proxy();
  const auto start = [&](Stream chosen) {
    cuda::launch(*kernel_, {.blocks = channels, .threads = kMessageThreads}, &params, chosen);
  };
  state.collectives->order()->enqueue(operation, stream, start, LaunchOrder::Among::SomeRanks);
  return true;
}

std::optional<int> Rings::next_tag(int peer) const {
  const u64 taken = lane_count(params_, 0, lane_of(peer, false)).slots;
  if (read_count(params_.comm, peer, RingLayout::filled(0)) == taken) return std::nullopt;
  return reinterpret_cast<const Envelope*>(inbound_slot(params_, peer, 0, taken))->tag;
}

u64 Rings::capacity() const {
  return params_.layout.channels * RingLayout::kSlots * params_.layout.chunk_bytes;
}

}  // namespace turnout::comm
