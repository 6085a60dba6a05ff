// The two steps from which every collective is made, through a channel's own memory. A step moves
// one piece for each rank. Between nodes a piece travels on a rail: that of its rank's local index,
// modulo the number of rails. Freestanding: NVRTC compiles this header too.
#pragma once

#include "comm/kernels/channel.hpp"

namespace turnout::comm {

/// Where each rank's piece of one step is in a tensor.
struct Pieces {
  u64 start;
  u64 stride;
  u64 length;
  u64 limit;  ///< No piece goes beyond it.

  [[nodiscard]] u64 offset(int rank) const { return start + rank * stride; }
  [[nodiscard]] u64 bytes(int rank) const {
    const u64 room = offset(rank) < limit ? limit - offset(rank) : 0;
    return room < length ? room : length;
  }
  /// The distance between pieces in the channel's memory.
  [[nodiscard]] u64 slot() const { return round_up(length, kVectorBytes); }
  /// The same, if the tensor's parts begin at `starts`, or are even if that is null. It holds for
  /// `rank` alone.
  [[nodiscard]] Pieces within(const u64* starts, int rank) const {
    return starts == nullptr ? *this : Pieces{starts[rank] + start, 0, length, starts[rank + 1]};
  }
};

template <class Element, bool kAcrossNodes, class Group>
class Steps {
 public:
  Steps(CollectiveChannel<Group>& channel, Barrier<Group>& barrier)
      : channel_(channel),
        comm_(channel.comm),
        layout_(channel.layout),
        group_(channel.group),
        barrier_(barrier),
        network_(channel.comm) {}

  /// Each rank gets the sum of its piece of every input.
  bool reduce(const Pieces& pieces, char* sum) {
    if (!stage_input(pieces)) return false;
    const u64 count = pieces.bytes(comm_.rank) / kElementBytes;
    const auto addends = [&](int rank) {
      return channel_.peer_arrays(own_stage() + rank * pieces.slot());
    };
    if (!kAcrossNodes) {
      reduce_arrays<Element, Element>(group_, channel_.reducer(), {sum, 0, 1}, addends(comm_.rank),
                                      count);
      return next();
    }
    // Only one partial sum for each node crosses the network.
    const u64 slot = pieces.slot() * kWidening;
    const Reducer partial = {channel_.params.call.reduction, 1};
    const bool exchanged = exchange_on_rail(
        [&](int rank, char* message) {
          reduce_arrays<Element, Wide>(group_, partial, {message, 0, 1}, addends(rank),
                                       pieces.bytes(rank) / kElementBytes);
          return pieces.bytes(rank) * kWidening;
        },
        [&](int node, int member, const char* message) {
          copy_bytes(group_, relay(member) + node * slot, message,
                     pieces.bytes(comm_.local.first + member) * kWidening);
        });
    char* const partials = relay(comm_.local.index);
    reduce_arrays<Element, Wide>(group_, partial, {partials + comm_.node * slot, 0, 1},
                                 addends(comm_.rank), count);
    if (!exchanged || !sync_node()) return false;
    reduce_arrays<Wide, Element>(group_, channel_.reducer(), {sum, 0, 1},
                                 {partials, i64(slot), comm_.nodes}, count);
    return next();
  }

  /// Each rank gets its piece of every input.
  bool all_to_all(const Pieces& pieces) {
    if (!stage_input(pieces)) return false;
    const u64 slot = pieces.slot();
    const auto pack = [&](int rank, char* message) {
      TURNOUT_ROLLED
      for (int member = 0; member < comm_.local.size; ++member)
        copy_bytes(group_, message + member * slot, stage(member) + rank * slot, pieces.length);
      return comm_.local.size * slot;
    };
    const auto unpack = [&](int node, int member, const char* message) {
      copy_bytes(group_, relay(member) + start(node) * slot, message,
                 (start(node + 1) - start(node)) * slot);
    };
    if (kAcrossNodes && !(exchange_on_rail(pack, unpack) && sync_node())) return false;
    TURNOUT_ROLLED
    for (int rank = 0; rank < comm_.size; ++rank) {
      const char* const piece = comm_.is_mapped(rank)
                                    ? stage(rank - comm_.local.first) + comm_.rank * slot
                                    : relay(comm_.local.index) + rank * slot;
      const Pieces to = pieces.within(channel_.params.out_starts, rank);
      copy_bytes(group_, channel_.params.out + to.offset(rank), piece, to.bytes(rank));
    }
    return next();
  }

  /// Where a piece goes before the `gather` that is `ahead` steps from now.
  [[nodiscard]] char* gather_slot(const Pieces& pieces, int rank, int local_index,
                                  int ahead) const {
    return channel_.shared(
        local_index % layout_.rails,
        layout_.stage((channel_.counts.steps + ahead) % 2) + rank * pieces.slot());
  }

  /// Every rank gets all the pieces, which are on the node of their own rank, or else of `root`.
  bool gather(const Pieces& pieces, int root = -1) {
    if (!sync_node()) return false;
    if (kAcrossNodes && !(broadcast_on_rail(pieces, root) && sync_node())) return false;
    if (!channel_.has_output()) return next();
    for_each_rank([&](int rank, int local_index) {
      copy_bytes(group_, channel_.params.out + pieces.offset(rank),
                 gather_slot(pieces, rank, local_index, 0), pieces.bytes(rank));
    });
    return next();
  }

  template <class Visit>
  void for_each_rank(const Visit& visit) const {
    TURNOUT_ROLLED
    for (int node = 0; node < (kAcrossNodes ? comm_.nodes : 1); ++node) {
      const int first = kAcrossNodes ? start(node) : 0;
      const int end = kAcrossNodes ? start(node + 1) : comm_.size;
      TURNOUT_ROLLED
      for (int rank = first; rank < end; ++rank) visit(rank, rank - first);
    }
  }

 private:
  using Wide = typename Element::Wide;
  static constexpr u64 kElementBytes = sizeof(typename Element::Stored);
  static constexpr u64 kWidening = sizeof(typename Wide::Stored) / kElementBytes;

  [[nodiscard]] u64 parity() const { return channel_.counts.steps % 2; }
  [[nodiscard]] int start(int node) const { return comm_.resources.node_starts[node]; }
  [[nodiscard]] char* stage(int member) const {
    return channel_.shared(member, layout_.stage(parity()));
  }
  [[nodiscard]] char* own_stage() const { return stage(comm_.local.index); }
  [[nodiscard]] char* relay(int member) const {
    return channel_.shared(member, layout_.relay(parity()));
  }
  [[nodiscard]] bool is_on_a_rail() const { return comm_.local.index < layout_.rails; }
  [[nodiscard]] int rail_peer(int node) const { return start(node) + comm_.local.index; }
  [[nodiscard]] u64 net_base() const { return channel_.index * layout_.net_buffer_bytes(); }
  [[nodiscard]] u64 message(bool inbound, int node, int nth) const {
    return net_base() + layout_.message(parity(), inbound, node, nth);
  }
  [[nodiscard]] char* net_data(u64 offset) const {
    return channel_.params.net_buffer.local(offset);
  }

  bool sync_node() { return kAcrossNodes ? sync_out_of_line(barrier_) : barrier_.sync(); }
  TURNOUT_OUT_OF_LINE static bool sync_out_of_line(Barrier<Group>& barrier) {
    return barrier.sync();
  }

  bool next() {
    ++channel_.counts.steps;
    return true;
  }

  bool stage_input(const Pieces& pieces) {
    const char* const in = channel_.params.in;
    const u64* const starts = channel_.params.in_starts;
    if (starts == nullptr && pieces.stride == pieces.slot()) {
      const u64 end = CollectiveChannel<Group>::least(pieces.offset(comm_.size - 1) + pieces.length,
                                                      pieces.limit);
      copy_bytes(group_, own_stage(), in + pieces.start, end - pieces.start);
    } else {
      TURNOUT_ROLLED
      for (int rank = 0; rank < comm_.size; ++rank) {
        const Pieces from = pieces.within(starts, rank);
        copy_bytes(group_, own_stage() + rank * pieces.slot(), in + from.offset(rank),
                   from.bytes(rank));
      }
    }
    return sync_node();
  }

  /// Calls `visit(node, nth, rank)` for the ranks, on every node, whose pieces take this rail.
  template <class Visit>
  void for_each_on_rail(const Visit& visit) const {
    TURNOUT_ROLLED
    for (int node = 0; node < comm_.nodes; ++node) {
      int nth = 0;
      TURNOUT_ROLLED
      for (int rank = rail_peer(node); rank < start(node + 1); rank += layout_.rails)
        visit(node, nth++, rank);
    }
  }

  // A put that fails has failed the communicator, which the waits then see.
  TURNOUT_OUT_OF_LINE void put(int node, u64 to, u64 from, u64 bytes) const {
    const WindowHandle& window = channel_.params.net_buffer;
    if (bytes > 0) network_.put(group_, rail_peer(node), window, to, window, from, bytes);
  }

  /// Ends the step's puts, and waits for those of the other nodes.
  [[nodiscard]] TURNOUT_OUT_OF_LINE bool sync_rail() const {
    const auto signature = [&](int node) { return net_base() + layout_.signature(parity(), node); };
    TURNOUT_ROLLED
    for (int node = 0; node < comm_.nodes; ++node) {
      if (node != comm_.node &&
          !network_.put_value(group_, rail_peer(node), channel_.params.net_buffer,
                              signature(comm_.node), channel_.params.call.bits, {channel_.index}))
        return false;
    }
    TURNOUT_ROLLED
    for (int node = 0; node < comm_.nodes; ++node) {
      if (node != comm_.node && !(network_.wait_signal(group_, rail_peer(node), channel_.index,
                                                       channel_.counts.steps + 1) &&
                                  channel_.agrees(rail_peer(node), *reinterpret_cast<const u64*>(
                                                                       net_data(signature(node))))))
        return false;
    }
    return true;
  }

  /// Sends what `pack(rank, message)` makes for each rank of another node, and hands what arrives
  /// for this node's ranks to `unpack(sending node, local index, message)`.
  template <class Pack, class Unpack>
  [[nodiscard]] bool exchange_on_rail(const Pack& pack, const Unpack& unpack) const {
    if (!is_on_a_rail()) return true;
    for_each_on_rail([&](int node, int nth, int rank) {
      if (node == comm_.node) return;
      const u64 from = message(false, node, nth);
      put(node, message(true, comm_.node, nth), from, pack(rank, net_data(from)));
    });
    if (!sync_rail()) return false;
    for_each_on_rail([&](int own, int nth, int rank) {
      TURNOUT_ROLLED
      for (int node = 0; own == comm_.node && node < comm_.nodes; ++node) {
        if (node != own) unpack(node, rank - comm_.local.first, net_data(message(true, node, nth)));
      }
    });
    return true;
  }

  /// Sends this rail's pieces to every node.
  [[nodiscard]] bool broadcast_on_rail(const Pieces& pieces, int root) const {
    if (!is_on_a_rail()) return true;
    const auto is_here = [&](int rank) { return comm_.is_mapped(root < 0 ? rank : root); };
    for_each_on_rail([&](int origin, int nth, int rank) {
      if (!is_here(rank)) return;
      const u64 from = message(false, origin, nth);
      copy_bytes(group_, net_data(from), own_stage() + rank * pieces.slot(), pieces.bytes(rank));
      TURNOUT_ROLLED
      for (int node = 0; node < comm_.nodes; ++node) {
        if (node != comm_.node) put(node, message(true, origin, nth), from, pieces.bytes(rank));
      }
    });
    if (!sync_rail()) return false;
    for_each_on_rail([&](int origin, int nth, int rank) {
      if (is_here(rank)) return;
      copy_bytes(group_, own_stage() + rank * pieces.slot(), net_data(message(true, origin, nth)),
                 pieces.bytes(rank));
    });
    return true;
  }

  CollectiveChannel<Group>& channel_;
  const CommHandle& comm_;
  const ChannelLayout& layout_;
  Group group_;
  Barrier<Group>& barrier_;
  Network network_;
};

}  // namespace turnout::comm
