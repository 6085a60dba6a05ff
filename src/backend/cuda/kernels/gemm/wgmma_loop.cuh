// The main loop for many tokens. Decoded weights go from registers into wgmma, and some batch of
// steps is in flight while the next is decoded: a warpgroup's own, or in 8 bits another's.
#pragma once

#include "backend/cuda/kernels/gemm/reader.cuh"
#include "backend/cuda/kernels/gemm/row_maps.cuh"
#include "backend/cuda/kernels/ptx/barrier.cuh"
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
      : reader_(ring, coord), first_chunk_(coord.k_group * kGroupChunks), group_(coord.row_group) {
    if (Gemm::kTiling.takes_turns() && group_ == kLastGroup) ptx::give_turn(0);
  }

  /// Adds `chunks` chunks to the accumulators of the first `kTokens` tokens. At least one of the
  /// chunks is this warpgroup's.
  template <int kTokens>
  __device__ void run(int chunks, typename Gemm::Operand& operand,
                      typename Gemm::Accumulators& acc) {
    // Batches alternate between two sets of registers, so a chunk must have an even number of them.
    static_assert(quant::kChunkSteps % (2 * kBatchSteps) == 0);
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
#pragma unroll
        for (int step = 0; step < quant::kChunkSteps; step += kBatchSteps) {
          Fragments a;
          decode(operand, &current, step, a);
          multiply<kTokens>(a, step, activations, true, acc);
          ptx::wgmma_wait<1>();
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
  }

  /// The same, but it overwrites the accumulators, and a batch is a whole stage. The warpgroups
  /// take turns at the tensor cores, so one decodes and rescales while another multiplies.
  template <int kTokens>
  __device__ void run_in_turns(int chunks, typename Gemm::Operand& operand,
                               typename Gemm::Accumulators& acc) {
    static_assert(kStageChunks * quant::kChunkColumns == quant::kBlockSize &&
                  kBatchSteps == kStageChunks * quant::kChunkSteps);
    Decoders decoders[kStageChunks];
    const auto fetch = [&] {
      wait();
      reader_.load(decoders[0].panels, 0);
      // Past K the activations are zero, so any weights of the matrix will do.
      reader_.load(decoders[1].panels, chunks > 1 ? 1 : 0);
    };
    fetch();
    Fragments a;
    decode(operand, decoders, 0, a);
    if constexpr (Gemm::Operand::kRescales) {
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel)
        operand.enter_block(decoders[0].panels[panel], panel);
    }
    bool adds = false;
#pragma unroll 1
    for (;;) {
      const u64 activations = ptx::swizzled_operand(reader_.activations(0));
      ptx::wait_for_turn(group_);
      multiply<kTokens>(a, 0, activations, adds, acc);
      ptx::give_turn(group_ == kLastGroup ? 0 : group_ + 1);
      adds = true;
      const u32 held = reader_.advance();
      if (chunks -= kStageChunks; chunks > 0) fetch();
      ptx::wgmma_wait<0>();
      pin<kTokens>(acc);
      pin_fragments(a);
      reader_.release(held);
      if (chunks <= 0) break;
      // At the top of the loop, ptxas would move part of this into the turn.
      decode(operand, decoders, 0, a);
      if constexpr (Gemm::Operand::kRescales) {
        rescale<kTokens>(
            acc, [&](int panel) { return operand.enter_block(decoders[0].panels[panel], panel); });
      }
    }
    if constexpr (Gemm::Operand::kRescales)
      rescale<kTokens>(acc, [&](int panel) { return operand.leave_block(panel); });
  }

  /// Waits for the next stage, and gives the work tile that starts there.
  __device__ WorkTile next_work(const typename Gemm::Ring& ring) const {
    reader_.wait();
    return ring.work(reader_.stage());
  }

 private:
  static constexpr int kPanels = Gemm::kTiling.group_panels;
  static constexpr int kGroupChunks = Gemm::kTiling.group_chunks;
  static constexpr int kStageChunks = Gemm::kTiling.stage_chunks();
  static constexpr int kBatchSteps = Gemm::kTiling.batch_steps;
  static constexpr int kOperandSteps = Gemm::kTiling.operand_steps();
  static constexpr int kProducts = kBatchSteps / kOperandSteps * kPanels;
  static constexpr int kLastGroup = Gemm::kTiling.row_groups - 1;

  /// The batch after which the next chunk is fetched. Small tiles fetch early: they have the
  /// registers for two chunks, and need the time. A large tile hides the wait and the loads behind
  /// its last two batches.
  static constexpr int kFetchStep = kBatchSteps > 1 ? 0 : quant::kChunkSteps - 2;

  using Fragments = u32[kProducts][4];

  struct Decoders {
    typename Gemm::Decoder panels[kPanels];
  };

  /// wgmma reads through the async proxy, which cp.async does not write through.
  __device__ void wait() const {
    reader_.wait();
    if constexpr (Gemm::kTiling.feed == Feed::Threads) ptx::fence_async_proxy();
  }

  /// One batch, from step `first` of the first of `chunks`.
  __device__ static void decode(const typename Gemm::Operand& operand, const Decoders* chunks,
                                int first, Fragments& a) {
#pragma unroll
    for (int i = 0; i < kProducts; ++i) {
      const int step = first + i / kPanels * kOperandSteps;
      operand.decode(chunks[step / quant::kChunkSteps].panels[i % kPanels], i % kPanels,
                     step % quant::kChunkSteps, a[i]);
#pragma unroll
      for (u32& pair : a[i]) ptx::pin(pair);
    }
  }

  /// Starts one batch.
  template <int kTokens>
  __device__ static void multiply(Fragments& a, int step, u64 activations, bool adds,
                                  typename Gemm::Accumulators& acc) {
    ptx::wgmma_fence();
#pragma unroll
    for (int i = 0; i < kProducts; ++i) {
      // An instruction takes 32 bytes along the row, and the descriptor counts in 16.
      ptx::wgmma<typename Gemm::Operand::Types, kTokens>(
          acc[i % kPanels], a[i], activations + (step / kOperandSteps + i / kPanels) * 2,
          adds || i >= kPanels);
    }
    ptx::wgmma_commit();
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

  __device__ static void pin_fragments(Fragments& a) {
#pragma unroll
    for (int i = 0; i < kProducts * 4; ++i) ptx::pin(a[i / 4][i % 4]);
  }

  template <int kTokens>
  __device__ static void pin(typename Gemm::Accumulators& acc) {
#pragma unroll
    for (int i = 0; i < kPanels * kTokens / 2; ++i) ptx::pin(acc[i % kPanels][i / kPanels]);
  }

  Reader<Gemm> reader_;
  int first_chunk_;
  int group_;
};

}  // namespace turnout::kernels
