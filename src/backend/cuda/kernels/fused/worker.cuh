// A worker of a fused layer: a producer warp streams its runs of weights through a ring, and a
// warpgroup multiplies them by activations that stay in shared memory.
#pragma once

#include "backend/cuda/kernels/fused/runs.cuh"
#include "backend/cuda/kernels/gemm/decoders.cuh"
#include "backend/cuda/kernels/gemm/epilogues.cuh"
#include "backend/cuda/kernels/gemm/mma_loop.cuh"
#include "backend/cuda/kernels/ptx/copy.cuh"
#include "backend/cuda/kernels/ptx/pin.cuh"

namespace turnout::kernels {

/// Either side's place in its ring. A `Product` has a Half, a kEncoding, a Decoder and kBias.
template <int kWeightBytes>
class Worker {
 public:
  static constexpr u32 kStageBytes = fused_stage_bytes(kWeightBytes);

  /// `rings` has each worker's stages in turn.
  __device__ Worker(const FusedParams& params, u8* rings, u32 index)
      : params_(params),
        index_(index),
        first_(ptx::shared_address(rings) + index * params.stages * kStageBytes),
        end_(first_ + params.stages * kStageBytes) {
    // Otherwise, ptxas works them out again for each stage.
    ptx::pin(first_);
    ptx::pin(end_);
    stage_ = first_;
  }

  /// For a whole block. A warp would take its lanes' barriers one after another.
  __device__ static void init(const FusedParams& params, u8* rings, u32 warp) {
#pragma unroll 1
    for (u32 i = warp; i < kWorkers * params.stages; i += kFusedThreads / kWarpThreads) {
      if (threadIdx.x % kWarpThreads != 0) continue;
      u8* const stage = rings + i * kStageBytes;
      reinterpret_cast<ptx::Barrier*>(stage + kFull)->init(1);
      reinterpret_cast<ptx::Barrier*>(stage + kEmpty)->init(kGroupThreads);
      ptx::fence_async_proxy();
    }
  }

  /// For one thread. A piece's last stage also has its row scales and its bias.
  template <class Product>
  __device__ void load(const FusedProduct& product, const Runs& runs, u32 share) {
    constexpr u32 kChunkBytes = Product::kEncoding.chunk_bytes();
    constexpr int kChunks = kWeightBytes / kChunkBytes;
    constexpr u32 kPanelFloats = sizeof(StageTail::bias);
    runs.for_each_piece(share * kWorkers + index_, [&](const Piece& piece) {
      const u32 panel = piece.group.expert * product.panels.value() + piece.panel;
      const bool shared = piece.group.expert == params_.routing.given.experts;
      const u64 stored = shared ? piece.panel : panel;
      const u8* chunks = (shared ? product.weights[1] : product.weights[0]) +
                         (stored * product.chunks.value() + piece.first_chunk) * kChunkBytes;
#pragma unroll 1
      for (int left = piece.chunks; left > 0; left -= kChunks, chunks += kChunks * kChunkBytes) {
        const bool last = left <= kChunks;
        const u32 bytes = min(left, kChunks) * kChunkBytes;
        ptx::Barrier::wait_at(stage_ + kEmpty, lap_parity_ ^ 1);
        // More in flight would only queue, unfairly, and the consumers' polls behind it.
        const int behind = stage_ - params_.stages_in_flight * kStageBytes;
        const bool wraps = behind < static_cast<int>(first_);
        ptx::Barrier::wait_at(behind + (wraps ? end_ - first_ : 0) + kFull, lap_parity_ ^ wraps);
        ptx::Barrier& full = ptx::Barrier::at(stage_ + kFull);
        full.arrive_expecting(bytes + (last ? (Product::kBias ? 2 : 1) * kPanelFloats : 0));
        ptx::copy_bulk<true>(stage_, chunks, bytes, full);
        if (last) {
          const float* const scales = shared ? product.row_scales[1] : product.row_scales[0];
          ptx::copy_bulk<true>(stage_ + kScales, scales + stored * quant::kPanelRows, kPanelFloats,
                               full);
          if constexpr (Product::kBias) {
            ptx::copy_bulk<true>(stage_ + kBias, product.bias + u64{panel} * quant::kPanelRows,
                                 kPanelFloats, full);
          }
        }
        advance();
      }
    });
  }

  /// For the warpgroup. `input(sorted_row)` is the shared address of a row's activations, and
  /// `factor(sorted_row)` multiplies them.
  template <class Product, class Input, class Factor>
  __device__ void multiply(const Runs& runs, u32 share, const Input& input, const Factor& factor) {
    using Decoder = typename Product::Decoder;
    using Factors = AccumulatorFactors<Decoder>;
    constexpr quant::Encoding kEncoding = Product::kEncoding;
    constexpr u32 kChunkBytes = kEncoding.chunk_bytes();
    constexpr int kChunks = kWeightBytes / kChunkBytes;
    u32 lane = threadIdx.x % kWarpThreads;
    ptx::pin(lane);
    const u32 tile = threadIdx.x / kWarpThreads % quant::kPanelTiles;
    u32 row = tile * quant::kTileRows + lane / 4 * 2;
    ptx::pin(row);
    u32 codes = Decoder::lane_offset(tile, lane);
    u32 scales = kEncoding.scale_offset(row, 0);
    const u32 zeros = kEncoding.zero_offset(row, 0);
    ptx::pin(codes);
    ptx::pin(scales);
    const u32 worker = share * kWorkers + index_;
    runs.for_each_piece(worker, [&](const Piece& piece) {
      const Group group = piece.group;
      u32 activations = input(group.first_row + min(lane % kFragmentTokens, group.tokens - 1U)) +
                        piece.first_chunk * kTokenChunkBytes;
      float acc[4] = {};
      const auto add_chunk = [&](int chunk) {
        const u32 weights = stage_ + chunk * kChunkBytes;
        Decoder decoders[1];
        decoders[0].load(weights + codes, weights + scales, weights + zeros);
        multiply_chunk<typename Product::Half, kFragmentTokens>(
            decoders, activations + chunk * kTokenChunkBytes, 0, lane, [&](int) { return acc; });
      };
#pragma unroll 1
      for (int left = piece.chunks;; left -= kChunks) {
        ptx::Barrier::wait_at(stage_ + kFull, lap_parity_);
        if (left >= kChunks) {
#pragma unroll
          for (int chunk = 0; chunk < kChunks; ++chunk) add_chunk(chunk);
        } else if constexpr (kChunks > 1) {
#pragma unroll 1
          for (int chunk = 0; chunk < left; ++chunk) add_chunk(chunk);
        }
        if (left <= kChunks) break;
        activations += kChunks * kTokenChunkBytes;
        release();
      }
      u32 row_scales[2];
      u32 bias[2] = {};
      ptx::load_shared<2>(row_scales, stage_ + kScales + row * 4);
      if (Product::kBias && piece.first_chunk == 0)
        ptx::load_shared<2>(bias, stage_ + kBias + row * 4);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const u32 token = lane % 4 * 2 + i;
        const float on_sums =
            factor(group.first_row + min(token, group.tokens - 1U)) * Factors::kOnAccumulators;
        const auto part = [&](int odd) {
          return fmaf(acc[2 * odd + i] * on_sums,
                      __uint_as_float(row_scales[odd]) * Factors::kOnScales,
                      __uint_as_float(bias[odd]));
        };
        runs.put(worker, piece, token, row, {part(0), part(1)});
      }
      // Not before the scales are used: an arrival can overtake a load from shared memory.
      release();
    });
  }

 private:
  static constexpr u32 kScales = kWeightBytes;
  static constexpr u32 kBias = kScales + sizeof(StageTail::row_scales);
  static constexpr u32 kFull = kBias + sizeof(StageTail::bias);
  static constexpr u32 kEmpty = kFull + sizeof(StageTail::full);

  __device__ void release() {
    ptx::Barrier::arrive_at(stage_ + kEmpty);
    advance();
  }

  __device__ void advance() {
    stage_ += kStageBytes;
    if (stage_ != end_) return;
    stage_ = first_;
    lap_parity_ ^= 1;
  }

  const FusedParams& params_;
  u32 index_;
  u32 first_;
  u32 end_;
  u32 stage_;
  u32 lap_parity_ = 0;
};

}  // namespace turnout::kernels
