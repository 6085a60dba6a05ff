// The sort for rows that land in a window. It waits for the other ranks itself: for their ids,
// which it sorts while the rows still travel, and then for the rows.
#pragma once

#include "backend/cuda/kernels/moe/sort.cuh"
#include "comm/kernels/pdl.hpp"
#include "moe/parallel/window_sort_params.hpp"

namespace turnout::kernels {

/// Its largest value names no expert.
template <bool kNarrow>
struct KeptId {
  using Type = u16;
};
template <>
struct KeptId<true> {
  using Type = u8;
};

/// Slots lie in order of token, then of sender and then of choice.
template <int kMaxExperts>
class WindowSort {
  using Failure = comm::detail::Failure;
  using Cause = comm::detail::Cause;
  using Phase = comm::detail::Phase;

 public:
  static constexpr int kInFlight = 8;

  __device__ explicit WindowSort(const WindowSortParams& params)
      : params_(params), tokens_(params.tokens), layout_(tokens_.layout) {}

  __device__ void operator()() {
    if (!params_.follows_send) comm::wait_for_predecessor();
    __threadfence();  // Earlier calls have finished, but L1 may hold what they overwrote.
    call_ = tokens_.next_dispatch();
    bool ok = await_headers();
    // Every rank's senders are running, so the GEMM's blocks cannot take SMs that they need.
    comm::launch_dependents();
    ok = ok && await_ids() && (params_.sort.factored_slots == 0 || await_rows());
    if (ok) {
      SortParams own = params_.sort;
      own.slots = slots_;
      own.block_slots = ceil_div(slots_, gridDim.x);
      sort_slots<kMaxExperts, true>(own, *this);
      // One block is enough, since the GEMM waits for them all.
      if (blockIdx.x == 0) await_rows();
    } else {
      leave_harmless_tables();
    }
    comm::wait_for_predecessor();
  }

  __device__ u64 id(int slot) const {
    return slots_ <= kKeptSlots ? shared().ids[slot] : slot_ids()[slot].read().id_in(call_);
  }

  __device__ void place(int slot, int position) const {
    if (position < 0) return;
    const SortParams& sort = params_.sort;
    const int record = slot / layout_.top_k;
    const int choice = slot - record * layout_.top_k;
    const int token = record / layout_.size;
    sort.sorted.sources[position] = record;
    sort.sorted.slots[position] = (record - token * layout_.size) * params_.owner_units +
                                  (token * layout_.top_k + choice) * params_.slot_units;
    if (sort.factored_slots == 0) return;
    sort.sorted.factors[position] = tokens_.window.local<float>(
        layout_.received() + record * layout_.record_bytes + layout_.weights_in_record())[choice];
  }

 private:
  using Id = typename KeptId<(kMaxExperts < 256)>::Type;
  /// Reading ids again is slow while the rows fill L2's queues.
  static constexpr int kKeptSlots = (kMaxExperts <= 1024 ? 32768 : 8192) / sizeof(Id);

  struct Shared {
    int tokens[comm::kMaxRanks];
    Id ids[kKeptSlots];
    int most_tokens;
  };

  __device__ static Shared& shared() { return ptx::shared_memory<Shared>(); }
  __device__ const comm::detail::Watchdog& watchdog() const {
    return tokens_.comm.resources.watchdog;
  }
  __device__ const comm::SlotId* slot_ids() const {
    return tokens_.window.local<comm::SlotId>(layout_.slot_ids());
  }

  template <class Poll>
  __device__ bool await(int peer, const Poll& poll) const {
    return comm::detail::await(watchdog(), 0, {Cause::None, Phase::Signal, peer, call_, call_ - 1},
                               [&](Failure& /*wait*/) { return poll(); });
  }

  /// Every thread gets the same answer, as from each wait below.
  template <class Await>
  __device__ bool each_segment(bool ok, const Await& await) const {
#pragma unroll 1
    for (int segment = threadIdx.x; ok && segment < layout_.segments(); segment += kSortThreads)
      ok = await(segment / layout_.channels, segment);
    return __syncthreads_and(ok) != 0;
  }

  __device__ bool await_headers() {
    if (threadIdx.x == 0) shared().most_tokens = 0;
    const bool healthy = __syncthreads_and(comm::detail::is_healthy(watchdog())) != 0;
    const bool ok = each_segment(healthy, [&](int peer, int segment) {
      const auto& packet = tokens_.window.local<comm::Packet16>(layout_.slot_headers())[segment];
      comm::Packet16::Data data;
      if (!await(peer, [&] { return packet.try_read(data, tokens_.header_flag(call_)); }))
        return false;
      const u64 header = u64{data.words[1]} << 32 | data.words[0];
      const int count = static_cast<int>(header % (1U << comm::TokenParams::kCountBits));
      if (header - count != tokens_.signature)
        return comm::detail::record(watchdog(), {Cause::Mismatch, Phase::Dispatch, peer});
      if (segment == peer * layout_.channels)
        atomicMax(&shared().most_tokens, shared().tokens[peer] = count);
      return true;
    });
    slots_ = shared().most_tokens * layout_.size * layout_.top_k;
    return ok;
  }

  /// A rank with fewer tokens than another leaves old ids, which count as none.
  __device__ bool await_ids() const {
    bool ok = true;
#pragma unroll 1
    for (int first = threadIdx.x; first < slots_; first += kInFlight * kSortThreads) {
      comm::SlotId ids[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i)
        ids[i] = slot_ids()[min(first + i * kSortThreads, slots_ - 1)].read();
      u32 missing = 0;
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        keep(first + i * kSortThreads, ids[i]);
        missing |= (first + i * kSortThreads < slots_ && !ids[i].is_of(call_)) << i;
      }
#pragma unroll 1
      for (; ok && missing != 0; missing &= missing - 1) {
        const int slot = first + (__ffs(missing) - 1) * kSortThreads;
        const int record = slot / layout_.top_k;
        const int peer = record % layout_.size;
        if (record / layout_.size >= shared().tokens[peer]) continue;
        comm::SlotId id;
        ok = await(peer, [&] { return (id = slot_ids()[slot].read()).is_of(call_); });
        keep(slot, id);
      }
    }
    return __syncthreads_and(ok) != 0;
  }

  __device__ void keep(int slot, comm::SlotId id) const {
    if (slot < kKeptSlots) shared().ids[slot] = static_cast<Id>(id.id_in(call_));
  }

  __device__ bool await_rows() const {
    return each_segment(true, [&](int peer, int segment) {
      const int row = tokens_.signal_row(segment - peer * layout_.channels);
      return comm::detail::await_flag(watchdog(), 0, Phase::Signal, peer,
                                      comm::detail::own_flag(tokens_.comm, row, peer, false),
                                      call_);
    });
  }

  /// A block that fails places no rows, though another may still list their tiles. This rank's own
  /// first record and slot stand in for them all.
  __device__ void leave_harmless_tables() const {
    const SortParams& sort = params_.sort;
    if (threadIdx.x == 0 && blockIdx.x == 0) *sort.sorted.tile_count = *sort.sorted.row_count = 0;
    if (threadIdx.x == 0 && blockIdx.x == gridDim.x - 1) *sort.second.count = 0;
#pragma unroll 1
    for (int position = threadIdx.x; position < sort.slots; position += kSortThreads) {
      sort.sorted.sources[position] = tokens_.comm.rank;
      sort.sorted.slots[position] = tokens_.comm.rank * params_.owner_units;
    }
  }

  const WindowSortParams& params_;
  const comm::TokenParams& tokens_;
  const comm::TokenLayout& layout_;
  u64 call_ = 0;
  int slots_ = 0;
};

}  // namespace turnout::kernels
