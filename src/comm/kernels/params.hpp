// What the host passes to a collective. Freestanding: NVRTC compiles this header too.
#pragma once

#include "base/integers.hpp"
#include "comm/kernels/signature.hpp"
#include "turnout/comm.hpp"

namespace turnout::comm {

inline constexpr int kChannelThreads = 512;
inline constexpr int kVectorBytes = 16;

/// A channel's counters, which persist across calls.
struct ChannelCounts {
  u64 calls;
  u64 steps;
};

/// What each channel sends first to the ranks of its node.
struct alignas(64) ChannelHeader {
  Packet16 words[3];  // The signature, and the places of the input and the output.
};

/// The lines in a warp's step, and so the most ranks that can exchange lines.
inline constexpr int kStepLines = 8;

/// The shared memory in which a block's next lines arrive.
inline constexpr int kPrefetchedBytes = kStepLines * kChannelThreads * kVectorBytes;

/// A warp's memory for `LineSteps`.
struct WarpLines {
  /// A vector for each lane. The lowest bit of each 8 bytes, which arrive whole, is a flag, and a
  /// packet has the bits that those displace.
  struct alignas(128) Line {
    Packet16 lanes[32];
    Packet16 displaced;
  };

  Line addends[2][kStepLines];      ///< The other ranks write them.
  Line results[2][kStepLines / 2];  ///< The other ranks read them.
  u32 phases;                       ///< The flag that each of those four buffers holds.
};

/// As in NCCL, a channel is one block of a kernel, or a CPU rank's thread. It has its own buffers,
/// and talks only to the same channel of the other ranks. They are double-buffered by the parity of
/// the call or the step. No rank can get two ahead of another, so nothing waits for a buffer to be
/// free.
struct ChannelLayout {
  int channels = 0;
  int nodes = 0;
  int size = 0;
  int rails = 0;         ///< The ranks of the smallest node, so every node has that many.
  int largest_node = 0;  ///< Its number of ranks.
  u64 packet_bytes = 0;  ///< The most data that a channel sends as packets.
  u64 piece_bytes = 0;   ///< The most that it handles for one rank in one step.
  u64 line_bytes = 0;    ///< Of its warps' lines, if it has them.

  // In the window that the node shares.
  [[nodiscard]] constexpr u64 headers(u64 parity) const {
    return 128 + parity * largest_node * sizeof(ChannelHeader);
  }
  [[nodiscard]] constexpr u64 packets(u64 parity) const {
    return headers(2) + parity * largest_node * 2 * packet_bytes;
  }
  [[nodiscard]] constexpr u64 relay_bytes() const {
    return nodes == 1 ? 0 : (size > 2 * nodes ? size : 2 * nodes) * piece_bytes;
  }
  [[nodiscard]] constexpr u64 stage(u64 parity) const {
    return packets(2) + parity * (size * piece_bytes + relay_bytes());
  }
  [[nodiscard]] constexpr u64 relay(u64 parity) const { return stage(parity) + size * piece_bytes; }
  [[nodiscard]] constexpr u64 lines() const { return round_up(stage(2), 128); }
  [[nodiscard]] constexpr u64 shared_bytes() const { return lines() + line_bytes; }

  // In the net buffer, which is host memory so that the proxy needs no CUDA call.
  /// The most ranks of one node whose pieces travel on one rail.
  [[nodiscard]] constexpr int ranks_per_rail() const { return ceil_div(largest_node, rails); }
  [[nodiscard]] constexpr u64 signature(u64 parity, int node) const {
    return (parity * nodes + node) * sizeof(u64);
  }
  [[nodiscard]] constexpr u64 message(u64 parity, bool inbound, int node, int nth) const {
    const u64 index = ((parity * 2 + (inbound ? 1 : 0)) * nodes + node) * ranks_per_rail() + nth;
    return signature(2, 0) + index * (largest_node > 2 ? largest_node : 2) * piece_bytes;
  }
  [[nodiscard]] constexpr u64 net_buffer_bytes() const {
    return round_up(message(2, false, 0, 0), 128);
  }
};

struct CollectiveParams {
  CommHandle comm;
  WindowHandle shared;
  WindowHandle net_buffer;
  ChannelLayout layout;

  Signature call = {};
  const char* in = nullptr;
  char* out = nullptr;
  u64 span = 0;  ///< The bytes of one rank's part, or of the whole where there are no parts.
  u64 channel_span = 0;  ///< How much of that each channel takes.
  bool by_packets = false;
  /// The windows and offsets of the input and the output, for a sum in windows. Otherwise the first
  /// is 0, and the second is whether this rank can exchange lines. The ranks take either method
  /// only if all have the same words.
  u64 places[2] = {};
  /// With uneven parts, where each rank's part starts in the input and in the output, and where the
  /// last ends. `span` is then the largest part of any rank.
  const u64* in_starts = nullptr;
  const u64* out_starts = nullptr;
};

}  // namespace turnout::comm
