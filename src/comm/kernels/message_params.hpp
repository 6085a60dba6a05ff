// What the host passes to a batch of messages. Freestanding: NVRTC compiles this header too.
#pragma once

#include "base/integers.hpp"
#include "turnout/comm.hpp"

namespace turnout::comm {

inline constexpr int kMessageThreads = 512;
/// As many as a kernel's 4 KB of arguments hold.
inline constexpr int kMaxTransfers = 128;

/// What both ends of a message must agree on. It is at the start of each slot.
struct Envelope {
  u64 contents;  ///< From the high bits down: the elements, their dtype, and whether on a GPU.
  int tag;
};

/// A failure's two values hold the envelopes' contents, or with this bit their tags.
inline constexpr u64 kTagBit = u64{1} << 63;
inline constexpr int kElementsShift = 8;

/// A lane is one direction between this rank and one peer.
constexpr int lane_of(int peer, bool sends) { return 2 * peer + (sends ? 1 : 0); }

/// One end of a message.
struct Transfer {
  char* data;
  u64 contents;
  int tag;
  short peer;
  bool sends;
  u8 element_bytes;  ///< 0 sends the envelope alone.

  [[nodiscard]] constexpr u64 bytes() const { return (contents >> kElementsShift) * element_bytes; }
  [[nodiscard]] constexpr int lane() const { return lane_of(peer, sends); }
};

/// A channel's counter for a lane, which persists across calls.
struct LaneCount {
  u64 slots;
  u32 busy;
};

/// A message is cut into chunks, which the channels take in turn. In each channel, a rank has a
/// ring of slots for each sender. The sender counts the slots that it has filled in a flag of the
/// receiver's, and the receiver those that it has emptied in a flag of the sender's.
struct RingLayout {
  static constexpr u64 kSlots = 4;
  static constexpr u64 kEnvelopeBytes = 128;

  int channels = 0;
  int size = 0;
  u64 chunk_bytes = 0;

  [[nodiscard]] static constexpr int filled(int channel) { return 2 * channel; }
  [[nodiscard]] static constexpr int emptied(int channel) { return 2 * channel + 1; }

  [[nodiscard]] constexpr u64 slot(int ring, int channel, u64 count) const {
    return ((u64(ring) * channels + channel) * kSlots + count % kSlots) *
           (kEnvelopeBytes + chunk_bytes);
  }
  /// The window that the node shares has the counters, and then a ring for each of its ranks.
  [[nodiscard]] constexpr u64 counts_bytes() const {
    return round_up(sizeof(LaneCount) * channels * size * 2, 128);
  }
};

struct MessageParams {
  CommHandle comm;
  WindowHandle shared;
  /// For peers on other nodes: a ring from each rank, and then one for the puts to each rank.
  WindowHandle net_buffer;
  RingLayout layout;

  /// Whether a send ends only once its message has been received, if the peer is mapped or not.
  bool confirms_on_node;
  bool confirms_across_nodes;
  int lanes;
  /// The transfers are sorted by lane. These are where each lane's start, and where the last end.
  u8 lane_starts[kMaxTransfers + 1];
  Transfer transfers[kMaxTransfers];
};
static_assert(sizeof(MessageParams) <= 4096);

}  // namespace turnout::comm
