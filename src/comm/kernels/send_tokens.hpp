// The send half of dispatch, for one channel. Freestanding: NVRTC compiles this header too.
#pragma once

#include "comm/kernels/token_params.hpp"

namespace turnout::comm {

/// What a channel's threads share while they send a batch of its tokens.
struct SendMemory {
  static constexpr int kTokens = 32;

  ExpertLocation locations[kTokens * kMaxTopK];
  float weights[kTokens * kMaxTopK];
  /// For a token's first slot with each rank. Null for the others.
  char* records[kTokens * kMaxTopK];
  int places[kTokens * kMaxTopK];
  int counts[kMaxRanks];   ///< Of the earlier batches.
  u32 members[kMaxRanks];  ///< A bit for each token of this batch that goes to the rank.
};

template <class Group>
class TokenSender {
 public:
  TokenSender(Group group, const TokenParams& params, int channel, SendMemory& memory)
      : group_(group),
        params_(params),
        layout_(params.layout),
        top_k_(layout_.top_k),
        channel_(channel),
        memory_(memory) {}

  void operator()() {
    // After a failure, a peer may not have finished with the last tokens. The answer is needed only
    // before the first store, so its load overlaps the look-up's.
    const bool healthy = detail::is_healthy(params_.comm.resources.watchdog);
    each(layout_.size, [&](int rank) { memory_.counts[rank] = memory_.members[rank] = 0; });
    const int share = ceil_div(params_.tokens, layout_.channels);
    const int end =
        (channel_ + 1) * share < params_.tokens ? (channel_ + 1) * share : params_.tokens;
    TURNOUT_ROLLED
    for (first_ = channel_ * share; first_ < end; first_ += SendMemory::kTokens) {
      tokens_ = end - first_ < SendMemory::kTokens ? end - first_ : SendMemory::kTokens;
      if (!each(tokens_ * top_k_, [&](int slot) { look_up(slot); }, healthy)) return;
      each(tokens_ * top_k_, [&](int slot) { place(slot); });
      TURNOUT_ROLLED
      for (int rank = group_.rank(); rank < layout_.size; rank += group_.size()) {
        memory_.counts[rank] += count_bits(memory_.members[rank]);
        memory_.members[rank] = 0;
      }
      copy_rows();
      each(tokens_ * top_k_, [&](int slot) { describe(slot); });
    }
    if (group_.sync(healthy)) each(layout_.size, [&](int rank) { announce_to(rank); });
  }

 private:
  template <class Visit>
  bool each(int count, const Visit& visit,
            bool vote = true) const {  // NOLINT(modernize-use-nodiscard)
    TURNOUT_ROLLED
    for (int index = group_.rank(); index < count; index += group_.size()) visit(index);
    return group_.sync(vote);
  }

#ifdef __CUDA_ARCH__
  static void set_bit(u32& word, int bit) { atomicOr(&word, 1U << bit); }
  static int count_bits(u32 word) { return __popc(word); }
#else
  static void set_bit(u32& word, int bit) { word |= 1U << bit; }
  static int count_bits(u32 word) { return __builtin_popcount(word); }
#endif

  void look_up(int slot) {
    const i64 at = i64{first_} * top_k_ + slot;
    const i64 id = params_.ids[at];
    memory_.weights[slot] = params_.weights[at];
    const ExpertLocation location = memory_.locations[slot] =
        id >= 0 && id < params_.experts ? params_.locations[id] : ExpertLocation{-1, -1};
    if (location.rank >= 0) set_bit(memory_.members[location.rank], slot / top_k_);
  }

  /// In order of token, so that the same input gives the same rows.
  void place(int slot) {
    const int token = slot / top_k_;
    const int rank = memory_.locations[slot].rank;
    bool is_first = rank >= 0;
    for (int earlier = token * top_k_; earlier < slot; ++earlier)
      is_first &= memory_.locations[earlier].rank != rank;
    memory_.records[slot] = nullptr;
    if (!is_first) return;
    const int row = memory_.counts[rank] + count_bits(memory_.members[rank] & ((1U << token) - 1));
    memory_.records[slot] =
        params_.segment(rank, layout_.received(), layout_.net_owner_side(), rank, channel_)
            .row(row);
    memory_.places[slot] = (rank * layout_.channels + channel_) * layout_.channel_tokens + row;
  }

  /// Completes the slot's record, if it has one, and notes where its result will be.
  void describe(int slot) const {
    const int first_slot = slot / top_k_ * top_k_;
    const int rank = memory_.locations[slot].rank;
    char* const record = memory_.records[slot];
    // Rows are summed in order of rank, and slots without one come last.
    int order = 0;
    for (int choice = 0; choice < top_k_; ++choice) {
      const int other = first_slot + choice;
      const ExpertLocation location = memory_.locations[other];
      const bool sends = memory_.records[other] != nullptr;
      order += record != nullptr ? sends && location.rank < rank : sends || other < slot;
      if (record == nullptr) continue;
      reinterpret_cast<int*>(record + layout_.row_room)[choice] =
          location.rank == rank ? location.local_id : -1;
      reinterpret_cast<float*>(record + layout_.weights_in_record())[choice] =
          location.rank == rank ? memory_.weights[other] : 0;
    }
    params_.window.local<int>(layout_.positions())[first_ * top_k_ + first_slot + order] =
        record != nullptr ? memory_.places[slot] : -1;
  }

  void copy_rows() const {
#ifdef __CUDA_ARCH__
    if (params_.has_whole_vectors()) return copy_vectors();
#endif
    TURNOUT_ROLLED
    for (int slot = 0; slot < tokens_ * top_k_; ++slot) {
      if (char* const record = memory_.records[slot])
        copy_bytes(group_, record, params_.rows.row(first_ + slot / top_k_), params_.row_bytes);
    }
  }

  /// A warp takes a slice of a row, and reads it once however many ranks it goes to.
  void copy_vectors() const {
    using Vector = detail::Bytes16;
    constexpr u32 kWarp = 32;
    constexpr u32 kInFlight = 8;
    const u32 width = params_.row_bytes / sizeof(Vector);
    const u32 slices = ceil_div(width, kWarp * kInFlight);
    TURNOUT_ROLLED
    for (u32 at = group_.rank() / kWarp; at < tokens_ * slices; at += group_.size() / kWarp) {
      const u32 token = at / slices;
      const u32 first = at % slices * kWarp * kInFlight + group_.rank() % kWarp;
      const auto* const source =
          reinterpret_cast<const Vector*>(params_.rows.row(first_ + token)) + first;
      Vector vectors[kInFlight] = {};
      for (u32 i = 0; i < kInFlight; ++i) {
        if (first + i * kWarp < width) vectors[i] = source[i * kWarp];
      }
      TURNOUT_ROLLED
      for (int choice = 0; choice < top_k_; ++choice) {
        auto* const record = reinterpret_cast<Vector*>(memory_.records[token * top_k_ + choice]);
        if (record == nullptr) continue;
        for (u32 i = 0; i < kInFlight; ++i) {
          if (first + i * kWarp < width) record[first + i * kWarp] = vectors[i];
        }
      }
    }
  }

  /// Sends a segment's header and signal to `rank`. Called by one thread.
  void announce_to(int rank) const {
    const CommHandle& comm = params_.comm;
    const Network network(comm);
    const int count = memory_.counts[rank];
    const u64 header =
        TokenLayout::headers() + (comm.rank * layout_.channels + channel_) * sizeof(u64);
    if (comm.is_mapped(rank)) {
      // What `put_value` would do, less a trip to L2 for its checks.
      *params_.window.peer<u64>(rank, header) = params_.signature | count;
      return detail::add_release(
          detail::mapped_flag(comm, rank, params_.signal_row(channel_), comm.rank));
    }
    if (count > 0) {
      network.put(Thread(), rank, params_.net_buffer,
                  params_.record_offset(layout_.net_expert_side(), comm.rank, channel_),
                  params_.net_buffer,
                  params_.record_offset(layout_.net_owner_side(), rank, channel_),
                  count * layout_.record_bytes);
    }
    network.put_value(Thread(), rank, params_.net_buffer, header, params_.signature | count,
                      {channel_});
  }

  Group group_;
  const TokenParams& params_;
  const TokenLayout& layout_;
  int top_k_;
  int channel_;
  SendMemory& memory_;
  int first_ = 0;
  int tokens_ = 0;
};

}  // namespace turnout::comm
