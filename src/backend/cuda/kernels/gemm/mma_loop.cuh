// The main loop for few tokens: each consumer warp runs independently on mma.sync.
#pragma once

#include "backend/cuda/kernels/gemm/reader.cuh"
#include "backend/cuda/kernels/ptx/mma.cuh"
#include "backend/cuda/kernels/tiling.hpp"
#include "base/integers.hpp"

namespace turnout::kernels {

/// Adds a warp's tiles of one chunk, times `kTokens` tokens, to `acc(panel)`. This lane gives
/// ldmatrix the address of `token`.
template <class Half, int kTokens, class Decoder, int kPanels, class Accumulators>
__device__ __forceinline__ void multiply_chunk(const Decoder (&decoders)[kPanels], u32 activations,
                                               int token, int lane, const Accumulators& acc) {
  // One ldmatrix holds two steps of a fragment's tokens.
#pragma unroll
  for (int step = 0; step < quant::kChunkSteps; step += 2) {
    u32 a[2][kPanels][4];
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      decoders[panel].decode(step, a[0][panel]);
      decoders[panel].decode(step + 1, a[1][panel]);
    }
    const u32 lane_row = activations + swizzled_offset(token, step * 2 + lane / 8);
#pragma unroll
    for (int fragment = 0; fragment < kTokens / kFragmentTokens; ++fragment) {
      u32 b[4];
      ptx::load_matrices(b, lane_row + fragment * kSwizzleAlignment);
#pragma unroll
      for (int i = 0; i < 2 * kPanels; ++i) {
        ptx::mma<Half>(acc(i % kPanels) + fragment * 4, a[i / kPanels][i % kPanels],
                       &b[i / kPanels * 2]);
      }
    }
  }
}

template <class Gemm>
class MmaLoop {
 public:
  __device__ MmaLoop(typename Gemm::Ring& ring, const WarpCoord& coord)
      : reader_(ring, coord), coord_(coord) {}

  /// Adds `chunks` chunks to the accumulators of the first `kTokens` tokens.
  template <int kTokens>
  __device__ void run(int chunks, const typename Gemm::Operand& /*operand*/,
                      typename Gemm::Accumulators& acc) {
    const int first = coord_.k_group * kGroupChunks;
    for (int left = chunks - first; left > -first; left -= kStageChunks) {
      reader_.wait();
      if (left >= kGroupChunks) {
        // No branch between the chunks, so that one's loads overlap another's arithmetic.
#pragma unroll
        for (int i = 0; i < kGroupChunks; ++i) multiply<kTokens>(i, acc);
      } else if constexpr (kGroupChunks > 1) {
#pragma unroll 1
        for (int i = 0; i < left; ++i) multiply<kTokens>(i, acc);
      }
      reader_.release(reader_.advance());
    }
  }

 private:
  static constexpr int kPanels = Gemm::kTiling.group_panels;
  static constexpr int kGroupChunks = Gemm::kTiling.group_chunks;
  static constexpr int kStageChunks = Gemm::kTiling.stage_chunks();

  template <int kTokens>
  __device__ void multiply(int chunk, typename Gemm::Accumulators& acc) const {
    typename Gemm::Decoder decoders[kPanels];
    reader_.load(decoders, chunk);
    multiply_chunk<typename Gemm::Half, kTokens>(decoders, reader_.activations(chunk),
                                                 coord_.lane % 8, coord_.lane,
                                                 [&](int panel) { return acc[panel]; });
  }

  Reader<Gemm> reader_;
  WarpCoord coord_;
};

}  // namespace turnout::kernels
