// The main loop for many tokens. Decoded weights go from registers into wgmma, and one batch of
// steps stays in flight while the next is decoded.
#pragma once

#include "backend/cuda/kernels/gemm/reader.cuh"
#include "backend/cuda/kernels/ptx/copy.cuh"
#include "backend/cuda/kernels/ptx/pin.cuh"
#include "backend/cuda/kernels/ptx/wgmma.cuh"
#include "backend/cuda/kernels/tiling.hpp"
#include "base/integers.hpp"

namespace turnout::kernels {

template <class Gemm>
class WgmmaLoop {
 public:
  __device__ WgmmaLoop(typename Gemm::Ring& ring, const WarpCoord& coord)
      : reader_(ring, coord), first_chunk_(coord.k_group * kGroupChunks) {}

  /// Adds `chunks` chunks to the accumulators of the first `kTokens` tokens. At least one of the
  /// chunks is this warpgroup's.
  template <int kTokens>
  __device__ void run(int chunks, typename Gemm::Operand& operand,
                      typename Gemm::Accumulators& acc) {
    int left = chunks - first_chunk_;
    Decoders next;
    wait();
    reader_.load(next.panels, 0);
    u32 held = 0;  // The stage that the batch in flight may still be reading.
    pin<kTokens>(acc);
    do {
#pragma unroll
      for (int i = 0; i < kGroupChunks; ++i) {
        const Decoders current = next;
        const u64 activations = ptx::swizzled_operand(reader_.activations(i));
        const bool ends_stage = i + 1 == kGroupChunks;
        if constexpr (Gemm::Operand::kRescales) {
          if (i % kBlockChunks == 0) enter_block<kTokens>(operand, current, acc);
        }
#pragma unroll
        for (int step = 0; step < quant::kChunkSteps; step += kBatchSteps) {
          multiply<kTokens>(operand, current, step, activations, acc);
          if (i == 0 && step == 0 && held != 0) reader_.release(held);
          if (step != kFetchStep) continue;
          if (ends_stage) {
            held = reader_.advance();
            if (left > kStageChunks) wait();
          }
          if (!ends_stage || left > kStageChunks) reader_.load(next.panels, (i + 1) % kGroupChunks);
        }
        if (!ends_stage && left == i + 1) {
          held = reader_.advance();
          break;
        }
      }
      left -= kStageChunks;
    } while (left > 0);
    ptx::wgmma_wait<0>();
    pin<kTokens>(acc);
    reader_.release(held);
    if constexpr (Gemm::Operand::kRescales)
      rescale<kTokens>(acc, [&](int panel) { return operand.leave_block(panel); });
  }

 private:
  static constexpr int kPanels = Gemm::kTiling.group_panels;
  static constexpr int kGroupChunks = Gemm::kTiling.group_chunks;
  static constexpr int kStageChunks = Gemm::kTiling.stage_chunks();
  static constexpr int kBatchSteps = Gemm::kTiling.batch_steps;
  static constexpr int kOperandSteps = Gemm::kTiling.operand_steps();
  static constexpr int kBlockChunks = quant::kBlockSize / quant::kChunkColumns;
  // Batches alternate between two sets of registers, so a chunk must have an even number of them.
  static_assert(quant::kChunkSteps % (2 * kBatchSteps) == 0);

  /// The batch after which the next chunk is fetched. Small tiles fetch early: they have the
  /// registers for two chunks, and need the time. A large tile hides the wait and the loads behind
  /// its last two batches.
  static constexpr int kFetchStep = kBatchSteps > 1 ? 0 : quant::kChunkSteps - 2;

  struct Decoders {
    typename Gemm::Decoder panels[kPanels];
  };

  /// wgmma reads through the async proxy, which cp.async does not write through.
  __device__ void wait() const {
    reader_.wait();
    if constexpr (Gemm::kTiling.feed == Feed::Threads) ptx::fence_async_proxy();
  }

  /// Starts one batch, and waits for the one before it.
  template <int kTokens>
  __device__ static void multiply(const typename Gemm::Operand& operand, const Decoders& decoders,
                                  int step, u64 activations, typename Gemm::Accumulators& acc) {
    constexpr int kProducts = kBatchSteps / kOperandSteps * kPanels;
    u32 a[kProducts][4];
#pragma unroll
    for (int i = 0; i < kProducts; ++i) {
      operand.decode(decoders.panels[i % kPanels], i % kPanels, step + i / kPanels * kOperandSteps,
                     a[i]);
#pragma unroll
      for (u32& pair : a[i]) ptx::pin(pair);
    }
    ptx::wgmma_fence();
#pragma unroll
    for (int i = 0; i < kProducts; ++i) {
      // An instruction takes 32 bytes along the row, and the descriptor counts in 16.
      ptx::wgmma<typename Gemm::Operand::Types, kTokens>(
          acc[i % kPanels], a[i], activations + (step / kOperandSteps + i / kPanels) * 2);
    }
    ptx::wgmma_commit();
    ptx::wgmma_wait<1>();
  }

  /// The factors are worked out while the last block's wgmma still runs.
  template <int kTokens>
  __device__ static void enter_block(typename Gemm::Operand& operand, const Decoders& decoders,
                                     typename Gemm::Accumulators& acc) {
    float2 factors[kPanels];
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      factors[panel] = operand.enter_block(decoders.panels[panel], panel);
      ptx::pin(factors[panel].x);
      ptx::pin(factors[panel].y);
    }
    ptx::wgmma_wait<0>();
    rescale<kTokens>(acc, [&](int panel) { return factors[panel]; });
  }

  /// Multiplies each panel's even and odd rows by `factors(panel)`. No wgmma may be in flight.
  template <int kTokens, class Factors>
  __device__ static void rescale(typename Gemm::Accumulators& acc, const Factors& factors) {
    pin<kTokens>(acc);
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      const float2 rows = factors(panel);
#pragma unroll
      for (int i = 0; i < kTokens / 2; ++i) acc[panel][i] *= i % 4 < 2 ? rows.x : rows.y;
    }
    pin<kTokens>(acc);
  }

  template <int kTokens>
  __device__ static void pin(typename Gemm::Accumulators& acc) {
#pragma unroll
    for (int i = 0; i < kPanels * kTokens / 2; ++i) ptx::pin(acc[i % kPanels][i / kPanels]);
  }

  Reader<Gemm> reader_;
  int first_chunk_;
};

}  // namespace turnout::kernels
