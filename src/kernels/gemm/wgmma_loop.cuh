// The main loop for many rows. Decoded weights go from registers into wgmma, and one batch of steps
// stays in flight while the next is decoded.
#pragma once

#include "base/integers.hpp"
#include "format/tiling.hpp"
#include "kernels/gemm/epilogues.cuh"
#include "kernels/gemm/ring.cuh"
#include "kernels/ptx/wgmma.cuh"

namespace turnout::kernels {

template <class Gemm>
class WgmmaLoop {
 public:
  __device__ WgmmaLoop(typename Gemm::Ring& ring, const Seat& seat) : ring_(ring), seat_(seat) {}

  /// Adds `chunks` chunks to the sums of the first `kHeight` tokens.
  template <int kHeight>
  __device__ void run(int chunks, typename Gemm::Sums& sums) {
    const int first = seat_.k_group * kGroupChunks;
    int held = -1;  // The stage that the batch in flight may still be reading.
    pin<kHeight>(sums);
    for (int left = chunks - first; left > 0; left -= kStageChunks, cursor_.advance()) {
      ring_.full[cursor_.stage].wait(cursor_.lap_parity);
#pragma unroll
      for (int i = 0; i < kGroupChunks; ++i) {
        if (i > 0 && i >= left) break;
        multiply<kHeight>(first + i, sums, i == 0 ? held : -1);
      }
      held = cursor_.stage;
    }
    ptx::wgmma_wait<0>();
    pin<kHeight>(sums);
    release(held);
  }

 private:
  static constexpr int kPanels = Gemm::kTiling.group_panels;
  static constexpr int kGroupChunks = Gemm::kTiling.group_chunks;
  static constexpr int kStageChunks = Gemm::kTiling.stage_chunks();
  static constexpr int kBatchSteps = Gemm::kTiling.batch_steps;
  // Batches alternate between two sets of registers, so a chunk must have an even number of them.
  static_assert(format::kChunkSteps % (2 * kBatchSteps) == 0);

  template <int kHeight>
  __device__ void multiply(int chunk, typename Gemm::Sums& sums, int finished_stage) {
    typename Gemm::Decoder decoders[kPanels];
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      decoders[panel].load(ring_.weights[cursor_.stage][seat_.row_group * kPanels + panel][chunk],
                           seat_.tile, seat_.lane);
    }
    const u64 activations =
        ptx::swizzled_operand(ptx::shared_address(ring_.activations[cursor_.stage][chunk]));

#pragma unroll
    for (int batch = 0; batch < format::kChunkSteps; batch += kBatchSteps) {
      u32 a[kBatchSteps * kPanels][4];
#pragma unroll
      for (int i = 0; i < kBatchSteps * kPanels; ++i) {
        decoders[i % kPanels].decode(batch + i / kPanels, a[i]);
#pragma unroll
        for (u32& pair : a[i]) ptx::pin(pair);
      }
      ptx::wgmma_fence();
#pragma unroll
      for (int i = 0; i < kBatchSteps * kPanels; ++i) {
        // A step is 32 bytes along the row, and the descriptor counts in 16.
        ptx::wgmma<typename Gemm::Half, kHeight>(sums[i % kPanels], a[i],
                                                 activations + (batch + i / kPanels) * 2);
      }
      ptx::wgmma_commit();
      ptx::wgmma_wait<1>();
      if (batch == 0) release(finished_stage);
    }
  }

  __device__ void release(int stage) {
    if (stage >= 0 && seat_.lane == 0) ring_.empty[stage].arrive();
  }

  template <int kHeight>
  __device__ static void pin(typename Gemm::Sums& sums) {
#pragma unroll
    for (int i = 0; i < kPanels * kHeight / 2; ++i) ptx::pin(sums[i % kPanels][i / kPanels]);
  }

  typename Gemm::Ring& ring_;
  Seat seat_;
  Cursor<Gemm::kTiling.stages> cursor_;
};

}  // namespace turnout::kernels
