// An MoE layer's experts as two GEMVs, for very few tokens. Every block of both works out the
// routing for itself, so there is no sort, no block waits for another, and the second kernel loads
// its weights while the first still runs. The second also adds up each token's experts. Slots that
// share an expert each read its weights.
#pragma once

#include "backend/cuda/kernels/gemv/gemv.cuh"
#include "backend/cuda/kernels/moe/given_ids.cuh"
#include "backend/cuda/kernels/moe/select.cuh"

namespace turnout::kernels {

/// Slots from the router's logits, with a warp for each token. All of them name an expert.
template <int kMaxExperts, backend::Scoring kScoring>
struct SelectedRouting {
  /// For a whole block. Returns the number of live slots.
  __device__ static u32 fill(const GivenSortParams& params, SlotTable& table) {
    SelectParams own = params.given;
    own.ids = table.ids;
    own.weights = table.weights;
    const int lane = threadIdx.x % kWarpThreads;
    if (const int token = threadIdx.x / kWarpThreads; token < own.tokens) {
      for (int i = lane; i < own.token_slots; i += kWarpThreads)
        table.tokens[token * own.token_slots + i] = static_cast<u8>(token);
      select_for_token<kMaxExperts, kScoring>(own, token, lane);
    }
    __syncthreads();
    return params.sort.slots;
  }

  __device__ static int live_slot(const SlotTable& /*table*/, int place) { return place; }
  __device__ static int place_of(const SlotTable& /*table*/, int slot) { return slot; }
};

/// The caller's slots.
template <bool kMapped, bool kShared>
struct GivenRouting {
  __device__ static u32 fill(const GivenSortParams& params, SlotTable& table) {
    const GivenSlots<kMapped, kShared> given = {params};
    const int lane = threadIdx.x;
    if (lane < kWarpThreads) {
      int count = 0;
#pragma unroll 1
      for (int first = 0; first < params.sort.slots; first += kWarpThreads) {
        const int slot = min(first + lane, params.sort.slots - 1);
        const u64 id = given.id(slot);
        const float weight = given.weight(slot);
        const bool live = slot == first + lane && id < static_cast<u64>(params.sort.experts);
        const u32 votes = __ballot_sync(~0U, live);
        const int place = count + __popc(votes & ((1U << lane) - 1));
        count += __popc(votes);
        table.ids[first + lane] = static_cast<int>(id);
        table.weights[first + lane] = weight;
        table.tokens[first + lane] = static_cast<u8>(slot / params.given.token_slots);
        table.places[first + lane] = static_cast<short>(live ? place : -1);
        if (live) table.live[place] = static_cast<u8>(slot);
      }
      if (lane == 0) table.live_count = count;
    }
    __syncthreads();
    return table.live_count;
  }

  __device__ static int live_slot(const SlotTable& table, int place) { return table.live[place]; }
  __device__ static int place_of(const SlotTable& table, int slot) { return table.places[slot]; }
};

/// Whether a token's choice weighs its expert's input. The shared expert's never does.
__device__ __forceinline__ bool weighs_input(const ExpertsGemvParams& params, int choice) {
  return params.weights_on_input && choice < params.routing.given.top_k;
}

/// Each live slot's tiles in turn. They read its token, and write its own row.
template <class Routing>
struct FirstItems {
  const ExpertsGemvParams& params;
  const SlotTable& table;
  u32 first;

  __device__ Item operator[](u32 index) const {
    const u32 tiles = params.gemm.row_blocks * quant::kPanelTiles;
    const u32 place = (first + index) / tiles;
    const int slot = Routing::live_slot(table, place);
    return {table.ids[slot], first + index - place * tiles, slot};
  }
  __device__ static u32 tokens() { return 1; }
  __device__ u32 input(const Item& item) const { return table.tokens[item.slot]; }
  __device__ float factor(const Item& item) const {
    const int choice = item.slot - input(item) * params.routing.given.token_slots;
    return weighs_input(params, choice) ? table.weights[item.slot] : 1;
  }
};

template <class Spec, class Routing>
__device__ __forceinline__ void first_gemv(const ExpertsGemvParams& params) {
  using Kernel = Gemv<Spec>;
  SlotTable& table = Kernel::shared().slots;
  ptx::wait_for_predecessor();
  const u32 live = Routing::fill(params.routing, table);
  for_own_share(live * params.gemm.row_blocks * quant::kPanelTiles, Kernel::kMostItems,
                [&](u32 first, u32 count) {
                  const FirstItems<Routing> items = {params, table, first};
                  Kernel::template multiply<0>(params.gemm, items, count);
                  Kernel::write(params.gemm, items, count);
                });
}

/// Each tile's live slots in turn, so that a block has all the terms of its outputs.
template <class Routing>
struct DownItems {
  const SlotTable& table;
  u32 live;
  u32 first_tile;

  __device__ Item operator[](u32 index) const {
    const u32 tile = index / live;
    const int slot = Routing::live_slot(table, index - tile * live);
    return {table.ids[slot], first_tile + tile, slot};
  }
  __device__ static u32 tokens() { return 1; }
  __device__ static u32 input(const Item& item) { return item.slot; }
};

/// Writes each token's weighted sum for one tile, whose items start at `first_item`. A warp makes
/// four outputs of a token, and eight lanes share the slots of each.
template <class Spec, class Routing>
__device__ __forceinline__ void combine_tile(const ExpertsGemvParams& params, u32 tile,
                                             u32 first_item) {
  using Kernel = Gemv<Spec>;
  constexpr int kSharers = 8;
  const GemmTarget& target = params.gemm.targets[0];
  const SelectParams& given = params.routing.given;
  const SlotTable& table = Kernel::shared().slots;
  const int row = threadIdx.x / kSharers % quant::kTileRows;
  const int column = tile * quant::kTileRows + row;
#pragma unroll 1
  for (int token = threadIdx.x / (kSharers * quant::kTileRows); token < given.tokens;
       token += Kernel::kThreads / (kSharers * quant::kTileRows)) {
    float total = 0;
#pragma unroll 1
    for (int choice = threadIdx.x % kSharers; choice < given.token_slots; choice += kSharers) {
      const int slot = token * given.token_slots + choice;
      const int place = Routing::place_of(table, slot);
      if (place < 0) continue;
      const Item item = Kernel::shared().items[first_item + place];
      const float bias =
          bias_at<typename Spec::Epilogue>(params.gemm, target, item.expert, 0, column);
      total = fmaf(weighs_input(params, choice) ? 1 : table.weights[slot],
                   Kernel::result(first_item + place, item, 0, 0, row, 1, bias), total);
    }
#pragma unroll
    for (int distance = 1; distance < kSharers; distance *= 2)
      total += __shfl_xor_sync(~0U, total, distance);
    if (threadIdx.x % kSharers == 0 && column < target.out_width)
      Kernel::store(target, token, column, total);
  }
}

template <class Spec, class Routing>
__device__ __forceinline__ void down_gemv(const ExpertsGemvParams& params) {
  using Kernel = Gemv<Spec>;
  SlotTable& table = Kernel::shared().slots;
  // What the first kernel waited for is complete, but L1 may hold an older batch's routing.
  __threadfence();
  const u32 live = Routing::fill(params.routing, table);
  for_own_share(params.gemm.row_blocks * quant::kPanelTiles, Kernel::kMostItems / max(live, 1U),
                [&](u32 first, u32 tiles) {
                  Kernel::template multiply<Spec::kTiling.stages>(
                      params.gemm, DownItems<Routing>{table, live, first}, tiles * live);
#pragma unroll 1
                  for (u32 tile = 0; tile < tiles; ++tile)
                    combine_tile<Spec, Routing>(params, first + tile, tile * live);
                });
}

}  // namespace turnout::kernels
