// What the host passes to the steps of dispatch and combine. Freestanding: NVRTC compiles this
// header too.
#pragma once

#include "base/any_type.hpp"
#include "base/integers.hpp"
#include "turnout/comm.hpp"

namespace turnout::comm {

inline constexpr int kTokenThreads = 512;
inline constexpr int kSumThreads = 128;
inline constexpr int kSlotSumThreads = 1024;
inline constexpr int kMaxSegments = 2048;
inline constexpr int kMaxTopK = 32;

/// The rank that holds an expert, and the expert's index there.
struct ExpertLocation {
  short rank;
  short local_id;
};

/// A local expert's id beside the number of its dispatch, in a word that arrives whole.
struct SlotId {
  static constexpr u16 kNone = 0xffff;

  u64 word;

  void write(int id, u64 call) { detail::store_packet(&word, {call << 16 | static_cast<u16>(id)}); }
  [[nodiscard]] SlotId read() const { return {detail::load_relaxed(&word)}; }
  [[nodiscard]] bool is_of(u64 call) const { return word >> 16 == call; }
  [[nodiscard]] u16 id_in(u64 call) const { return is_of(call) ? static_cast<u16>(word) : kNone; }
};

struct Matrix {
  char* data = nullptr;
  i64 stride = 0;  ///< In bytes.

  [[nodiscard]] char* row(i64 index) const { return data + index * stride; }
};

/// Each rank divides its tokens among channels. What one channel sends to one rank is a *segment*:
/// a header, and a *record* for each token, which holds its row, local expert ids and weights.
///
/// One buffer each way is enough. A rank dispatches again only after every rank has returned its
/// rows, and returns rows only after their owner has dispatched again.
struct TokenLayout {
  int size = 0;
  int nodes = 0;
  int largest_node = 0;
  int channels = 0;
  int channel_tokens = 0;
  int top_k = 0;
  u64 row_room = 0;      ///< Where a record's ids start.
  u64 record_bytes = 0;  ///< A multiple of `unit`.
  /// The bytes in which offsets count, so that 32 bits span all the node's heaps.
  u64 unit = 0;

  [[nodiscard]] constexpr int segments() const { return size * channels; }
  [[nodiscard]] constexpr u64 slots() const { return u64(channels) * channel_tokens * top_k; }
  [[nodiscard]] constexpr u64 records(int ranks) const {
    return u64(ranks) * channels * channel_tokens;
  }
  [[nodiscard]] constexpr u64 weights_in_record() const { return row_room + top_k * sizeof(int); }

  // In the window, after the counts of dispatches and of combines so far.
  [[nodiscard]] static constexpr u64 headers() { return 2 * sizeof(u64); }
  /// The rows that arrived before each segment, and then all of them.
  [[nodiscard]] constexpr u64 starts() const { return headers() + segments() * sizeof(u64); }
  /// For `SlotSender`: a packet for each segment, and a `SlotId` for each slot of each record.
  [[nodiscard]] constexpr u64 slot_headers() const {
    return round_up(starts() + (segments() + 1) * sizeof(int), 128);
  }
  [[nodiscard]] constexpr u64 slot_ids() const {
    return round_up(slot_headers() + segments() * sizeof(Packet16), 128);
  }
  /// Where each slot of this rank's own tokens comes back, or -1. Results by slot have fixed
  /// places, so these words then hold the bits of their weights.
  [[nodiscard]] constexpr u64 positions() const {
    return slot_ids() + records(largest_node) * top_k * sizeof(SlotId);
  }
  [[nodiscard]] constexpr u64 received() const {
    return round_up(positions() + slots() * sizeof(int), unit);
  }
  [[nodiscard]] constexpr u64 returned() const {
    return received() + records(largest_node) * record_bytes;
  }
  [[nodiscard]] constexpr u64 window_bytes() const {
    return returned() + records(largest_node > top_k ? largest_node : top_k) * record_bytes;
  }

  // In the net buffer, after the headers. Rows return into the memory from which they were sent.
  [[nodiscard]] constexpr u64 net_owner_side() const { return round_up(starts(), unit); }
  [[nodiscard]] constexpr u64 net_expert_side() const {
    return net_owner_side() + records(size) * record_bytes;
  }
  [[nodiscard]] constexpr u64 net_buffer_bytes() const {
    return net_expert_side() + records(size) * record_bytes;
  }
};

struct TokenParams {
  static constexpr int kCountBits = 24;

  CommHandle comm;
  WindowHandle window;
  WindowHandle net_buffer;
  TokenLayout layout;

  u64 signature = 0;  ///< What the ranks must agree on. Its low bits are for a segment's count.
  u64 row_bytes = 0;
  int tokens = 0;  ///< This rank's own.
  /// Whether each slot's result comes back, straight from a GEMM, rather than one row from each
  /// rank.
  bool by_slot = false;
  Matrix rows = {};  ///< What this step reads, or writes.

  // For sending.
  const ExpertLocation* locations = nullptr;
  int experts = 0;
  AnyInts ids = {};
  AnyFloats weights = {};

  // For delivering.
  int* received_ids = nullptr;
  float* received_weights = nullptr;
  int* received_count = nullptr;
  int capacity = 0;
  int padded = 0;  ///< The rows from the count up to this one get ids of -1.

  // For summing.
  bool weighs = false;
  Matrix addend = {};

  [[nodiscard]] bool has_whole_vectors() const {
    const u64 bits = reinterpret_cast<u64>(rows.data) | rows.stride |
                     reinterpret_cast<u64>(addend.data) | addend.stride;
    return (bits | row_bytes) % 16 == 0;
  }

  [[nodiscard]] u64 next_dispatch() const { return detail::load_relaxed(window.local<u64>()) + 1; }
  /// Never 0, which is what empty memory holds.
  [[nodiscard]] static u32 header_flag(u64 call) { return static_cast<u32>(call) | 1U << 31; }
  /// Of the flags with which a channel announces its rows.
  [[nodiscard]] int signal_row(int channel) const {
    return comm.barriers * detail::kBarrierRows + channel;
  }

  /// The offset of a segment's records, in the region that starts at `side`.
  [[nodiscard]] u64 record_offset(u64 side, int peer, int channel) const {
    return side +
           (u64(peer) * layout.channels + channel) * layout.channel_tokens * layout.record_bytes;
  }

  /// The records between this rank and `peer`: in the window of `holder`, one of the two, or else
  /// on that `side` of the net buffer.
  [[nodiscard]] Matrix segment(int holder, u64 part, u64 side, int peer, int channel) const {
    const int other = holder == peer ? comm.rank : peer;
    const i64 stride = static_cast<i64>(layout.record_bytes);
    if (!comm.is_mapped(peer))
      return {net_buffer.local(record_offset(side, peer, channel)), stride};
    return {window.peer(holder, record_offset(part, other - comm.local.first, channel)), stride};
  }
};

}  // namespace turnout::comm
