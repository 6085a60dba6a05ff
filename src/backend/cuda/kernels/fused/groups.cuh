// Every block of a fused layer routes the tokens for itself, and groups them by expert. All get the
// same table.
#pragma once

#include "backend/cuda/kernels/fused/params.cuh"
#include "backend/cuda/kernels/moe/given_ids.cuh"
#include "backend/cuda/kernels/moe/select.cuh"
#include "backend/cuda/kernels/ptx/pin.cuh"

namespace turnout::kernels {

/// Slots from the router's logits. A warp fills in one token's ids, and later its weights.
template <int kMaxExperts, backend::Scoring kScoring>
class SelectedRouting {
 public:
  static constexpr bool kDistinct = true;

  __device__ void choose(const GivenSortParams& params, GroupTable& table, int token, int lane) {
    selection_.score(params.given, token, lane);
    int* const ids = table.ids + token * params.given.token_slots;
    // With fewer experts, a shortlist takes as long.
    if constexpr (kMaxExperts <= 128) return selection_.choose(params.given, lane, ids);
    ranked_ = selection_.choose(params.given, lane, ids, table.shortlists[token]);
  }
  __device__ void weigh(const GivenSortParams& params, GroupTable& table, int token, int lane) {
    if (ranked_) {
      selection_.recall(params.given, lane, table.ids + token * params.given.token_slots,
                        table.shortlists[token]);
    }
    selection_.weigh(params.given, token, lane, table.ids, table.weights);
  }

 private:
  Selection<kMaxExperts, kScoring> selection_;
  bool ranked_ = false;
};

/// The caller's slots. A token that names an expert twice has one row for both.
template <bool kMapped, bool kShared>
struct GivenRouting {
  static constexpr bool kDistinct = false;

  __device__ static void choose(const GivenSortParams& params, GroupTable& table, int token,
                                int lane) {
    const GivenSlots<kMapped, kShared> given = {params};
#pragma unroll 1
    for (int choice = lane; choice < params.given.token_slots; choice += kWarpThreads) {
      const int slot = token * params.given.token_slots + choice;
      table.ids[slot] = static_cast<int>(given.id(slot));
      table.weights[slot] = given.weight(slot);
    }
  }
  __device__ static void weigh(const GivenSortParams& /*params*/, GroupTable& /*table*/,
                               int /*token*/, int /*lane*/) {}
};

/// Calls `visit(token, choice, slot, expert)` for each slot that names a grouped expert, with a
/// warp for each token.
template <class Visit>
__device__ __forceinline__ void for_each_choice(const FusedParams& params, const GroupTable& table,
                                                const Visit& visit) {
  const SelectParams& given = params.routing.given;
  const int token = threadIdx.x / kWarpThreads;
  if (token >= given.tokens) return;
#pragma unroll 1
  for (int choice = threadIdx.x % kWarpThreads; choice < given.token_slots;
       choice += kWarpThreads) {
    const int slot = token * given.token_slots + choice;
    if (const u32 expert = table.ids[slot]; expert < params.experts)
      visit(token, choice, slot, expert);
  }
}

/// For a whole block, once `choosers` is clear. It fills in the groups, which producers need.
template <class Routing>
__device__ __forceinline__ void make_groups(Routing& routing, const FusedParams& params,
                                            GroupTable& table) {
  const SelectParams& given = params.routing.given;
  const u32 warp = threadIdx.x / kWarpThreads;
  u32 lane = threadIdx.x % kWarpThreads;
  ptx::pin(lane);
  if (warp < given.tokens) routing.choose(params.routing, table, warp, lane);
  __syncwarp();
  if (Routing::kDistinct && given.tokens == 1) {
    // Each slot is then a group, in the order that the scan would give.
    for_each_choice(params, table, [&](int /*token*/, int /*choice*/, int /*slot*/, u16 expert) {
      u16 place = 0;
#pragma unroll 1
      for (int first = 0; first < given.token_slots; first += 8) {
#pragma unroll
        for (int i = first; i < first + 8; ++i)
          place += (i < given.token_slots) & (table.ids[i] < expert);
      }
      table.choosers[expert] = 1;
      table.starts[expert] = {place, place};
      table.groups[place] = {expert, place, 1};
      table.group_count = table.row_count =
          params.shared_results != nullptr ? given.top_k : given.token_slots;
    });
    __syncthreads();
    return;
  }
  for_each_choice(params, table, [&](int token, int /*choice*/, int /*slot*/, int expert) {
    atomicOr(&table.choosers[expert], 1U << token);
  });
  __syncthreads();

  // One scan does both: groups in the low half, and rows in the high one.
  const bool scans = warp * kWarpThreads < params.experts;
  u32 tokens = 0;
  u32 own = 0;
  u32 sum = 0;
  if (scans) {
    tokens = __popc(table.choosers[threadIdx.x]);
    sum = own = ceil_div(tokens, kFragmentTokens) | tokens << 16;
#pragma unroll
    for (int distance = 1; distance < kWarpThreads; distance *= 2) {
      const u32 earlier = __shfl_up_sync(~0U, sum, distance);
      if (lane >= distance) sum += earlier;
    }
    if (lane == kWarpThreads - 1) table.warp_totals[warp] = sum;
  }
  __syncthreads();
  if (scans) {
    sum += __reduce_add_sync(~0U, lane < warp ? table.warp_totals[lane] : 0);
    const IndexPair start = {static_cast<u16>(sum - own), static_cast<u16>((sum - own) >> 16)};
    table.starts[threadIdx.x] = start;
#pragma unroll
    for (u32 before = 0; before < kMaxFusedTokens; before += kFragmentTokens) {
      if (before >= tokens) break;
      table.groups[start.group + before / kFragmentTokens] = {
          static_cast<u16>(threadIdx.x), static_cast<u16>(start.index + before),
          static_cast<u16>(min(tokens - before, u32{kFragmentTokens}))};
    }
    if (threadIdx.x == params.experts - 1) {
      table.group_count = sum & 0xffffU;
      table.row_count = sum >> 16;
    }
  }
  __syncthreads();
}

/// The rest of the table, for consumers. `kFactors` says that weights multiply the experts' inputs.
template <bool kFactors>
__device__ __forceinline__ void place_slots(const FusedParams& params, GroupTable& table) {
  const SelectParams& given = params.routing.given;
  for_each_choice(params, table, [&](int token, int choice, int slot, int expert) {
    const u32 place = __popc(table.choosers[expert] & ((1U << token) - 1));
    const IndexPair start = table.starts[expert];
    const auto group = static_cast<u16>(start.group + place / kFragmentTokens);
    const auto row = static_cast<u16>(start.index + place);
    table.slot_rows[slot] = {group, row};
    table.row_tokens[row] = {group, static_cast<u16>(token)};
    if constexpr (kFactors) {
      // The shared expert's weight is always on its output.
      table.row_factors[row] = choice < given.top_k ? table.weights[slot] : 1;
      if (choice < given.top_k) table.weights[slot] = 1;
    }
  });
}

}  // namespace turnout::kernels
