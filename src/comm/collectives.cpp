#include "comm/collectives.hpp"

#include <algorithm>

#include "base/fail.hpp"
#include "comm/kernels/collectives.hpp"
#include "comm/kernels/sources.hpp"
#include "comm/windows.hpp"
#include "runtime/memory.hpp"

namespace turnout::comm {
namespace {

constexpr const char* kSetUp = "Communicator";

using CpuCollective = bool (*)(Thread, const CollectiveParams&, int);

struct SummedType {
  DType dtype;
  const char* element;
  CpuCollective on_one_node;
  CpuCollective across_nodes;
};

template <class Element>
constexpr SummedType summed(DType dtype, const char* name) {
  return {dtype, name, run_collective<Element, false, Thread>,
          run_collective<Element, true, Thread>};
}

constexpr std::array kSummedTypes = {summed<Float32Element>(DType::Float32, "Float32Element"),
                                     summed<BFloat16Element>(DType::BFloat16, "BFloat16Element"),
                                     summed<Float16Element>(DType::Float16, "Float16Element"),
                                     summed<Int32Element>(DType::Int32, "Int32Element"),
                                     summed<Float64Element>(DType::Float64, "Float64Element"),
                                     summed<Int64Element>(DType::Int64, "Int64Element"),
                                     summed<Int8Element>(DType::Int8, "Int8Element"),
                                     summed<UInt8Element>(DType::UInt8, "UInt8Element")};

std::size_t index_of(DType dtype) {
  const DType held = dtype == DType::Bool ? DType::UInt8 : dtype;
  return std::ranges::find(kSummedTypes, held, &SummedType::dtype) - kSummedTypes.begin();
}

/// Collectives that only copy can use any variant, so other dtypes take the first. So does an
/// all-gather, since the variants for bytes have no lines.
std::size_t variant_of(const Signature& call) {
  if (call.collective == Collective::AllGather) return 0;
  return index_of(static_cast<DType>(call.dtype)) % kSummedTypes.size();
}

ChannelLayout layout_for(const Topology& topology) {
  const bool on_gpu = topology.info(0).on_gpu;
  const bool one_node = topology.nodes() == 1;
  // Between nodes the link is the limit, and each channel costs pinned memory.
  const int channels = std::min(one_node ? 32 : 4, topology.least_sm_budget());
  // The last warp is left for the headers.
  constexpr u64 kBlockPacketBytes = (kChannelThreads - 32) * sizeof(Packet16::Data);
  // A step fits the nearest cache, but across nodes it must be worth a round trip.
  const u64 step_bytes = one_node ? 256 << 10 : (on_gpu ? 1 : 4) << 20;
  const bool has_lines = on_gpu && one_node && topology.size() > 1 && topology.size() <= kStepLines;
  return {.channels = channels,
          .nodes = topology.nodes(),
          .size = topology.size(),
          .rails = topology.smallest_node(),
          .largest_node = topology.largest_node(),
          .packet_bytes = !one_node ? 0
                          : on_gpu  ? kBlockPacketBytes
                                    : 64,
          .piece_bytes = round_up(step_bytes / topology.size(), 4096),
          .line_bytes = has_lines ? kChannelThreads / 32 * sizeof(WarpLines) : 0};
}

bool suits_lines(const CollectiveParams& params) {
  constexpr u64 kMostLineBytes = u64{kVectorBytes} << 30;  // A channel counts vectors in an int.
  const Collective collective = params.call.collective;
  const bool has_parts =
      collective == Collective::ReduceScatter || collective == Collective::AllGather;
  const u64 addresses = reinterpret_cast<u64>(params.in) | reinterpret_cast<u64>(params.out) |
                        (has_parts ? params.span : 0);
  const Reduction reduction = params.call.reduction;
  const bool sums =
      (collective == Collective::AllReduce || collective == Collective::ReduceScatter) &&
      (reduction == Reduction::Sum || reduction == Reduction::Average) &&
      size_of(static_cast<DType>(params.call.dtype)) > 1;
  return params.layout.line_bytes > 0 && (sums || collective == Collective::AllGather) &&
         addresses % kVectorBytes == 0 && params.span / params.layout.channels < kMostLineBytes;
}

}  // namespace

bool can_reduce(DType dtype) { return index_of(dtype) < kSummedTypes.size(); }

std::vector<cuda::KernelSource> collective_sources(bool across_nodes) {
  std::vector<cuda::KernelSource> all;
  all.reserve(kSummedTypes.size());
  const std::string name = across_nodes ? "turnout_across_nodes" : "turnout_collective";
  for (const SummedType& type : kSummedTypes) {
    all.push_back(
        {name,
         concat("#include \"comm/kernels/collectives.hpp\"\nusing namespace turnout::comm;\n"
                "extern \"C\" __global__ void __launch_bounds__(kChannelThreads, 1)\n",
                name,
                "(const __grid_constant__ CollectiveParams params) {\n"
                "  run_collective<",
                type.element, across_nodes ? ", true" : ", false",
                ">(Block(), params, blockIdx.x);\n}\n"),
         sources(), across_nodes ? 0 : kPrefetchedBytes});
  }
  return all;
}

void load_collectives(int device, bool across_nodes) {
  // The lock keeps thread ranks from each compiling the same kernels.
  static auto* const mutex = new std::mutex;
  const std::scoped_lock lock(*mutex);
  cuda::preload(device, collective_sources(across_nodes));
}

Collectives::Collectives(detail::CommState& state) : state_(state) {
  if (const Device device = state.options.device; device.is_cuda()) {
    order_.emplace(state);
    const bool across_nodes = state.topology.nodes() > 1;
    load_collectives(device.index, across_nodes);
    for (const cuda::KernelSource& source : collective_sources(across_nodes))
      kernels_.push_back(&cuda::load(device.index, source));
  }
  const ChannelLayout& layout = params_.layout = layout_for(state.topology);
  shared_ = allocate_window(state, layout.channels * layout.shared_bytes(), kSetUp);
  params_.shared = shared_->handle;
  if (layout.nodes > 1) {
    net_buffer_ = allocate_net_buffer(state, layout.channels * layout.net_buffer_bytes(), kSetUp);
    params_.net_buffer = net_buffer_->handle;
  }
  state.agree(kSetUp, [&] {
    starts_ = allocate_shared_with_host(state.options.device,
                                        sizeof(u64) * layout.size * 2 * (layout.size + 1));
    return std::string();
  });
  const Needs needs = {
      .barriers = layout.channels, .signals = layout.channels, .connection = Connection::Rail};
  device_comm_ = detail::DeviceCommState::create(state, needs, kSetUp, false);
  params_.comm = device_comm_->handle();
  state.control.all_gather(kSetUp, "");  // No kernel starts while a rank is still setting up.
}

/// A tensor's window id and offset in one word, or 0. The id is included because a rank maps its
/// peers' parts of a window only while it holds its own.
u64 Collectives::place_of(const void* data, u64 bytes) const {
  const auto offset_in = [&](const WindowHandle& window) {
    return reinterpret_cast<u64>(data) - reinterpret_cast<u64>(window.data);
  };
  const auto entry = state_.windows->newest([&](const WindowHandle& window) {
    return offset_in(window) < window.bytes && bytes <= window.bytes - offset_in(window);
  });
  if (!entry || reinterpret_cast<u64>(data) % kVectorBytes != 0) return 0;
  return static_cast<u64>(entry->handle.id + 1) << 40 | offset_in(entry->handle);
}

void Collectives::run(const Signature& call, const void* in, void* out, u64 span, Stream stream) {
  CollectiveParams params = params_;
  params.call = call;
  params.in = static_cast<const char*>(in);
  params.out = static_cast<char*>(out);
  params.span = span;
  launch(params, stream);
}

void Collectives::run_uneven(const Tensor& x, const Tensor& out, std::span<const i64> sent,
                             std::span<const i64> received, Stream stream) {
  const int size = params_.layout.size;
  const int rank = params_.comm.rank;
  const u64 element = size_of(x.dtype());
  auto* const table = static_cast<u64*>(starts_.get());
  const auto starts = [&](int owner, int side) {
    return table + i64{2 * owner + side} * (size + 1);
  };
  state_.finish_launches();  // An earlier call's kernel may still read the table.
  for (int peer = 0; peer < size; ++peer) {
    starts(rank, 0)[peer + 1] = starts(rank, 0)[peer] + sent[peer] * element;
    starts(rank, 1)[peer + 1] = starts(rank, 1)[peer] + received[peer] * element;
  }
  // Under the call's own signature, so that it pairs with no other all-gather.
  const Signature call = signature_of(Collective::AllToAllUneven, x.dtype(), {});
  Signature gather = call;
  gather.collective = Collective::AllGather;
  run(gather, starts(rank, 0), table, sizeof(u64) * 2 * (size + 1), stream);
  state_.finish_launches();
  state_.health->check(to_string(call.collective));

  CollectiveParams params = params_;
  for (int from = 0; from < size; ++from) {
    for (int to = 0; to < size; ++to) {
      const u64 bytes = starts(from, 0)[to + 1] - starts(from, 0)[to];
      const u64 room = starts(to, 1)[from + 1] - starts(to, 1)[from];
      params.span = std::max(params.span, bytes);
      if (bytes == room) continue;
      state_.health->report_error(
          from, concat("rank ", from, " sends ", bytes / element, " elements to rank ", to,
                       ", which expects ", room / element));
      return state_.throw_failure(to_string(call.collective));
    }
  }
  params.call = call;
  params.in = static_cast<const char*>(x.data());
  params.out = static_cast<char*>(out.data());
  params.in_starts = starts(rank, 0);
  params.out_starts = starts(rank, 1);
  launch(params, stream);
}

void Collectives::launch(CollectiveParams params, Stream stream) {
  const ChannelLayout& layout = params.layout;
  const Signature& call = params.call;
  const u64 span = params.span;
  const bool sums_on_node = call.collective == Collective::AllReduce && layout.nodes == 1;
  params.by_packets = sums_on_node && call.reduction == Reduction::Sum &&
                      span <= std::min(layout.channels, 8) * layout.packet_bytes;
  // Up to here, lines take less time than the two barriers of a sum in windows.
  const bool prefers_lines = suits_lines(params) && span <= 1 << 20;
  if (sums_on_node && !params.by_packets && !prefers_lines) {
    params.places[1] = place_of(params.out, span);
    params.places[0] = params.places[1] == 0 ? 0 : place_of(params.in, span);
  }
  if (params.places[0] == 0) params.places[1] = !params.by_packets && suits_lines(params) ? 1 : 0;
  const u64 least = params.by_packets   ? layout.packet_bytes
                    : layout.nodes == 1 ? 8 << 10
                                        : layout.piece_bytes;
  params.channel_span = std::max(least, round_up(ceil_div(span, layout.channels), 128));

  const char* const operation = to_string(collective_in(call.bits));
  if (!order_) {
    const SummedType& type = kSummedTypes.at(variant_of(call));
    if ((layout.nodes == 1 ? type.on_one_node : type.across_nodes)({}, params, 0)) return;
    return state_.throw_failure(operation);
  }
  const auto channels =
      static_cast<unsigned>(std::max<u64>(1, ceil_div(span, params.channel_span)));
  device_comm_->wake_proxy();
  order_->enqueue(operation, stream, [&](Stream chosen) {
    cuda::launch(*kernels_.at(variant_of(call)),
                 {.blocks = channels, .threads = kChannelThreads, .pdl = true}, &params, chosen);
  });
}

}  // namespace turnout::comm
