// The GEMM kernel: a main loop x a weight decoder x a row map x an epilogue.
//
// Weights are the tensor cores' A operand and tokens their narrow N. A block's warps have three
// roles around one ring of stages: math warpgroups, a weight loader and activation loaders.
#pragma once

#include "base/integers.hpp"
#include "format/tiling.hpp"
#include "kernels/gemm/decoders.cuh"
#include "kernels/gemm/epilogues.cuh"
#include "kernels/gemm/loaders.cuh"
#include "kernels/gemm/mma_loop.cuh"
#include "kernels/gemm/params.cuh"
#include "kernels/gemm/ring.cuh"
#include "kernels/gemm/row_maps.cuh"
#include "kernels/gemm/split_k.cuh"
#include "kernels/gemm/wgmma_loop.cuh"
#include "kernels/ptx/cluster.cuh"
#include "kernels/ptx/shared.cuh"

namespace turnout::kernels {

/// `Spec` names the parts: kTiling, kEncoding, Half, Decoder, RowMap and Epilogue.
template <class Spec, template <class> class MainLoop>
struct Gemm : Spec {
  using Spec::kEncoding;
  using Spec::kTiling;
  using Ring = kernels::Ring<kTiling, kEncoding>;
  using Sums = float[kTiling.group_panels][kTiling.tokens / 2];
  static_assert(sizeof(Ring) == kTiling.shared_bytes(kEncoding));

  __device__ static void run(const GemmParams& params) {
    constexpr format::Tiling tiling = kTiling;
    constexpr int kMathWarps = tiling.math_threads() / format::kWarpThreads;
    Ring& ring = ptx::shared_memory<Ring>();
    if (threadIdx.x < tiling.stages) {
      ring.full[threadIdx.x].init(WeightLoader<Gemm>::kArrivals +
                                  ActivationLoader<Gemm>::kArrivals);
      ring.empty[threadIdx.x].init(kMathWarps);
      ptx::fence_async_proxy();
    }
    __syncthreads();

    // The shuffle tells the compiler that the role is the same across a warp.
    const int warp = __shfl_sync(~0U, threadIdx.x / format::kWarpThreads, 0);
    const int lane = threadIdx.x % format::kWarpThreads;
    if (warp < kMathWarps) {
      take_registers<tiling.math_registers()>();
      const int group = warp / format::kPanelTiles;
      compute(
          params, ring,
          {group / tiling.row_groups, group % tiling.row_groups, warp % format::kPanelTiles, lane});
    } else {
      take_registers<tiling.loader_registers()>();
      if (warp > kMathWarps) {
        ptx::wait_for_predecessor();
        load(params,
             ActivationLoader<Gemm>(ring, (warp - kMathWarps - 1) * format::kWarpThreads + lane));
      } else if (lane < WeightLoader<Gemm>::kArrivals) {
        // A Weight is finished before any call can name it, so no running kernel is writing it.
        if constexpr (!Spec::RowMap::kKnownEarly) ptx::wait_for_predecessor();
        load(params, WeightLoader<Gemm>(ring, lane));
      }
    }
  }

 private:
  template <int kRegisters>
  __device__ static void take_registers() {
    if constexpr (kTiling.hands_over_registers()) {
      ptx::set_registers<kTiling.launch_registers(), kRegisters>();
    }
  }

  template <class Visit>
  __device__ static void for_each(const GemmParams& params, const Visit& visit) {
    const int first = ptx::cluster_rank() * params.rank_chunks;
    const ChunkRange range = {first, max(0, min(params.rank_chunks, params.chunks - first))};
    for_each_work<typename Spec::RowMap, kTiling.tokens>(
        params, ptx::cluster_index(), ptx::cluster_count(),
        [&](const Work& work) { visit(work, range); });
  }

  template <class Loader>
  __device__ static void load(const GemmParams& params, Loader loader) {
    for_each(params, [&](const Work& work, ChunkRange range) { loader.load(params, work, range); });
    ptx::finish_copies();
  }

  __device__ static void compute(const GemmParams& params, Ring& ring, const Seat& seat) {
    MainLoop<Gemm> loop(ring, seat);
    ptx::wait_for_predecessor();
    for_each(params, [&](const Work& work, ChunkRange range) {
      Writer<Gemm> writer(params, work, seat);
      Sums sums = {};
      const int tokens = __shfl_sync(~0U, work.tile.tokens, 0);
      run_lowest<kTiling.token_step>(loop, tokens, range.count, sums);
      if (kTiling.k_groups > 1 || ptx::cluster_size() > 1) {
        reduce_and_write<Gemm>(ring.partial_sums(), sums, tokens, seat, writer);
      } else {
        write(sums, tokens, writer);
      }
    });
  }

  /// Runs the main loop at the lowest height that holds the tile.
  template <int kHeight>
  __device__ static void run_lowest(MainLoop<Gemm>& loop, int tokens, int chunks, Sums& sums) {
    if constexpr (kHeight < kTiling.tokens) {
      if (tokens > kHeight)
        return run_lowest<kHeight + kTiling.token_step>(loop, tokens, chunks, sums);
    }
    loop.template run<kHeight>(chunks, sums);
  }

  __device__ static void write(const Sums& sums, int tokens, Writer<Gemm>& writer) {
    writer.write_all([&](const auto& write_fragment) {
#pragma unroll
      for (int fragment = 0; fragment < kTiling.fragments(); ++fragment) {
        if (fragment % 4 == 0 && fragment * format::kFragmentTokens >= tokens) break;
        write_fragment(fragment, [&](int panel) { return &sums[panel][fragment * 4]; });
      }
    });
  }
};

}  // namespace turnout::kernels
