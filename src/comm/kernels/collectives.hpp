// The collectives, for kernels and CPU ranks alike. Freestanding: NVRTC compiles this header too.
#pragma once

#include "comm/kernels/line_steps.hpp"
#include "comm/kernels/packet_sum.hpp"
#include "comm/kernels/pdl.hpp"
#include "comm/kernels/steps.hpp"

namespace turnout::comm {

template <class Element, bool kAcrossNodes, class Group>
class CollectiveRun {
 public:
  CollectiveRun(Group group, const CollectiveParams& params, int channel)
      : channel_(group, params, channel), params_(params), comm_(params.comm) {}

  bool operator()() {
    u32* const busy = channel_.template own<u32>(sizeof(ChannelCounts));
    const bool alone = channel_.group.rank() != 0 || detail::claim(busy);
    const bool ok = exchange(alone);
    if (channel_.group.rank() == 0) {
      *channel_.template own<ChannelCounts>(0) = channel_.counts;
      *busy = 0;
    }
    if (!ok) fill_with_nan();
    return ok;
  }

 private:
  [[nodiscard]] Collective collective() const { return params_.call.collective; }

  [[nodiscard]] bool is_all_to_all() const {
    return collective() == Collective::AllToAll || collective() == Collective::AllToAllUneven;
  }

  /// Nothing orders graphs that replay on different streams, so a channel checks that it is
  /// `alone`.
  bool exchange(bool alone) {
    const Group& group = channel_.group;
    const PacketSum<Element, Group> packets(channel_);
    bool ok = detail::is_healthy(comm_.resources.watchdog);
    bool same_places = !kAcrossNodes && params_.places[1] != 0;
    const bool by_packets = !kAcrossNodes && params_.by_packets;
    if (ok) channel_.send_header();
    if (ok && by_packets) packets.send();
    ok = ok && (alone || detail::record(comm_.resources.watchdog, {detail::Cause::Overlap})) &&
         channel_.read_headers(same_places);
    if (by_packets) {
      ok = ok && packets.receive();
      launch_dependents();
      return group.sync(ok);
    }
    if (!group.sync(ok)) return false;
    same_places = !kAcrossNodes && group.sync(same_places);
    const bool direct = same_places && params_.places[0] != 0;
    u64 rest = channel_.begin;
#ifdef __CUDA_ARCH__
    // Each byte of a sum would take a register.
    if (sizeof(typename Element::Stored) > 1 && same_places && !direct) {
      if (!group.sync(exchange_lines<Element>(channel_, end_of_lines()))) return false;
      launch_dependents();
      if (params_.span % kVectorBytes == 0 || channel_.end < params_.span) return true;
      rest = end_of_lines();
    }
#endif
    return run_with_barriers(direct, rest);
  }

  bool run_with_barriers(bool in_windows, u64 begin) {
    // A constant `nodes` of 1 lets the compiler remove the barrier's network path.
    CommHandle node = comm_;
    node.nodes = 1;
    Barrier<Group> barrier(channel_.group, node, node.local, channel_.index);
    return in_windows ? sum_in_windows(barrier) : run_steps(barrier, begin);
  }

  /// Lines are whole vectors. A ragged end takes a step anyway, which may as well have some work.
  [[nodiscard]] u64 end_of_lines() const {
    const u64 bytes = channel_.end - channel_.begin;
    return channel_.end - (bytes % kVectorBytes == 0 ? 0 : bytes % (32 << 10));
  }

  /// Each rank sums one part straight from every input into every output.
  bool sum_in_windows(Barrier<Group>& barrier) {
    const Pieces parts = even_pieces(channel_.begin, channel_.end);
    const u64 offset = parts.offset(comm_.rank);
    if (!barrier.sync()) return false;
    reduce_arrays<Element, Element>(channel_.group, channel_.reducer(),
                                    channel_.peer_arrays(params_.out + offset),
                                    channel_.peer_arrays(params_.in + offset),
                                    parts.bytes(comm_.rank) / sizeof(typename Element::Stored));
    // On failure only this rank's part is filled with NaN: a slow peer may still be reading the
    // other parts, and may yet succeed.
    channel_.begin = CollectiveChannel<Group>::least(offset, channel_.end);
    channel_.end = channel_.begin + parts.bytes(comm_.rank);
    return barrier.sync();
  }

  [[nodiscard]] Pieces even_pieces(u64 begin, u64 end) const {
    const u64 bytes = ceil_div(end - begin, comm_.size);
    // Whole sectors of L2, where there is room for that.
    const u64 length = round_up(bytes, bytes > 4096 ? 128 : kVectorBytes);
    return {begin, length, length, end};
  }

  bool run_steps(Barrier<Group>& barrier, u64 at) {
    Steps<Element, kAcrossNodes, Group> steps(channel_, barrier);
    const bool has_parts = collective() == Collective::AllGather ||
                           collective() == Collective::ReduceScatter || is_all_to_all();
    const u64 most = channel_.layout.piece_bytes * (has_parts ? 1 : comm_.size);
    // Even without data there is one round, in which the nodes compare their calls.
    do {
      const u64 end = CollectiveChannel<Group>::least(at + most, channel_.end);
      if (!round(steps,
                 has_parts ? Pieces{at, params_.span, end - at, ~u64{0}} : even_pieces(at, end)))
        return false;
      at = end;
    } while (at < channel_.end);
    return true;
  }

  bool round(Steps<Element, kAcrossNodes, Group>& steps, const Pieces& pieces) const {
    const Group& group = channel_.group;
    const auto own_slot = [&](int ahead) {
      return steps.gather_slot(pieces, comm_.rank, comm_.local.index, ahead);
    };
    const bool scatters = collective() == Collective::ReduceScatter;
    int root = -1;
    if (is_all_to_all()) return steps.all_to_all(pieces);
    if (scatters || collective() == Collective::AllReduce || collective() == Collective::Reduce) {
      if (!steps.reduce(pieces, scatters ? params_.out + pieces.start : own_slot(1))) return false;
      if (scatters) return true;
    } else if (collective() == Collective::AllGather) {
      copy_bytes(group, own_slot(0), params_.in + pieces.start, pieces.length);
    } else if (root = params_.call.root; root == comm_.rank) {
      steps.for_each_rank([&](int rank, int local_index) {
        copy_bytes(group, steps.gather_slot(pieces, rank, local_index, 0),
                   params_.in + pieces.offset(rank), pieces.bytes(rank));
      });
    }
    return steps.gather(pieces, root);
  }

  /// All ones is NaN in every floating-point type.
  void fill_with_nan() const {
    const bool gathers = collective() == Collective::AllGather || is_all_to_all();
    if (collective() == Collective::Broadcast && params_.call.root == comm_.rank) return;
    if (!channel_.has_output()) return;
    channel_.group.sync();
    const Pieces parts = {channel_.begin, params_.span, channel_.end - channel_.begin, ~u64{0}};
    TURNOUT_ROLLED
    for (int rank = 0; rank < (gathers ? comm_.size : 1); ++rank) {
      const Pieces part = parts.within(params_.out_starts, rank);
      TURNOUT_ROLLED
      for (u64 at = channel_.group.rank(); at < part.bytes(rank); at += channel_.group.size())
        params_.out[part.offset(rank) + at] = static_cast<char>(0xff);
    }
  }

  CollectiveChannel<Group> channel_;
  const CollectiveParams& params_;
  const CommHandle& comm_;
};

/// False if the communicator has failed.
template <class Element, bool kAcrossNodes, class Group>
bool run_collective(Group group, const CollectiveParams& params, int channel) {
  wait_for_predecessor();
  return CollectiveRun<Element, kAcrossNodes, Group>(group, params, channel)();
}

}  // namespace turnout::comm
