// One channel's part in a collective. Freestanding: NVRTC compiles this header too.
#pragma once

#include "comm/kernels/params.hpp"
#include "comm/kernels/sums.hpp"

namespace turnout::comm {

/// A channel's memory, its share of the tensors, and its check that the ranks agree.
template <class Group>
struct CollectiveChannel {
  Group group;
  const CollectiveParams& params;
  const CommHandle& comm;
  const ChannelLayout& layout;
  int index;
  u64 begin;
  u64 end;
  ChannelCounts counts;

  CollectiveChannel(Group threads, const CollectiveParams& given, int channel)
      : group(threads),
        params(given),
        comm(given.comm),
        layout(given.layout),
        index(channel),
        begin(least(channel * given.channel_span, given.span)),
        end(least(begin + given.channel_span, given.span)),
        counts(*own<ChannelCounts>(0)) {
    ++counts.calls;
  }

  static u64 least(u64 a, u64 b) { return a < b ? a : b; }

  /// In the channel's memory on the node's rank with this local index.
  template <class T = char>
  [[nodiscard]] T* shared(int member, u64 offset) const {
    return reinterpret_cast<T*>(
        peer_arrays(params.shared.data + index * layout.shared_bytes()).template at<char>(member) +
        offset);
  }
  template <class T = char>
  [[nodiscard]] T* own(u64 offset) const {
    return shared<T>(comm.local.index, offset);
  }
  /// The same offset in the heap of each rank of the node.
  [[nodiscard]] Arrays peer_arrays(const char* place) const {
    const i64 stride = static_cast<i64>(params.shared.stride);
    return {const_cast<char*>(place) - comm.local.index * stride, stride, comm.local.size};
  }

  [[nodiscard]] Reducer reducer() const { return {params.call.reduction, comm.size}; }
  [[nodiscard]] bool has_output() const {
    return params.call.collective != Collective::Reduce || params.call.root == comm.rank;
  }

  /// Never 0, which is what empty memory holds.
  [[nodiscard]] u32 flag() const { return static_cast<u32>(counts.calls) | 1U << 31; }

  // The group's last threads deal with headers, so that its first can deal with packets meanwhile.
  void send_header() const {
    const u64 words[] = {params.call.bits, params.places[0], params.places[1]};
    TURNOUT_ROLLED
    for (int member = last_first(); member < comm.local.size; member += group.size()) {
      ChannelHeader& header = headers(member)[comm.local.index];
      for (int i = 0; i < 3; ++i)
        header.words[i].write({{u32(words[i]), u32(words[i] >> 32)}}, flag());
    }
  }

  /// Every thread calls it. It clears `same_places` if a peer's tensors are elsewhere.
  bool read_headers(bool& same_places) const {
    TURNOUT_ROLLED
    for (int member = last_first(); member < comm.local.size; member += group.size()) {
      const ChannelHeader& header = headers(comm.local.index)[member];
      u64 words[3];
      const bool arrived = await(member, [&](detail::Failure& wait) {
        bool whole = true;
        for (int i = 0; i < 3; ++i) {
          Packet16::Data data;
          whole &= header.words[i].try_read(data, flag());
          words[i] = u64{data.words[1]} << 32 | data.words[0];
        }
        wait.seen = counts.calls - 1;
        return whole;
      });
      if (!arrived || !agrees(comm.local.first + member, words[0])) return false;
      same_places = same_places && words[1] == params.places[0] && words[2] == params.places[1];
    }
    return true;
  }

  [[nodiscard]] bool agrees(int peer, u64 signature) const {
    return signature == params.call.bits ||
           detail::record(comm.resources.watchdog,
                          {detail::Cause::Mismatch, detail::Phase::Collective, peer,
                           params.call.bits, signature});
  }

  template <class Poll>
  [[nodiscard]] bool await(int member, const Poll& poll) const {
    return detail::await(
        comm.resources.watchdog, 0,
        {detail::Cause::None, detail::Phase::Collective, comm.local.first + member, counts.calls},
        poll);
  }

 private:
  [[nodiscard]] int last_first() const { return group.size() - 1 - group.rank(); }
  [[nodiscard]] ChannelHeader* headers(int member) const {
    return shared<ChannelHeader>(member, layout.headers(counts.calls % 2));
  }
};

}  // namespace turnout::comm
