// Runs a mixer: as a kernel of its own, or at the end of a GEMM whose tile holds every token.
#pragma once

#include "base/integers.hpp"
#include "format/mixers.hpp"
#include "kernels/gemm/epilogues.cuh"
#include "kernels/gemm/panel_map.cuh"
#include "kernels/mix/params.cuh"
#include "kernels/ptx/cluster.cuh"
#include "kernels/ptx/half.cuh"

namespace turnout::kernels {

template <class Half, int kRowsInFlight>
struct PairIo {
  using Element = u16;
  static constexpr int kWidth = kMixWidth;
  static constexpr int kBatch = kRowsInFlight;

  /// It reads past L1, since other blocks have just written the input.
  __device__ static format::Values<2> load(const u16* place, i64 step, int room) {
    const u32 pair = is_word(place, step, room)
                         ? __ldcg(reinterpret_cast<const u32*>(place))
                         : __ldcg(place) | (room > 1 ? u32{__ldcg(place + step)} << 16 : 0);
    const float2 values = Half::unpack(pair);
    return {{values.x, values.y}};
  }

  __device__ static void store(u16* place, i64 step, int room, const format::Values<2>& values) {
    const u32 pair = Half::pack(values.at[0], values.at[1]);
    if (is_word(place, step, room)) {
      *reinterpret_cast<u32*>(place) = pair;
    } else {
      place[0] = static_cast<u16>(pair);
      if (room > 1) place[step] = static_cast<u16>(pair >> 16);
    }
  }

  __device__ static float silu(float value) { return kernels::silu(value); }
  __device__ static float multiply_add(float a, float b, float c) { return fmaf(a, b, c); }

 private:
  __device__ static bool is_word(const u16* place, i64 step, int room) {
    return step == 1 && room > 1 && reinterpret_cast<u64>(place) % 4 == 0;
  }
};

template <template <class> class Mixer, class Half>
__device__ __forceinline__ void mix(const MixKernelParams& params) {
  const int run_blocks = ceil_div(params.mix.width, kMixThreads * kMixWidth);
  const int begin = blockIdx.x / run_blocks * params.run_tokens;
  const int column = (blockIdx.x % run_blocks * kMixThreads + threadIdx.x) * kMixWidth;
  ptx::wait_for_predecessor();
  if (column >= params.mix.width) return;
  Mixer<PairIo<Half, 8>>::apply(params.mix, begin,
                                begin + min(params.run_tokens, params.mix.tokens - begin), column);
}

/// For the math threads of a block or cluster that has just stored its results.
template <class Gemm>
__device__ __forceinline__ void mix_own_columns(const GemmParams& params, const Work& work) {
  static_assert(!Gemm::kTiling.staged);
  constexpr int kThreads = Gemm::kTiling.math_threads();
  constexpr int kStrips = Gemm::kTiling.panels() * format::kPanelRows / kMixWidth;
  static_assert(kThreads % kStrips == 0);
  if (PanelMap<Gemm>::target_of(params, work) != 0) return;
  if (ptx::cluster_size() == 1) {
    ptx::sync_first_threads<kThreads>();
  } else if constexpr (ptx::kHasClusters) {
    ptx::sync_cluster();
  }

  const int tokens = params.mix.tokens;
  const int run_tokens = ceil_div(tokens, kThreads / kStrips * ptx::cluster_size());
  const int begin = (ptx::cluster_rank() * kThreads + threadIdx.x) / kStrips * run_tokens;
  const int column = (work.row_block * kStrips + threadIdx.x % kStrips) * kMixWidth;
  if (begin < tokens && column < params.mix.width) {
    // Runs are short here, and registers few.
    using Mixer = typename Gemm::Epilogue::template Mixer<PairIo<typename Gemm::Half, 2>>;
    Mixer::apply(params.mix, begin, min(begin + run_tokens, tokens), column);
  }
  __syncwarp();
}

}  // namespace turnout::kernels
