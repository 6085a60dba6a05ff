// The GEMV: the GEMM's decoders and epilogues, for so little work that a kernel's start and end
// take as long as its weights do.
//
// Work is dealt in items of 16 weight rows, which is fine enough to fill the card without splitting
// K between blocks. A block lays its items' chunks end to end, and each warp takes an equal run of
// them, through a ring of its own. So there are no roles, and no barriers to set up. A hundred
// dependent instructions take half a microsecond, so whatever can be is done while weights arrive.
#pragma once

#include "backend/cuda/kernels/gemm/decoders.cuh"
#include "backend/cuda/kernels/gemm/epilogues.cuh"
#include "backend/cuda/kernels/gemv/stages.cuh"
#include "backend/cuda/kernels/ptx/shared.cuh"
#include "base/integers.hpp"

namespace turnout::kernels {

/// `Spec` names the parts: kTiling, kEncoding, Half, Output, Decoder and Epilogue.
template <class Spec>
class Gemv {
  using Stage = kernels::Stage<Spec>;
  using Epilogue = typename Spec::Epilogue;
  static constexpr int kRows = Stage::kRows;
  static constexpr int kInputs = Stage::kInputs;
  static constexpr int kWarps = gemv_warps(Spec::kTiling);
  static constexpr int kStages = Spec::kTiling.stages;
  static constexpr int kStageBytes = gemv_stage_bytes(Spec::kTiling, Spec::kEncoding);
  using Accumulators = float[Stage::kPieces][Stage::kFragments * 4];

 public:
  static constexpr int kThreads = kWarps * kWarpThreads;
  static constexpr int kMostItems = Spec::kTiling.items;
  static_assert(kMostItems <= kWarpThreads);

  struct Shared {
    u8 stages[kWarps][kStages][kStageBytes];
    /// Warp w's part of item i is number w + i.
    float partials[kMostItems + kWarps][kRows][kInputs][quant::kTileRows];
    float row_scales[kMostItems][kInputs][quant::kTileRows];
    Item items[kMostItems];
    ptx::Barrier arrived;  ///< For a kernel whose blocks send each other sums.
  };
  static_assert(sizeof(Shared) == gemv_shared_bytes(Spec::kTiling, Spec::kEncoding));

  __device__ static Shared& shared() { return ptx::shared_memory<Shared>(); }

  /// Multiplies `count` items, as a whole block. The first stages' weights load before the PDL
  /// wait, and their tokens' loads queue behind them.
  __device__ __forceinline__ static void multiply(const GemmParams& params, const Items& items,
                                                  u32 count) {
    // Copies end in order, so each further stage would delay the first multiply. With narrow codes
    // that delays the end too, so their second stage goes only as far as L2.
    constexpr bool kNarrow = Spec::kEncoding.code_bits() < 8;
    constexpr int kFirstStages = kStages > 2 && !kNarrow ? 2 : 1;
    const u32 steps = static_cast<u32>(params.chunks) / Stage::kChunks;
    const u32 run = ceil_div(count * steps, kWarps);
    const u32 warp = __shfl_sync(~0U, threadIdx.x / kWarpThreads, 0);
    u32 lane = threadIdx.x % kWarpThreads;
    ptx::pin(lane);
    const u32 first = warp * run;
    const int own = max(0, min(static_cast<int>(run), static_cast<int>(count * steps - first)));
    // A division would delay the first load. No block has more items than a warp has lanes.
    const u32 first_item = __popc(__ballot_sync(~0U, (lane + 1) * steps <= first));
    const u32 first_step = first - first_item * steps;
    const u32 ring = ptx::shared_address(shared().stages[warp]);

    StageLoader<Spec> loader(first_item, first_step, lane);
    StageLoader<Spec> ahead = loader;
#pragma unroll 1
    for (int i = 0; i < min(own, kFirstStages); ++i)
      ahead.template load<true, false>(params, items, steps, ring + i * kStageBytes);
    describe(params, items, count, steps, run);
    if (kNarrow && own > 1) ahead.prefetch(params, items, steps);
    loader.pin();
#pragma unroll 1
    for (int i = 0; i < kFirstStages; ++i) {
      if (i < own) {
        loader.prepare(params, items, steps);
        ptx::wait_for_predecessor();
        loader.template load<false, true>(params, items, steps, ring + i * kStageBytes);
      }
      ptx::commit_copies();
    }

    u32 part = warp + first_item;
    int item_end = min(static_cast<int>(steps - first_step), own);
    u32 stage = ring + kFirstStages * kStageBytes;
    Accumulators acc = {};
    // The first turns may only load.
#pragma unroll 1
    for (int step = kFirstStages + 1 - kStages; step < own; ++step) {
      __syncwarp();
      if (step + kStages - 1 < own) loader.template load<true, true>(params, items, steps, stage);
      ptx::commit_copies();
      stage = stage == ring + (kStages - 1) * kStageBytes ? ring : stage + kStageBytes;
      if (step < 0) continue;
      ptx::wait_for_copies<kStages - 1>();
      __syncwarp();
      Stage::multiply(stage, lane, acc);
      if (step + 1 == item_end) {
        put_partial(part++, lane, acc);
        item_end = min(item_end + static_cast<int>(steps), own);
      }
    }
    ptx::wait_for_predecessor();
    ptx::finish_copies();
    __syncthreads();
  }

  /// One weight row's product with an item's token, plus its bias.
  __device__ static float result(u32 index, const Item& item, int token, int input, int row,
                                 float bias) {
    const auto* parts = &shared().partials[item.first_part];
    float sum = parts[0][token][input][row];
#pragma unroll
    for (int i = 1; i < kWarps; ++i) sum += i <= item.more_parts ? parts[i][token][input][row] : 0;
    using Factors = AccumulatorFactors<typename Spec::Decoder>;
    return fmaf(sum * Factors::kOnAccumulators,
                shared().row_scales[index][input][row] * Factors::kOnScales, bias);
  }

  /// Applies the epilogue to each item's tokens.
  __device__ static void write(const GemmParams& params, const Items& items, u32 count) {
#pragma unroll 1
    for (u32 i = threadIdx.x; i < count * kRows * quant::kTileRows; i += kThreads) {
      const int row = i % quant::kTileRows;
      const int token = i / quant::kTileRows % kRows;
      const u32 index = i / (kRows * quant::kTileRows);
      const Item item = shared().items[index];
      const PanelMap<Spec> map = item.template panels<Spec>(params);
      const GemmTarget& target = map.target(0);
      const int column = map.first_column(0) + item.first_row() + row;
      if (token >= items.tokens || column < 0 || column >= target.out_width) continue;
      float sums[kInputs];
#pragma unroll
      for (int input = 0; input < kInputs; ++input) {
        sums[input] = result(index, item, token, input, row,
                             bias_at<Epilogue>(params, target, 0, input, column));
      }
      store(target, token, column, Epilogue::apply(params, sums));
    }
  }

  __device__ static void store(const GemmTarget& target, int row, int column, float value) {
    const i64 offset = row * target.out_stride + column;
    if constexpr (Epilogue::kFloat32) {
      static_cast<float*>(target.out)[offset] = value;
    } else {
      u16* const place = static_cast<u16*>(target.out) + offset;
      if constexpr (Epilogue::kAdds && TURNOUT_SM90) {
        // L2 adds only pairs, and a single value would take a loop of compare-and-swaps. Adding -0
        // leaves the neighbour as it is.
        const int odd = column % 2;
        if (reinterpret_cast<u64>(place - odd) % 4 == 0 && (column | 1) < target.out_width) {
          return deliver<Spec>(reinterpret_cast<u32*>(place - odd),
                               pack_results<Spec>(odd ? -0.0F : value, odd ? value : -0.0F));
        }
      }
      deliver<Spec>(place, static_cast<u16>(pack_results<Spec>(value, 0)));
    }
  }

 private:
  /// Fills in the table of items, and starts their row scales and biases on their way.
  __device__ static void describe(const GemmParams& params, const Items& items, u32 count,
                                  u32 steps, u32 run) {
    constexpr u32 kCopies = kInputs * 4;
#pragma unroll 1
    for (u32 i = threadIdx.x; i < count * kCopies; i += kThreads) {
      const u32 index = i / kCopies;
      Item item = items[index];
      const PanelMap<Spec> map = item.template panels<Spec>(params);
      ptx::copy_async(ptx::shared_address(shared().row_scales) + i * 16,
                      map.target(0).row_scales +
                          u64{map.weight_panel(i / 4 % kInputs)} * quant::kPanelRows +
                          item.first_row() + i % 4 * 4);
      if (Epilogue::kTakesBias && params.bias.data != nullptr) {
        const int width = map.target(0).out_width;
        const int column = min(static_cast<int>(map.first_column(0) + item.first_row()), width - 1);
        ptx::prefetch_line_to_l2(params.bias.place(i / 4 % kInputs * width + column));
      }
      const u32 first_warp = index * steps / run;
      item.first_part = static_cast<u16>(first_warp + index);
      item.more_parts = static_cast<u16>(((index + 1) * steps - 1) / run - first_warp);
      if (i % kCopies == 0) shared().items[index] = item;
    }
  }

  /// A lane has two neighbouring rows of two neighbouring tokens in each fragment. It clears them.
  __device__ static void put_partial(u32 part, u32 lane, Accumulators& acc) {
#pragma unroll
    for (int i = 0; i < 2 * kInputs * Stage::kFragments; ++i) {
      const int input = i / 2 % kInputs;
      const int fragment = i / (2 * kInputs);
      const int own = fragment * 4 + i % 2;
      const u32 token = fragment * kFragmentTokens + lane % 4 * 2 + i % 2;
      float2 rows = {};
#pragma unroll
      for (int piece = input; piece < Stage::kPieces; piece += kInputs) {
        rows = {rows.x + acc[piece][own], rows.y + acc[piece][own + 2]};
        acc[piece][own] = acc[piece][own + 2] = 0;
      }
      if (token < kRows)
        *reinterpret_cast<float2*>(&shared().partials[part][token][input][lane / 4 * 2]) = rows;
    }
  }
};

/// Calls `run(first, count)` for this block's items, at most `most` at a time.
template <class Run>
__device__ __forceinline__ void for_own_share(const EvenShares& shares, int most, const Run& run) {
  u32 first = shares.first(blockIdx.x);
#pragma unroll 1
  for (int left = shares.count(blockIdx.x);; left -= most, first += most) {
    run(first, min(most, left));
    if (left <= most) break;
    __syncthreads();
  }
  // Under PDL, the next kernel relies on this one ending after the previous one.
  ptx::wait_for_predecessor();
}

template <class Spec>
__device__ __forceinline__ void dense_gemv(const GemmParams& params) {
  using Kernel = Gemv<Spec>;
  if (params.borrowed_weights) ptx::wait_for_predecessor();
  for_own_share(params.items, Kernel::kMostItems, [&](u32 first, u32 count) {
    const Items items = {first, static_cast<u32>(params.tokens)};
    Kernel::multiply(params, items, count);
    Kernel::write(params, items, count);
  });
}

}  // namespace turnout::kernels
