// Dispatch and combine, step by step. On a GPU each step is a kernel, and those that wait for other
// ranks are few blocks, so that they leave room for ranks that share the GPU.
// Freestanding: NVRTC compiles this header too.
#pragma once

#include "comm/kernels/pdl.hpp"
#include "comm/kernels/send_slots.hpp"
#include "comm/kernels/send_tokens.hpp"
#include "comm/kernels/sums.hpp"

namespace turnout::comm {

#ifdef __CUDA_ARCH__
#define TURNOUT_GROUP_MEMORY __shared__
#else
#define TURNOUT_GROUP_MEMORY
#endif

/// The types matter only to the sums: `Element` is the result's, and `Partial` that of its terms.
template <class Group, class Element = Float32Element, class Partial = Element>
struct TokenSteps {
  Group group;
  const TokenParams& params;
  int block;
  int blocks;

  /// One block for each channel.
  void send() const {
    TURNOUT_GROUP_MEMORY SendMemory memory;
    start();
    TokenSender<Group>(group, params, block, memory)();
  }

#ifdef __CUDA_ARCH__
  /// The same for experts that work in the windows.
  void send_slots() const {
    // The weights of a layer have pushed the table out of L2.
    each(ceil_div(params.experts, 32), [&](int line) {
      asm volatile("prefetch.global.L2 [%0];" ::"l"(params.locations + 32 * line));
    });
    start();
    SlotSender(params, block)();
  }
#endif

  /// Waits for every segment, and numbers their rows. After a failure there are none.
  void await_tokens() const {
    TURNOUT_GROUP_MEMORY int counts[kMaxSegments];
    wait_for_predecessor();
    const int segments = layout().segments();
    const bool ok = await_segments(0, [&](int peer, int segment) {
      const WindowHandle& memory = params.comm.is_mapped(peer) ? params.window : params.net_buffer;
      const u64 header = memory.local<u64>(TokenLayout::headers())[segment];
      counts[segment] = static_cast<int>(header % (1U << TokenParams::kCountBits));
      return (header - counts[segment] == params.signature &&
              counts[segment] <= layout().channel_tokens) ||
             detail::record(watchdog(), {detail::Cause::Mismatch, detail::Phase::Dispatch, peer});
    });
    each(segments + 1, [&](int segment) {
      int before = 0;
      for (int earlier = 0; ok && earlier < segment; ++earlier) before += counts[earlier];
      own_starts()[segment] = before;
    });
  }

  /// Copies what has arrived into the caller's tensors, without gaps.
  void deliver() const {
    start();
    const int top_k = layout().top_k;
    const int arrived = own_starts()[layout().segments()];
    const bool ok = arrived <= params.capacity ||
                    detail::record(watchdog(), {detail::Cause::OutOfRange, detail::Phase::Dispatch,
                                                -1, u64(params.capacity), u64(arrived)});
    TURNOUT_ROLLED
    for (int segment = block; ok && segment < layout().segments(); segment += blocks) {
      const int first = own_starts()[segment];
      const int rows = own_starts()[segment + 1] - first;
      const Matrix records =
          params.segment(params.comm.rank, layout().received(), layout().net_expert_side(),
                         segment / layout().channels, segment % layout().channels);
      copy_rows({params.rows.row(first), params.rows.stride}, records, rows);
      each(rows * top_k, [&](int slot) {
        const char* const record = records.row(slot / top_k);
        params.received_ids[first * top_k + slot] =
            reinterpret_cast<const int*>(record + layout().row_room)[slot % top_k];
        params.received_weights[first * top_k + slot] =
            reinterpret_cast<const float*>(record + layout().weights_in_record())[slot % top_k];
      });
    }
    const int count = ok ? arrived : 0;
    const float no_weight = ok && detail::is_healthy(watchdog()) ? 0 : float_from(~0U);
    TURNOUT_ROLLED
    for (i64 slot = i64{count} * top_k + thread(); slot < i64{params.padded} * top_k;
         slot += threads()) {
      params.received_ids[slot] = -1;
      params.received_weights[slot] = no_weight;
    }
    if (thread() == 0) *params.received_count = count;
  }

  /// One block for each channel: sends each received row's result back to the token's rank.
  void return_rows() const {
    start();
    if (!group.sync(detail::is_healthy(watchdog()))) return;
    const auto first_row = [&](int peer) { return own_starts()[peer * layout().channels + block]; };
    const auto rows_of = [&](int peer) {
      return own_starts()[peer * layout().channels + block + 1] - first_row(peer);
    };
    TURNOUT_ROLLED
    for (int hop = 0; hop < layout().size; ++hop) {
      // Staggered, to spread the traffic.
      const int peer = (params.comm.rank + hop) % layout().size;
      copy_rows(params.segment(peer, layout().returned(), layout().net_expert_side(), peer, block),
                {params.rows.row(first_row(peer)), params.rows.stride}, rows_of(peer));
    }
    group.sync();
    const Network network(params.comm);
    each(layout().size, [&](int peer) {
      if (!params.comm.is_mapped(peer) && rows_of(peer) > 0) {
        network.put(Thread(), peer, params.net_buffer,
                    params.record_offset(layout().net_owner_side(), params.comm.rank, block),
                    params.net_buffer,
                    params.record_offset(layout().net_expert_side(), peer, block),
                    rows_of(peer) * layout().record_bytes);
      }
      network.signal(Thread(), peer, layout().channels + block);
    });
  }

  void await_returns() const {
    wait_for_predecessor();
    await_segments(1, [](int /*peer*/, int /*segment*/) { return true; });
  }

  /// Each of this rank's tokens gets the sum of the rows that came back for it.
  void sum() const {
    start();
    const bool ok = detail::is_healthy(watchdog());
    if (params.has_whole_vectors()) return sum_packs<kVectorBytes / sizeof(Stored), false>(ok);
    sum_packs<1, false>(ok);
  }

  /// The same for results that GEMMs have written, slot by slot. It has at most the rank's share of
  /// the SMs. It starts with a barrier in which every block waits, but only the first arrives,
  /// since system-scope fences are serialized.
  void sum_slots() const {
    wait_for_predecessor();
    const CommHandle& comm = params.comm;
    const u64 epoch = comm.resources.epochs[block] + 1;
    const u64 dispatch = thread() == 0 ? params.next_dispatch() : 0;
    bool ok = detail::is_healthy(watchdog());
    each(ok && block == 0 ? comm.size : 0, [&](int peer) {
      detail::store_release(detail::mapped_flag(comm, peer, 0, comm.rank), epoch);
    });
    each(comm.size, [&](int peer) {
      ok = ok && detail::await_flag(watchdog(), 0, detail::Phase::Dispatch, peer,
                                    detail::own_flag(comm, 0, peer, false), epoch);
    });
    ok = group.sync(ok);
    if (group.rank() == 0) comm.resources.epochs[block] = epoch;
    // The sort has many blocks, so it cannot count its dispatch.
    if (thread() == 0) *params.window.local<u64>() = dispatch;
    launch_dependents();
    if (params.has_whole_vectors()) return sum_packs<kVectorBytes / sizeof(Stored), true>(ok);
    sum_packs<1, true>(ok);
  }

 private:
  using Stored = typename Element::Stored;
  static constexpr int kInFlight = 8;

  [[nodiscard]] const TokenLayout& layout() const { return params.layout; }
  [[nodiscard]] const detail::Watchdog& watchdog() const { return params.comm.resources.watchdog; }
  [[nodiscard]] int* own_starts() const { return params.window.local<int>(layout().starts()); }
  [[nodiscard]] i64 thread() const { return i64{block} * group.size() + group.rank(); }
  [[nodiscard]] i64 threads() const { return i64{blocks} * group.size(); }

  static void start() {
    wait_for_predecessor();
    launch_dependents();
  }

  template <class Visit>
  void each(int count, const Visit& visit) const {
    TURNOUT_ROLLED
    for (int index = group.rank(); index < count; index += group.size()) visit(index);
  }

  /// `direction` is 0 for dispatch and 1 for combine. `accept(peer, segment)` may refuse one.
  template <class Accept>
  bool await_segments(int direction,
                      const Accept& accept) const {  // NOLINT(modernize-use-nodiscard)
    u64* const calls = params.window.local<u64>() + direction;
    const u64 call = *calls + 1;
    const Network network(params.comm);
    bool ok = detail::is_healthy(watchdog());
    each(layout().segments(), [&](int segment) {
      const int peer = segment / layout().channels;
      ok = ok &&
           network.wait_signal(Thread(), peer,
                               direction * layout().channels + segment % layout().channels, call) &&
           accept(peer, segment);
    });
    ok = group.sync(ok);
    launch_dependents();
    if (group.rank() == 0) *calls = call;
    return ok;
  }

  void copy_rows(const Matrix& to, const Matrix& from, int rows) const {
#ifdef __CUDA_ARCH__
    // A warp for each row keeps many rows in flight.
    TURNOUT_ROLLED
    for (int row = group.rank() / Warp::size(); row < rows; row += group.size() / Warp::size())
      copy_bytes(Warp(), to.row(row), from.row(row), params.row_bytes);
#else
    for (int row = 0; row < rows; ++row)
      copy_bytes(group, to.row(row), from.row(row), params.row_bytes);
#endif
  }

  [[nodiscard]] const char* returned_row(int position) const {
    const u64 mapped = position - layout().records(params.comm.local.first);
    return mapped < layout().records(params.comm.local.size)
               ? params.window.local(layout().returned() + mapped * layout().record_bytes)
               : params.net_buffer.local(layout().net_owner_side() +
                                         position * layout().record_bytes);
  }

  /// NaN unless `ok`.
  template <int kCount, bool kBySlot>
  void sum_packs(bool ok) const {
    using Pack = summing::Pack<Stored, kCount>;
    using Terms = summing::Pack<typename Partial::Stored, kCount>;
    const u32 width = params.row_bytes / sizeof(Pack);
    const auto step = static_cast<u32>(threads());
    u32 token = static_cast<u32>(thread()) / width;
    TURNOUT_ROLLED
    for (u32 piece = static_cast<u32>(thread()) % width; token < static_cast<u32>(params.tokens);) {
      float sums[kCount] = {};
      TURNOUT_ROLLED
      for (int first = 0; ok && first < layout().top_k; first += kInFlight)
        add_batch<kCount, kBySlot>(sums, token, piece, first);
      const Terms addend = params.addend.data != nullptr
                               ? reinterpret_cast<const Terms*>(params.addend.row(token))[piece]
                               : Terms{};
      Pack result;
      for (int k = 0; k < kCount; ++k)
        result.values[k] =
            Element::narrow(ok ? sums[k] + Partial::widen(addend.values[k]) : float_from(~0U));
      reinterpret_cast<Pack*>(params.rows.row(token))[piece] = result;
      piece += step % width;
      token += step / width + (piece >= width ? 1 : 0);
      piece -= piece >= width ? width : 0;
    }
  }

  /// No branch separates the loads: a slot without a result reads a valid row, which is ignored.
  template <int kCount, bool kBySlot>
  void add_batch(float (&sums)[kCount], u32 token, u32 piece, int first) const {
    using Pack = summing::Pack<typename Partial::Stored, kCount>;
    const int top_k = layout().top_k;
    const int* const positions = params.window.local<int>(layout().positions());
    const char* const returned = params.window.local(layout().returned());
    Pack packs[kInFlight];
    int words[kInFlight];
    for (int i = 0; i < kInFlight; ++i) {
      const u32 slot = token * top_k + (first + i < top_k ? first + i : first);
      words[i] = positions[slot];
      const char* const row = kBySlot          ? returned + slot * layout().record_bytes
                              : words[i] == -1 ? returned
                                               : returned_row(words[i]);
      packs[i] = reinterpret_cast<const Pack*>(row)[piece];
    }
    for (int i = 0; i < kInFlight; ++i) {
      if (first + i >= top_k || words[i] == -1) continue;
      const float factor = kBySlot && params.weighs ? float_from(words[i]) : 1;
      for (int k = 0; k < kCount; ++k) sums[k] += factor * Partial::widen(packs[i].values[k]);
    }
  }
};

#undef TURNOUT_GROUP_MEMORY

}  // namespace turnout::comm
