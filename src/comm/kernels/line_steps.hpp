// All-reduce, reduce-scatter and all-gather of tensors that the peers cannot reach, on the GPUs of
// one node. Freestanding: NVRTC compiles this header too.
//
// Staging is quick only while it stays in L2, so steps must be small, and a barrier for each would
// take longer than its data. So, as in NCCL's LL128, data carries its own flags and nothing is
// fenced. Each warp talks only to the same warp of the other ranks. Line `i` of a step belongs to
// rank `i % kWidth`.
#pragma once

#include "comm/kernels/channel.hpp"

#ifdef __CUDA_ARCH__

namespace turnout::comm {

/// `kWidth` is the number of ranks, rounded up to a power of two.
template <class Element, int kWidth>
class LineSteps {
 public:
  /// For the channel's bytes up to `end`, which are whole, aligned vectors.
  LineSteps(const CollectiveChannel<Block>& channel, u64 end)
      : channel_(channel),
        params_(channel.params),
        comm_(channel.comm),
        lane_(threadIdx.x % Warp::size()),
        scatters_(params_.call.collective != Collective::AllGather),
        gathers_(params_.call.collective != Collective::ReduceScatter),
        owner_stride_(scatters_ && gathers_ ? kLanes : 0),
        turn_stride_((scatters_ && gathers_ ? comm_.size : 1) * kLanes),
        part_stride_(scatters_ && gathers_ ? kLineBytes : params_.span),
        vectors_(static_cast<int>((end - channel.begin) / kVectorBytes)) {}

  /// Every thread of the block calls it. The answer is the warp's.
  bool operator()() {
    const u32 warp = __shfl_sync(~0U, threadIdx.x / Warp::size(), 0);
    own_ = channel_.own<WarpLines>(channel_.layout.lines()) + warp;
    phases_ = own_->phases | (((1U << comm_.size) - 1) & ~(1U << comm_.rank)) << kPeerBits;
    const int stride = kChannelThreads / Warp::size() * kTurns * turn_stride_;
    int at = warp * kTurns * turn_stride_;
    prefetch(at);
    TURNOUT_ROLLED
    for (int buffer = 0; at < vectors_; at += stride) {
      Lines lines = prefetched();
      const Packet16::Data displaced = scatters_ ? scatter(lines, buffer) : Packet16::Data{};
      prefetch(at + stride);
      if (scatters_ &&
          !collect<kWidth>(lines, displaced, buffer, own_->addends[buffer], sizeof(Line)))
        return false;
      finish_own(lines, at, buffer);
      if (gathers_) {
        if (!collect<1>(lines, {}, 2 + buffer, on_first_rank(own_->results[buffer]),
                        params_.shared.stride))
          return false;
        each_vector(params_.out, part_stride_, peers(), at,
                    [&](int line, char* place) { store(place, lines.at[line]); });
      }
      // An all-reduce's results show that its addends have been read, and the reverse.
      if (!(scatters_ && gathers_)) buffer ^= 1;
    }
    if (lane_ == 0) own_->phases = phases_ % (1U << kPeerBits);
    return true;
  }

 private:
  using Vector = detail::Bytes16;
  using Line = WarpLines::Line;
  using Stored = typename Element::Stored;
  static constexpr int kCount = kVectorBytes / sizeof(Stored);
  static constexpr int kPeerBits = 8;
  static constexpr int kTurns = kStepLines / kWidth;
  static constexpr int kLineBytes = sizeof(Line::lanes);
  static constexpr int kLanes = kLineBytes / kVectorBytes;
  static constexpr int kLinePackets = sizeof(Line) / sizeof(Packet16);

  struct Lines {
    Vector at[kStepLines];
  };

  /// Calls `visit(owner, place)`. An addition that the compiler cannot see through keeps it from
  /// working out every address ahead of the loop, and spilling them.
  template <class T, class Visit>
  static void each_owner(T* place, i64 stride, const Visit& visit) {
#pragma unroll
    for (int owner = 0; owner < kWidth; ++owner) {
      visit(owner, place);
      asm("add.s64 %0, %0, %1;" : "+l"(place) : "l"(stride));
    }
  }

  /// A bit for each other rank. They share a word that changes, or each would take a register.
  [[nodiscard]] u32 peers() const { return phases_ >> kPeerBits; }

  [[nodiscard]] Line* on_first_rank(Line* own) const {
    return reinterpret_cast<Line*>(channel_.peer_arrays(reinterpret_cast<char*>(own)).first);
  }

  /// The vectors from this lane's, in a line that starts `at` so many, to the end.
  [[nodiscard]] int room(int at) const { return vectors_ - at - lane_; }
  [[nodiscard]] u64 offset(int at) const {
    return channel_.begin + u64(u32(at + lane_)) * kVectorBytes;
  }

  /// Calls `visit(line, place)` for this lane's vectors of the `owners`' lines in a tensor.
  template <class Byte, class Visit>
  void each_vector(Byte* tensor, i64 part_stride, u32 owners, int at, const Visit& visit) const {
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      const int left = room(at) - turn * turn_stride_;
      const int count = left <= 0            ? 0
                        : owner_stride_ == 0 ? kWidth
                                             : min(kWidth, ceil_div(left, kLanes));
      const u32 present = owners & ((1U << count) - 1);
      each_owner(tensor + offset(at + turn * turn_stride_), part_stride,
                 [&](int owner, Byte* place) {
                   if (present >> owner & 1) visit(turn * kWidth + owner, place);
                 });
    }
  }

  [[nodiscard]] static Vector& in_shared(int line) {
    extern __shared__ Vector prefetched_lines[];
    return prefetched_lines[line * kChannelThreads + threadIdx.x];
  }

  // Each byte of the tensors passes once, so it is marked to leave L2 before the staged lines. An
  // all-gather's input takes the place of the first rank's.
  void prefetch(int at) const {
    u64 policy;
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
    each_vector(params_.in, part_stride_, scatters_ ? (1U << comm_.size) - 1 : 1, at,
                [&](int line, const char* place) {
                  asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2;" ::"r"(
                                   static_cast<u32>(__cvta_generic_to_shared(&in_shared(line)))),
                               "l"(place), "l"(policy)
                               : "memory");
                });
  }

  /// Vectors beyond the tensors are arbitrary, and reach no output.
  [[nodiscard]] static Lines prefetched() {
    asm volatile("cp.async.wait_all;" ::: "memory");
    Lines lines;
    for (int line = 0; line < kStepLines; ++line) lines.at[line] = in_shared(line);
    return lines;
  }

  static void store(char* place, const Vector& vector) {
    asm volatile("st.global.cs.v2.u64 [%0], {%1, %2};" ::"l"(place), "l"(vector.words[0]),
                 "l"(vector.words[1]));
  }

  /// The flag of a buffer's next contents. Every step fills the same lines, so one bit is enough.
  [[nodiscard]] u32 flag(int buffer) const { return ~phases_ >> buffer & 1; }

  /// Returns the bits that it displaces.
  static Packet16::Data set_flags(Vector& vector, u32 flag) {
    Packet16::Data displaced;
    for (int i = 0; i < 2; ++i) {
      displaced.words[i] = __ballot_sync(~0U, (static_cast<u32>(vector.words[i]) & 1) != 0);
      vector.words[i] = (vector.words[i] & ~u64{1}) | flag;
    }
    return displaced;
  }

  /// Lane `i` deals with the displaced bits of line `i`.
  [[nodiscard]] bool has_peers_line() const {
    return lane_ < kStepLines && (peers() >> lane_ % kWidth & 1) != 0;
  }
  template <int kTurnLines>
  [[nodiscard]] Packet16& displaced_in(Line* first, i64 stride) const {
    const Arrays owners = {reinterpret_cast<char*>(first), stride, kWidth};
    return owners.at<Line>(lane_ % kWidth)[lane_ / kWidth * kTurnLines].displaced;
  }

  /// This rank's own lines get flags too, so that nothing but loads and stores tells them apart.
  [[nodiscard]] Packet16::Data scatter(Lines& lines, int buffer) const {
    Line* const first = on_first_rank(own_->addends[buffer] + comm_.rank);
    Packet16::Data own = {};
    each_owner(first->lanes + lane_, params_.shared.stride, [&](int owner, Packet16* place) {
#pragma unroll
      for (int line = owner; line < kStepLines; line += kWidth) {
        const Packet16::Data displaced = set_flags(lines.at[line], flag(buffer));
        if (lane_ == line) own = displaced;
        if (peers() >> owner & 1)
          detail::store_packet(place[(line - owner) * kLinePackets].words, lines.at[line].words);
      }
    });
    if (has_peers_line())
      displaced_in<kWidth>(first, params_.shared.stride).write(own, flag(buffer));
    return own;
  }

  /// Waits for the peers' lines, which are `stride` bytes apart for ranks and `kTurnLines` for
  /// turns.
  template <int kTurnLines>
  [[nodiscard]] bool collect(Lines& lines, Packet16::Data displaced, int buffer, Line* first,
                             i64 stride) {
    const u32 expected = flag(buffer);
    phases_ ^= 1U << buffer;
    const Packet16& watched = displaced_in<kTurnLines>(first, stride);
    const auto read_displaced = [&](detail::Failure& wait) {
      wait.seen = channel_.counts.calls - 1;
      return watched.try_read(displaced, expected);
    };
    const auto read_lines = [&](detail::Failure& wait) {
      each_owner(first->lanes + lane_, stride, [&](int owner, const Packet16* place) {
#pragma unroll
        for (int turn = 0; turn < kTurns; ++turn) {
          if (peers() >> owner & 1)
            detail::load_packet(place[turn * kTurnLines * kLinePackets].words,
                                lines.at[turn * kWidth + owner].words);
        }
      });
      u32 late = 0;
#pragma unroll
      for (int line = 0; line < kStepLines; ++line) {
        const u64(&words)[2] = lines.at[line].words;
        late |= (((u32(words[0]) ^ expected) | (u32(words[1]) ^ expected)) & 1) << line % kWidth;
      }
      late &= peers();
      wait.peer = __ffs(late) - 1;
      wait.seen = channel_.counts.calls - 1;
      return late == 0;
    };
    // Only a packet for each line is polled, which spares L2 and the links.
    if (!Warp::sync(!has_peers_line() || channel_.await(lane_ % kWidth, read_displaced)) ||
        !Warp::sync(channel_.await(0, read_lines)))
      return false;
#pragma unroll
    for (int line = 0; line < kStepLines; ++line) {
      for (int i = 0; i < 2; ++i) {
        u64& word = lines.at[line].words[i];
        word = (word & ~u64{1}) | (__shfl_sync(~0U, displaced.words[i], line) >> lane_ & 1);
      }
    }
    return true;
  }

  /// Adds in order of rank.
  [[nodiscard]] Vector sum(const Vector* addends) const {
    summing::Pack<Stored, kCount> values;
    typename Element::Sum sums[kCount];
    for (auto& sum : sums) sum = static_cast<typename Element::Sum>(-0.0F);
#pragma unroll
    for (int rank = 0; rank < kWidth; ++rank) {
      if (rank > kWidth / 2 && rank >= comm_.size) break;
      memcpy(&values, addends + rank, sizeof values);
      for (int k = 0; k < kCount; ++k) sums[k] += Element::widen(values.values[k]);
    }
    if (const summing::AnyReduction<Element> any = {channel_.reducer()};
        any.reduction == Reduction::Average) {
      for (auto& sum : sums) sum = any.finish(sum);
    }
    for (int k = 0; k < kCount; ++k) values.values[k] = Element::narrow(sums[k]);
    Vector result;
    memcpy(&result, &values, sizeof result);
    return result;
  }

  /// Makes this rank's lines of the output, and offers them to the others.
  void finish_own(const Lines& lines, int at, int buffer) const {
    char* const out = params_.out + (gathers_ ? comm_.rank * part_stride_ : 0);
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      const Vector result = scatters_ ? sum(lines.at + turn * kWidth) : lines.at[turn * kWidth];
      if (gathers_) {
        Vector flagged = result;
        const Packet16::Data displaced = set_flags(flagged, flag(2 + buffer));
        Line& line = own_->results[buffer][turn];
        detail::store_packet(line.lanes[lane_].words, flagged.words);
        if (lane_ == 0) line.displaced.write(displaced, flag(2 + buffer));
      }
      if (comm_.rank * owner_stride_ + turn * turn_stride_ < room(at))
        store(out + offset(at + turn * turn_stride_), result);
    }
  }

  const CollectiveChannel<Block>& channel_;
  const CollectiveParams& params_;
  const CommHandle& comm_;
  int lane_;
  bool scatters_;
  bool gathers_;
  // The vectors between lines in the channel's span.
  int owner_stride_;
  int turn_stride_;
  i64 part_stride_;  ///< The bytes between the ranks' lines in a whole tensor.
  int vectors_;
  WarpLines* own_ = nullptr;
  u32 phases_ = 0;
};

template <class Element>
bool exchange_lines(const CollectiveChannel<Block>& channel, u64 end) {
  if (channel.comm.size > 4) return LineSteps<Element, 8>(channel, end)();
  if (channel.comm.size > 2) return LineSteps<Element, 4>(channel, end)();
  return LineSteps<Element, 2>(channel, end)();
}

}  // namespace turnout::comm

#endif
