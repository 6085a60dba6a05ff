// An MoE layer's experts for up to 16 tokens, as one persistent kernel: the selection, both
// products, the activation and the combine. Which weights are needed depends on the routing alone,
// so they stream without a pause while consumers wait for each other's results.
#pragma once

#include "backend/cuda/kernels/fused/groups.cuh"
#include "backend/cuda/kernels/fused/hidden.cuh"
#include "backend/cuda/kernels/fused/shares.cuh"
#include "backend/cuda/kernels/fused/worker.cuh"
#include "backend/cuda/kernels/ptx/exchange.cuh"
#include "backend/cuda/kernels/ptx/pin.cuh"

namespace turnout::kernels {

/// `Spec` names the parts: First, Down, kActivation, kSharesActivation, kWeightsOnInput, Routing,
/// Output, kStageWeights and kPoolBytes.
template <class Spec>
class FusedLayer {
  using Worker = kernels::Worker<Spec::kStageWeights>;

  struct alignas(1024) Shared {
    u8 pool[Spec::kPoolBytes];  ///< x and later the hidden activations, and then the rings.
    GroupTable table;
    Shares shares;
  };
  static_assert(sizeof(Shared) == Spec::kPoolBytes + kFusedTableBytes);

  __device__ static Shared& shared() { return ptx::shared_memory<Shared>(); }

 public:
  __device__ __forceinline__ static void run(const FusedParams& params) {
    Shares& shares = shared().shares;
    GroupTable& table = shared().table;
    u8* const rings = shared().pool + params.activation_bytes;
    const u32 warp = __shfl_sync(~0U, threadIdx.x / kWarpThreads, 0);
    Worker::init(params, rings, warp);
    // The kernel before this one has waited for whatever wrote x.
    if (warp < kMaxFusedTokens) load_x(params);
    if (Shares::is_claimer()) shares.init();
    table.choosers[threadIdx.x] = 0;
    __syncthreads();
    ptx::wait_for_predecessor();
    if (Shares::is_claimer()) shares.claim_own(*params.claims);
    typename Spec::Routing routing;
    make_groups(routing, params, table);
    if (!shares.has_own()) return ptx::finish_copies();

    u32 count = 0;
    if (warp < kMaxFusedTokens) {
      const bool seen = threadIdx.x == kLooker && Shares::all_have_started(*params.claims);
      if (warp < params.routing.given.tokens)
        routing.weigh(params.routing, table, warp, threadIdx.x % kWarpThreads);
      __syncwarp();
      count = consume(params, {params, rings, warp / quant::kPanelTiles}, seen);
    } else {
      count = produce(params, {params, rings, warp - kMaxFusedTokens});
    }
    const Runs down(params, params.down, table);
#pragma unroll 1
    for (u32 i = 0; i < count; ++i) combine(params, down, shares[i]);
  }

 private:
  static constexpr u32 kLooker = kFusedConsumers - 1;

  // Both return how many shares the block has.
  __device__ __forceinline__ static u32 produce(const FusedParams& params, Worker worker) {
    Shares& shares = shared().shares;
    const bool leads = threadIdx.x % kWarpThreads == 0;
    const Runs first(params, params.first, shared().table);
    u32 count = 0;
#pragma unroll 1
    do {
      if (leads) worker.template load<typename Spec::First>(params.first, first, shares[count]);
      __syncwarp();
    } while (shares.take_another(*params.claims, ++count));
    const Runs down(params, params.down, shared().table);
#pragma unroll 1
    for (u32 i = 0; leads && i < count; ++i)
      worker.template load<typename Spec::Down>(params.down, down, shares[i]);
    __syncwarp();
    return count;
  }

  __device__ __forceinline__ static u32 consume(const FusedParams& params, Worker worker,
                                                bool seen) {
    Shares& shares = shared().shares;
    GroupTable& table = shared().table;
    const u32 activations = ptx::shared_address(shared().pool);
    place_slots<Spec::kWeightsOnInput>(params, table);
    ptx::finish_copies();
    ptx::sync_first_threads<kFusedConsumers>();
    // Announcing also lets the producers see the whole table.
    if (threadIdx.x == kLooker) shares.announce(*params.claims, seen);
    __syncwarp();

    const Runs first(params, params.first, table);
    u32 count = 0;
#pragma unroll 1
    do {
      worker.template multiply<typename Spec::First>(
          first, shares[count],
          [&](u32 row) {
            return activations +
                   table.row_tokens[row].index * activation_row_bytes(params.first.chunks.value());
          },
          [&](u32 row) { return Spec::kWeightsOnInput ? table.row_factors[row] : 1; });
    } while (shares.take_another(*params.claims, ++count));

    const Hidden<Spec> hidden = {params, table, first, shared().pool};
#pragma unroll 1
    for (u32 i = 0; Spec::kSharesActivation && i < count; ++i) hidden.publish(shares[i]);
    const Runs down(params, params.down, table);
#pragma unroll 1
    for (u32 i = 0; i < count; ++i) {
      const Runs::Rows rows = down.rows_of(shares[i]);
      hidden.fetch(rows);
      worker.template multiply<typename Spec::Down>(
          down, shares[i],
          [&](u32 row) {
            return activations +
                   (row - rows.first) * activation_row_bytes(params.down.chunks.value());
          },
          [](u32 /*row*/) { return 1.0F; });
    }
    return count;
  }

  __device__ static void load_x(const FusedParams& params) {
    constexpr u32 kChunkPieces = kTokenChunkBytes / 16;
    const Divisor& chunks = params.first.chunks;
#pragma unroll 1
    for (u32 i = threadIdx.x; i < params.routing.given.tokens * chunks.value() * kChunkPieces;
         i += kFusedConsumers) {
      const u32 token = chunks.divide(i / kChunkPieces);
      const u32 offset = (i - token * chunks.value() * kChunkPieces) * 16;
      const int bytes = max(0, min(16, static_cast<int>(params.hidden * 2 - offset)));
      ptx::copy_async_padded(
          ptx::shared_address(shared().pool) + token * activation_row_bytes(chunks.value()) +
              offset,
          params.x + u64{token} * params.x_stride_bytes + (bytes > 0 ? offset : 0), bytes);
    }
  }

  /// Writes a share of the tokens' weighted sums. Neighbouring lanes share the slots of four
  /// outputs. The producers come first, since they are free first.
  __device__ static void combine(const FusedParams& params, const Runs& down, u32 share) {
    const SelectParams& given = params.routing.given;
    const GroupTable& table = shared().table;
    const u32 shift = given.token_slots <= 4 ? 2 : (given.token_slots <= 8 ? 3 : 4);
    const u32 sharers = 1U << shift;
    const u32 sharer = threadIdx.x & (sharers - 1);
#pragma unroll 1
    for (u32 i = (threadIdx.x + kFusedThreads - kFusedConsumers) % kFusedThreads;
         i < round_up(params.block_outputs << shift, kWarpThreads); i += kFusedThreads) {
      const u32 four = share * params.block_outputs + (i >> shift);
      const u32 token = params.token_outputs.divide(four);
      const u32 column = (four - token * params.token_outputs.value()) * 4;
      const bool wanted = i >> shift < params.block_outputs && token < given.tokens;
      float totals[4] = {};
#pragma unroll 1
      for (u32 choice = sharer; wanted && choice < given.token_slots; choice += sharers) {
        const u32 slot = token * given.token_slots + choice;
        const int expert = table.ids[slot];
        if (expert < 0) continue;
        const float weight = table.weights[slot];
        float sums[4][1];
        if (expert < params.experts) {
          const IndexPair place = table.slot_rows[slot];
          down.sum(place.group, place.index, column / quant::kPanelRows, column % quant::kPanelRows,
                   sums);
        } else {
          const uint2 pairs = *reinterpret_cast<const uint2*>(
              params.shared_results + token * params.shared_stride + column);
          const float2 low = Spec::Down::Half::unpack(pairs.x);
          const float2 high = Spec::Down::Half::unpack(pairs.y);
          sums[0][0] = low.x, sums[1][0] = low.y, sums[2][0] = high.x, sums[3][0] = high.y;
        }
#pragma unroll
        for (int j = 0; j < 4; ++j) totals[j] = fmaf(weight, sums[j][0], totals[j]);
      }
#pragma unroll
      for (u32 distance = 1; distance < 16; distance *= 2) {
        if (distance >= sharers) break;
#pragma unroll
        for (float& total : totals) total += __shfl_xor_sync(~0U, total, distance);
      }
      const float own = sharer < 2 ? (sharer == 0 ? totals[0] : totals[1])
                                   : (sharer == 2 ? totals[2] : totals[3]);
      if (wanted && sharer < 4 && column + sharer < params.hidden) {
        params.out[token * params.out_stride + column + sharer] =
            static_cast<u16>(Spec::Output::pack(own, 0));
      }
    }
  }
};

}  // namespace turnout::kernels
