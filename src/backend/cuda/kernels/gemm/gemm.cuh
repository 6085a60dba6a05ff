// The GEMM kernel: a main loop x a weight decoder x a row map x an epilogue.
//
// Weights are the tensor cores' A operand and tokens their narrow N. The kernel is persistent and
// warp-specialized: producer warps for weights and for activations fill a ring of stages, consumer
// warpgroups multiply, and optional epilogue store warps write the results.
#pragma once

#include "backend/cuda/kernels/gemm/decoders.cuh"
#include "backend/cuda/kernels/gemm/epilogues.cuh"
#include "backend/cuda/kernels/gemm/mma_loop.cuh"
#include "backend/cuda/kernels/gemm/operands.cuh"
#include "backend/cuda/kernels/gemm/params.cuh"
#include "backend/cuda/kernels/gemm/producers.cuh"
#include "backend/cuda/kernels/gemm/promotion.cuh"
#include "backend/cuda/kernels/gemm/ring.cuh"
#include "backend/cuda/kernels/gemm/row_maps.cuh"
#include "backend/cuda/kernels/gemm/split_k.cuh"
#include "backend/cuda/kernels/gemm/store_warps.cuh"
#include "backend/cuda/kernels/gemm/strided_weights.cuh"
#include "backend/cuda/kernels/gemm/wgmma_loop.cuh"
#include "backend/cuda/kernels/gemm/writer.cuh"
#include "backend/cuda/kernels/ptx/cluster.cuh"
#include "backend/cuda/kernels/ptx/pin.cuh"
#include "backend/cuda/kernels/ptx/shared.cuh"
#include "backend/cuda/kernels/tiling.hpp"
#include "base/integers.hpp"

namespace turnout::kernels {

/// `Spec` names the parts: kTiling, kEncoding, Half, Output, Decoder, WeightProducer, OperandOf,
/// RowMap and Epilogue.
template <class Spec, template <class> class MainLoop>
struct Gemm : Spec {
  using Spec::kEncoding;
  using Spec::kTiling;
  using Ring = kernels::Ring<kTiling, kEncoding>;
  using Operand = typename Spec::template OperandOf<Gemm>;
  /// Whether accumulators lack their tokens' scales. Consumers then stage them as bfloat16, and the
  /// store warps apply those scales and the epilogue.
  static constexpr bool kScaledTokens = kTiling.operand == kernels::Operand::Fp8;
  using Accumulators = float[kTiling.group_panels][kTiling.tokens / 2];
  static_assert(sizeof(Ring) == kTiling.shared_bytes(kEncoding));

  __device__ static void run(const GemmParams& params) {
    constexpr Tiling tiling = kTiling;
    Ring& ring = ptx::shared_memory<Ring>();
    set_up(params, ring);

    // The shuffle tells the compiler that the role is the same across a warp.
    const int warp = __shfl_sync(~0U, threadIdx.x / kWarpThreads, 0);
    const int lane = threadIdx.x % kWarpThreads;
    // A role waits for the previous kernel only once it needs what that may write: tiles,
    // activations, the output, or weights in the caller's memory.
    if constexpr (!Spec::RowMap::kKnownEarly) ptx::wait_for_predecessor();
    if (warp < kConsumerWarps) {
      take_registers<tiling.consumer_registers()>();
      const int group = warp / quant::kPanelTiles;
      consume(
          params, ring,
          {group / tiling.row_groups, group % tiling.row_groups, warp % quant::kPanelTiles, lane});
    } else {
      take_registers<tiling.producer_registers()>();
      produce(params, ring, warp - kConsumerWarps, lane);
    }
  }

 private:
  static constexpr int kConsumerWarps = kTiling.consumer_threads() / kWarpThreads;
  static constexpr int kFragments = kTiling.fragments();
  static constexpr int kGroupChunks = kTiling.group_chunks;
  static constexpr bool kFedByThreads = kTiling.feed == Feed::Threads;
  using WeightProducer = typename Spec::template WeightProducer<Gemm>;
  using TileScheduler = kernels::TileScheduler<typename Spec::RowMap, kTiling>;

  __device__ static void set_up_stage(Ring& ring, int stage) {
    ring.barriers[stage].full.init(
        WeightProducer::kArrivals +
        (kFedByThreads ? ThreadProducer<Gemm>::kArrivals : TmaProducer<Gemm>::kArrivals));
    ring.barriers[stage].empty.init(kTiling.consumer_threads());
  }

  __device__ static void set_up_epilogue(Ring& ring) {
    ring.staging_barriers.full.init(kTiling.consumer_threads());
    ring.staging_barriers.empty.init(StoreWarps<Gemm>::kThreads);
    ring.partials_arrived.init(1);
  }

  /// A warp takes its lanes' barriers one after another, so a warp for each stage starts 0.3 us
  /// sooner. With wide codes, though, that costs up to 1 us back to back.
  __device__ static void set_up(const GemmParams& params, Ring& ring) {
    if constexpr (kEncoding.code_bits() < 8) {
      if (threadIdx.x % kWarpThreads == 0) {
#pragma unroll 1
        for (int stage = threadIdx.x / kWarpThreads; stage < Ring::kStages;
             stage += kTiling.threads() / kWarpThreads) {
          set_up_stage(ring, stage);
        }
        if (threadIdx.x == kTiling.threads() - kWarpThreads) {
          if constexpr (!kFedByThreads) ptx::prefetch_tensor_map(params.x_map);
          set_up_epilogue(ring);
          if constexpr (ptx::kHasClusters) ptx::publish_barriers();
        }
        ptx::fence_async_proxy();
      }
    } else if (threadIdx.x < Ring::kStages) {
      set_up_stage(ring, threadIdx.x);
      if (threadIdx.x == 0) {
        set_up_epilogue(ring);
        if constexpr (!kFedByThreads) ptx::prefetch_tensor_map(params.x_map);
      }
      if constexpr (ptx::kHasClusters) ptx::publish_barriers();
      ptx::fence_async_proxy();
    }
    __syncthreads();
  }

  template <int kRegisters>
  __device__ static void take_registers() {
    if constexpr (kTiling.hands_over_registers()) {
      ptx::set_registers<kTiling.launch_registers(), kRegisters>();
    }
  }

  __device__ static ChunkRange chunk_range(const GemmParams& params) {
    const int first = ptx::cluster_rank() * params.rank_chunks;
    return {first, max(0, min(params.rank_chunks, params.chunks - first))};
  }

  /// The producers and the store warps. `warp` counts from the first warp after the consumers.
  __device__ static void produce(const GemmParams& params, Ring& ring, int warp, int lane) {
    const auto take = [&](auto role) {
      for (TileScheduler scheduler(params); scheduler.open();) {
        const WorkTile work = scheduler.work();
        scheduler.advance();
        role.run(params, work, chunk_range(params));
      }
    };
    if (warp == 0) {
      if (lane < WeightProducer::kArrivals) take(WeightProducer(ring, lane));
    } else if constexpr (kFedByThreads) {
      take(ThreadProducer<Gemm>(ring, (warp - 1) * kWarpThreads + lane));
    } else if (warp == 1) {
      if (lane == 0) take(TmaProducer<Gemm>(ring));
    } else if constexpr (kTiling.staged) {
      take(StoreWarps<Gemm>(ring, (warp - 2) * kWarpThreads + lane));
    }
    if constexpr (kFedByThreads) ptx::finish_copies();
  }

  __device__ static void consume(const GemmParams& params, Ring& ring, const WarpCoord& coord) {
    MainLoop<Gemm> loop(ring, coord);
    u32 stored_parity = 1;
    if (Spec::RowMap::kMayBeFirst && params.borrowed_weights) ptx::wait_for_predecessor();
    if constexpr (kTiling.staged) ptx::wait_for_predecessor();
    Accumulators acc = {};  // A loop that takes turns overwrites them, and never clears them.
    for (TileScheduler scheduler(params); scheduler.open();) {
      WorkTile work = scheduler.work();
      if constexpr (kTiling.staged) work = loop.next_work(ring);
      const Writer<Gemm> writer(params, work, coord);
      Operand operand(params, work, coord);
      const int tokens = __shfl_sync(~0U, work.tile.tokens, 0);
      if constexpr (!kTiling.staged) ptx::wait_for_predecessor();
      if constexpr (!kScaledTokens) clear(acc);
      // With store warps, K is neither empty nor split.
      if (const int chunks = chunk_range(params).count;
          kTiling.staged || chunks > coord.k_group * kGroupChunks) {
        with_smallest_tile<kTiling.tokens>(tokens, [&]<int kTokens>() {
          if constexpr (kScaledTokens) {
            run_segments<kTokens>(loop, chunks, operand, ring, stored_parity, coord, acc);
          } else {
            loop.template run<kTokens>(chunks, operand, acc);
          }
        });
      }
      if constexpr (kTiling.staged) {
        scheduler.skip();
      } else {
        scheduler.advance();  // Only now, because the main loop has no registers to spare.
      }

      const auto fragments = [&](const auto& write) {
#pragma unroll
        for (int fragment = 0; fragment < kFragments; ++fragment) {
          if (fragment % 4 == 0 && fragment * kFragmentTokens >= tokens) break;
          write(fragment, [&](int panel) { return &acc[panel][fragment * 4]; });
        }
      };
      if constexpr (kTiling.staged) {
        ring.staging_barriers.empty.wait(stored_parity);
        stored_parity ^= 1;
        writer.stage_all(ring, fragments);
        ring.staging_barriers.full.arrive();
      } else if (kTiling.k_groups > 1 || ptx::cluster_size() > 1) {
        reduce_and_write<Gemm>(ring, acc, tokens, coord, writer);
      } else {
        writer.write_all(fragments);
      }
    }
    // A block without work waits too: under PDL, the next kernel relies on this one ending after
    // the previous one.
    ptx::wait_for_predecessor();
  }

  /// Calls `run` for the smallest tile N that holds the tile.
  template <int kTokens, class Run>
  __device__ static void with_smallest_tile(int tokens, const Run& run) {
    if constexpr (constexpr int kSmaller = kTiling.tile_below(kTokens); kSmaller > 0) {
      if (tokens <= kSmaller) return with_smallest_tile<kSmaller>(tokens, run);
    }
    run.template operator()<kTokens>();
  }

  template <int kTokens>
  __device__ static void run_segments(MainLoop<Gemm>& loop, int chunks, Operand& operand,
                                      Ring& ring, u32 stored_parity, const WarpCoord& coord,
                                      Accumulators& acc) {
    const SegmentSums<Gemm, kTokens> sums(ring, coord);
#pragma unroll 1
    for (int left = chunks;; left -= kSegmentChunks) {
      loop.template run_in_turns<kTokens>(min(left, kSegmentChunks), operand, acc);
      if (left <= kSegmentChunks) break;
      ring.staging_barriers.empty.wait(stored_parity);
      sums.add(acc, left == chunks);
    }
    if (chunks > kSegmentChunks) sums.add_to(acc);
  }

  /// Without the pins, the compiler would clear them twice. With store warps it does not, and pins
  /// make the main loop slower.
  __device__ static void clear(Accumulators& acc) {
#pragma unroll
    for (auto& panel : acc) {
#pragma unroll
      for (float& sum : panel) {
        sum = 0;
        if constexpr (!kTiling.staged) ptx::pin(sum);
      }
    }
  }
};

}  // namespace turnout::kernels
