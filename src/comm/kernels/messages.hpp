// A batch of sends and receives, for kernels and CPU ranks alike. A channel never waits for one
// lane: it moves a chunk of whichever is ready. So messages cannot hold each other up, however many
// there are. Freestanding: NVRTC compiles this header too.
#pragma once

#include "comm/kernels/message_params.hpp"

namespace turnout::comm {

/// How far a channel has come, in memory that its threads share. Between the group's syncs, only
/// its first thread writes it.
struct MessageProgress {
  struct Cursor {
    u64 slots;  ///< Of all the lane's messages so far.
    u64 chunk;
    int transfer;
  };
  Cursor cursors[kMaxTransfers];
  int ready;  ///< The lane whose chunk moves next, or -1 once all have ended.
};

/// A sender's ring on this rank, at the slot with this count.
inline char* inbound_slot(const MessageParams& params, int sender, int channel, u64 count) {
  const RingLayout& layout = params.layout;
  if (!params.comm.is_mapped(sender))
    return params.net_buffer.local(layout.slot(sender, channel, count));
  return params.shared.local(layout.counts_bytes() +
                             layout.slot(sender - params.comm.local.first, channel, count));
}

inline LaneCount& lane_count(const MessageParams& params, int channel, int lane) {
  return params.shared.local<LaneCount>()[lane * params.layout.channels + channel];
}

inline u64 read_count(const CommHandle& comm, int peer, int row) {
  return detail::load_acquire(detail::own_flag(comm, row, peer, !comm.is_mapped(peer)));
}

template <class Group>
class MessageRun {
 public:
  MessageRun(Group group, const MessageParams& params, int channel, MessageProgress& progress)
      : group_(group),
        params_(params),
        comm_(params.comm),
        layout_(params.layout),
        channel_(channel),
        progress_(progress) {}

  bool operator()() {
    const bool leads = group_.rank() == 0;
    bool ok = group_.sync(open_lanes());
    while (ok) {
      ok = group_.sync(!leads || choose_lane());
      if (!ok || progress_.ready < 0) break;
      const int lane = progress_.ready;
      copy_chunk(lane);
      group_.sync();
      if (leads) publish(lane);
    }
    TURNOUT_ROLLED
    for (int lane = group_.rank(); lane < params_.lanes; lane += group_.size()) {
      count_of(lane).slots = progress_.cursors[lane].slots;
      count_of(lane).busy = 0;
    }
    if (!ok) fill_with_nan();
    return ok;
  }

 private:
  using Cursor = MessageProgress::Cursor;

  [[nodiscard]] const detail::Watchdog& watchdog() const { return comm_.resources.watchdog; }
  [[nodiscard]] const Transfer& first_of(int lane) const {
    return params_.transfers[params_.lane_starts[lane]];
  }
  [[nodiscard]] LaneCount& count_of(int lane) const {
    return lane_count(params_, channel_, first_of(lane).lane());
  }
  [[nodiscard]] bool has_chunks(int lane) const {
    return progress_.cursors[lane].transfer < params_.lane_starts[lane + 1];
  }
  [[nodiscard]] u64 chunk_bytes(const Transfer& transfer, u64 chunk) const {
    const u64 rest = transfer.bytes() - chunk * layout_.chunk_bytes;
    return rest < layout_.chunk_bytes ? rest : layout_.chunk_bytes;
  }

  /// Moves on to a chunk that exists. Even an empty message has one, for its envelope.
  void seek(int lane) const {
    Cursor& cursor = progress_.cursors[lane];
    while (has_chunks(lane) && cursor.chunk > 0 &&
           cursor.chunk * layout_.chunk_bytes >= params_.transfers[cursor.transfer].bytes()) {
      ++cursor.transfer;
      cursor.chunk = channel_;
    }
  }

  /// Nothing orders graphs that replay on different streams, so it checks that it is alone.
  [[nodiscard]] bool open_lanes() const {
    bool ok = detail::is_healthy(watchdog());
    TURNOUT_ROLLED
    for (int lane = group_.rank(); lane < params_.lanes; lane += group_.size()) {
      if (!detail::claim(&count_of(lane).busy))
        ok = detail::record(watchdog(), {detail::Cause::Overlap, detail::Phase::Message});
      progress_.cursors[lane] = {count_of(lane).slots, u64(channel_), params_.lane_starts[lane]};
      seek(lane);
    }
    return ok;
  }

  /// Whether the lane waits for its peer, and if so for what. Otherwise it is ready, or has ended.
  bool waits(int lane, u64& expected, u64& seen) const {
    const int peer = first_of(lane).peer;
    const bool sends = first_of(lane).sends;
    expected = progress_.cursors[lane].slots;
    if (has_chunks(lane)) {
      expected += sends ? 1 - RingLayout::kSlots : 1;
    } else if (!sends || !(comm_.is_mapped(peer) ? params_.confirms_on_node
                                                 : params_.confirms_across_nodes)) {
      return false;
    }
    seen = read_count(comm_, peer,
                      sends ? RingLayout::emptied(channel_) : RingLayout::filled(channel_));
    return !detail::has_reached(seen, expected);
  }

  /// Waits until a lane is ready, or all have ended.
  bool choose_lane() {
    unsigned polls = 0;
    const auto poll = [&](detail::Failure& wait) {
      // The watchdog looks at one peer at a time, so the lanes take turns at being named.
      if (wait.cause == detail::Cause::None && polls++ % detail::kSpinsPerCheck == 0) ++turn_;
      int named = -1;
      TURNOUT_ROLLED
      for (int nth = 0; nth < params_.lanes; ++nth) {
        const int lane = static_cast<int>((turn_ + nth) % params_.lanes);
        u64 expected = 0;
        u64 seen = 0;
        if (waits(lane, expected, seen)) {
          if (named >= 0) continue;
          named = lane;
          wait = {wait.cause, wait.phase, first_of(lane).peer, expected, seen};
        } else if (has_chunks(lane)) {
          progress_.ready = lane;
          return true;
        }
      }
      progress_.ready = -1;
      return named < 0;
    };
    return posted_ &&
           detail::await(watchdog(), 0, {detail::Cause::None, detail::Phase::Message}, poll) &&
           (progress_.ready < 0 || agrees(progress_.ready));
  }

  [[nodiscard]] bool agrees(int lane) const {
    const Transfer& own = params_.transfers[progress_.cursors[lane].transfer];
    if (own.sends) return true;
    const Envelope sent = *reinterpret_cast<const Envelope*>(slot_of(lane));
    if (sent.contents == own.contents && sent.tag == own.tag) return true;
    const bool by_tag = sent.tag != own.tag;
    return detail::record(watchdog(), {detail::Cause::Mismatch, detail::Phase::Message, own.peer,
                                       by_tag ? kTagBit | u32(own.tag) : own.contents,
                                       by_tag ? kTagBit | u32(sent.tag) : sent.contents});
  }

  [[nodiscard]] u64 outbound(int peer, u64 count) const {
    return layout_.slot(comm_.size + peer, channel_, count);
  }

  [[nodiscard]] char* slot_of(int lane) const {
    const int peer = first_of(lane).peer;
    const u64 count = progress_.cursors[lane].slots;
    if (!first_of(lane).sends) return inbound_slot(params_, peer, channel_, count);
    if (!comm_.is_mapped(peer)) return params_.net_buffer.local(outbound(peer, count));
    return params_.shared.peer(
        peer, layout_.counts_bytes() + layout_.slot(comm_.local.index, channel_, count));
  }

  void copy_chunk(int lane) const {
    const Cursor& cursor = progress_.cursors[lane];
    const Transfer& transfer = params_.transfers[cursor.transfer];
    char* const slot = slot_of(lane);
    char* const in_slot = slot + RingLayout::kEnvelopeBytes;
    char* const in_tensor = transfer.data + cursor.chunk * layout_.chunk_bytes;
    if (transfer.sends && group_.rank() == 0)
      *reinterpret_cast<Envelope*>(slot) = {transfer.contents, transfer.tag};
    copy_bytes(group_, transfer.sends ? in_slot : in_tensor, transfer.sends ? in_tensor : in_slot,
               chunk_bytes(transfer, cursor.chunk));
  }

  /// Tells the peer of the slot that the group has filled or emptied.
  void publish(int lane) {
    Cursor& cursor = progress_.cursors[lane];
    const Transfer& transfer = params_.transfers[cursor.transfer];
    const int peer = transfer.peer;
    const int row = transfer.sends ? RingLayout::filled(channel_) : RingLayout::emptied(channel_);
    if (comm_.is_mapped(peer)) {
      // The flag has one writer, so a store does, and the link needs no atomics.
      detail::store_release(detail::mapped_flag(comm_, peer, row, comm_.rank), cursor.slots + 1);
    } else {
      const int window = params_.net_buffer.id;
      detail::Task task = {detail::Action::Signal, transfer.peer, row};
      if (transfer.sends) {
        task.action = detail::Action::Put;
        task.local_window = task.remote_window = window;
        task.local_offset = outbound(peer, cursor.slots);
        task.remote_offset = layout_.slot(comm_.rank, channel_, cursor.slots);
        task.bytes = RingLayout::kEnvelopeBytes + chunk_bytes(transfer, cursor.chunk);
      }
      posted_ = detail::post(comm_, 0, task);
    }
    ++cursor.slots;
    cursor.chunk += layout_.channels;
    seek(lane);
  }

  /// For the chunks that did not arrive. All ones is NaN in every floating-point type.
  void fill_with_nan() const {
    TURNOUT_ROLLED
    for (int lane = 0; lane < params_.lanes; ++lane) {
      const Cursor& cursor = progress_.cursors[lane];
      TURNOUT_ROLLED
      for (int nth = cursor.transfer; nth < params_.lane_starts[lane + 1]; ++nth) {
        const Transfer& transfer = params_.transfers[nth];
        TURNOUT_ROLLED
        for (u64 chunk = nth == cursor.transfer ? cursor.chunk : channel_;
             !transfer.sends && chunk * layout_.chunk_bytes < transfer.bytes();
             chunk += layout_.channels) {
          TURNOUT_ROLLED
          for (u64 at = group_.rank(); at < chunk_bytes(transfer, chunk); at += group_.size())
            transfer.data[chunk * layout_.chunk_bytes + at] = static_cast<char>(0xff);
        }
      }
    }
  }

  Group group_;
  const MessageParams& params_;
  const CommHandle& comm_;
  const RingLayout& layout_;
  int channel_;
  MessageProgress& progress_;
  // The first thread's alone.
  unsigned turn_ = 0;
  bool posted_ = true;
};

/// False if the communicator has failed.
template <class Group>
bool run_messages(Group group, const MessageParams& params, int channel,
                  MessageProgress& progress) {
  return MessageRun<Group>(group, params, channel, progress)();
}

}  // namespace turnout::comm
