// The send half of dispatch for experts that work in the windows, on the GPUs of one node.
// Freestanding: NVRTC compiles this header too.
//
// A token has the same record at every rank, so nothing is counted. Its ids go first, to every
// rank, and carry their own flags. So the receivers sort while the rows still travel.
#pragma once

#include "comm/kernels/token_params.hpp"

#ifdef __CUDA_ARCH__

namespace turnout::comm {

/// One channel's block.
class SlotSender {
 public:
  SlotSender(const TokenParams& params, int channel)
      : params_(params),
        layout_(params.layout),
        comm_(params.comm),
        channel_(channel),
        first_(channel * ceil_div(params.tokens, layout_.channels)),
        tokens_(max(0, min(ceil_div(params.tokens, layout_.channels), params.tokens - first_))) {}

  void operator()() const {
    // After a failure, a peer may not have finished with the last tokens.
    if (!Block::sync(detail::is_healthy(comm_.resources.watchdog))) return;
    send_ids();
    send_rows();
    Block::sync();
    TURNOUT_ROLLED
    for (int rank = Block::rank(); rank < layout_.size; rank += Block::size())
      detail::add_release(
          detail::mapped_flag(comm_, rank, params_.signal_row(channel_), comm_.rank));
  }

 private:
  using Vector = detail::Bytes16;

  [[nodiscard]] ExpertLocation location_of(int slot) const {
    const i64 id = params_.ids[slot];
    return id >= 0 && id < params_.experts ? params_.locations[id] : ExpertLocation{-1, -1};
  }

  [[nodiscard]] int record_of(int token) const { return token * layout_.size + comm_.rank; }
  [[nodiscard]] char* record(int rank, int token) const {
    return params_.window.peer(rank, layout_.received() + record_of(token) * layout_.record_bytes);
  }

  /// By the block's last threads, so that its first can start on the rows.
  void send_ids() const {
    const WindowHandle& window = params_.window;
    const int top_k = layout_.top_k;
    const int last_first = Block::size() - 1 - Block::rank();
    const u64 call = params_.next_dispatch();
    TURNOUT_ROLLED
    for (int slot = first_ * top_k + last_first; slot < (first_ + tokens_) * top_k;
         slot += Block::size()) {
      const float weight = params_.weights[slot];
      const ExpertLocation location = location_of(slot);
      const int token = slot / top_k;
      const int choice = slot - token * top_k;
      TURNOUT_ROLLED
      for (int rank = 0; rank < layout_.size; ++rank) {
        window.peer<SlotId>(rank, layout_.slot_ids())[record_of(token) * top_k + choice].write(
            rank == location.rank ? location.local_id : -1, call);
      }
      // A weight whose bits are all ones becomes another NaN.
      window.local<u32>(layout_.positions())[slot] =
          location.rank < 0 ? ~0U : min(__float_as_uint(weight), ~1U);
      if (location.rank >= 0)
        reinterpret_cast<float*>(record(location.rank, token) +
                                 layout_.weights_in_record())[choice] = weight;
    }
    __syncwarp();
    const u64 header = params_.signature | params_.tokens;
    TURNOUT_ROLLED
    for (int rank = last_first; rank < layout_.size; rank += Block::size()) {
      window.peer<Packet16>(rank, layout_.slot_headers())[comm_.rank * layout_.channels + channel_]
          .write({{u32(header), u32(header >> 32)}}, TokenParams::header_flag(call));
    }
  }

  /// A warp takes a slice of a row, and reads it once however many ranks it goes to.
  void send_rows() const {
    constexpr u32 kWarp = 32;
    constexpr u32 kInFlight = 4;
    const bool whole = params_.has_whole_vectors();
    const u32 width = whole ? params_.row_bytes / sizeof(Vector) : 0;
    const u32 slices = whole ? ceil_div(width, kWarp * kInFlight) : 1;
    const u32 lane = Warp::rank();
    TURNOUT_ROLLED
    for (u32 at = Block::rank() / kWarp; at < tokens_ * slices; at += Block::size() / kWarp) {
      const int token = first_ + at / slices;
      const u32 first = at % slices * kWarp * kInFlight + lane;
      const char* const row = params_.rows.row(token);
      Vector vectors[kInFlight] = {};
      for (u32 i = 0; i < kInFlight; ++i) {
        if (first + i * kWarp < width)
          vectors[i] = reinterpret_cast<const Vector*>(row)[first + i * kWarp];
      }
      const int own = lane < layout_.top_k ? location_of(token * layout_.top_k + lane).rank : -1;
      TURNOUT_ROLLED
      for (u32 left = __ballot_sync(~0U, own >= 0); left != 0;) {
        const int rank = __shfl_sync(~0U, own, __ffs(left) - 1);
        left &= __ballot_sync(~0U, own != rank);
        char* const to = record(rank, token);
        for (u32 i = 0; i < kInFlight; ++i) {
          if (first + i * kWarp < width)
            reinterpret_cast<Vector*>(to)[first + i * kWarp] = vectors[i];
        }
        if (!whole) copy_ragged(to, row);
      }
    }
  }

  void copy_ragged(char* to, const char* from) const {
    TURNOUT_ROLLED
    for (u32 at = Warp::rank(); at < params_.row_bytes; at += Warp::size()) to[at] = from[at];
  }

  const TokenParams& params_;
  const TokenLayout& layout_;
  const CommHandle& comm_;
  int channel_;
  int first_;
  int tokens_;
};

}  // namespace turnout::comm

#endif
