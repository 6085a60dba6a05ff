// A fused layer's first kernel. It makes any logits, and clears what the second one's blocks
// exchange. It has no ring, so that those blocks fit beside it and start up meanwhile.
#pragma once

#include "backend/cuda/kernels/fused/params.cuh"
#include "backend/cuda/kernels/ptx/barrier.cuh"
#include "backend/cuda/kernels/ptx/copy.cuh"
#include "backend/cuda/kernels/ptx/half.cuh"
#include "backend/cuda/kernels/ptx/mma.cuh"

namespace turnout::kernels {

/// Four rows of the weight by `kPairs` pairs of tokens, since a router has too few tiles to fill
/// the card. One mma takes a whole chunk: its rows are those of each step in turn, and so are its
/// columns. Only the results where the two steps are the same count.
template <class Half, int kPairs>
__device__ __forceinline__ void logit_rows(const LogitsParams& params) {
  constexpr quant::Encoding kEncoding = {};
  constexpr u32 kWarps = kLogitThreads / kWarpThreads;
  constexpr int kInFlight = kPairs == 1 ? 8 : (kPairs == 2 ? 6 : 3);
  constexpr u32 kTurnColumns = kWarps * quant::kChunkColumns;
  constexpr u32 kTurnBytes = kWarps * kEncoding.chunk_bytes();
  struct Shared {
    alignas(16) float partials[2 * kMaxLogitPairs][kLogitRows][quant::kChunkSteps][kWarps];
  };
  static_assert(sizeof(Shared) == kLogitSharedBytes);
  const u32 warp = threadIdx.x / kWarpThreads;
  const u32 lane = threadIdx.x % kWarpThreads;
  const u32 step = lane / 8;
  const u32 odd = lane / 4 % 2;  // Which pair of rows it loads, and which token of a pair.
  const u32 token_block = params.row_blocks.divide(blockIdx.x);
  const u32 first_row = (blockIdx.x - token_block * params.row_blocks.value()) * kLogitRows;
  const u32 first_token = token_block * 2 * kPairs;
  const u8* weight =
      params.weight +
      ((first_row / quant::kPanelRows * params.chunks + warp) * kEncoding.chunk_bytes() +
       first_row / quant::kTileRows % quant::kPanelTiles * kEncoding.tile_code_bytes() +
       step * quant::kVectorBytes + (first_row % quant::kTileRows * 2 + lane % 8) * 16);
  const u32 column = warp * quant::kChunkColumns + step * quant::kStepColumns + lane % 4 * 2;
  const u32* x[kPairs];
#pragma unroll
  for (int pair = 0; pair < kPairs; ++pair) {
    const u32 token = min(first_token + 2 * pair + odd, params.tokens - 1);
    x[pair] =
        reinterpret_cast<const u32*>(params.x + u64{token} * params.x_stride_bytes) + column / 2;
  }
  if (params.borrowed_weight) ptx::wait_for_predecessor();
  const u32 row = first_row + threadIdx.x / quant::kChunkSteps % kLogitRows;
  const float scale = __ldcg(params.row_scales + row);
  const float bias = params.bias != nullptr ? __ldcg(params.bias + row) : 0;

  float acc[kPairs][4] = {};
  u32 done = 0;
#pragma unroll 1
  do {
    const int left = params.hidden - done - column;
    uint4 a[kInFlight] = {};
    u32 b[kInFlight][kPairs][2] = {};
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (left > i * int{kTurnColumns})
        a[i] = __ldcs(reinterpret_cast<const uint4*>(weight + i * kTurnBytes));
    }
    // Eight lanes load one line, so each can prefetch another's.
#pragma unroll 1
    for (int turn = kInFlight + lane % 8; done == 0 && turn * int{kTurnColumns} < left; turn += 8)
      ptx::prefetch_line_to_l2(weight + turn * kTurnBytes);
    ptx::wait_for_predecessor();
#pragma unroll
    for (int i = 0; i < kInFlight * kPairs * 2; ++i) {
      const int turn = i / (2 * kPairs);
      if (left > turn * int{kTurnColumns})
        b[turn][i / 2 % kPairs][i % 2] = x[i / 2 % kPairs][turn * kTurnColumns / 2 + i % 2 * 4];
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const auto own = [](u32 bits) { return ptx::convert<Half, ptx::BFloat16>(bits); };
      const u32 rows[] = {own(a[i].x), own(a[i].y), own(a[i].z), own(a[i].w)};
#pragma unroll
      for (int pair = 0; pair < kPairs; ++pair) ptx::mma<Half>(acc[pair], rows, b[i][pair]);
    }
    weight += kInFlight * kTurnBytes;
#pragma unroll
    for (const u32*& place : x) place += kInFlight * kTurnColumns / 2;
    done += kInFlight * kTurnColumns;
  } while (done < params.hidden);

  auto& partials = ptx::shared_memory<Shared>().partials;
  if (lane % 4 == step) {
#pragma unroll
    for (int i = 0; i < kPairs * 4; ++i)
      partials[i / 4 * 2 + i % 2][odd * 2 + i / 2 % 2][step][warp] = acc[i / 4][i % 4];
  }
  __syncthreads();
  const u32 token = threadIdx.x / (kLogitRows * quant::kChunkSteps);
  if (token >= 2 * kPairs) return;
  float sum = 0;
#pragma unroll
  for (const float partial : partials[token][row % kLogitRows][lane % quant::kChunkSteps])
    sum += partial;
  sum += __shfl_xor_sync(~0U, sum, 1);
  sum += __shfl_xor_sync(~0U, sum, 2);
  if (lane % quant::kChunkSteps == 0 && first_token + token < params.tokens && row < params.rows)
    params.logits[(first_token + token) * params.logits_stride + row] = fmaf(sum, scale, bias);
}

template <class Half, int kPairs>
__device__ __forceinline__ void logits_and_clear(const LogitsParams& params) {
  if (blockIdx.x < params.logit_blocks) return logit_rows<Half, kPairs>(params);
  ptx::wait_for_predecessor();
#pragma unroll 4
  for (u32 piece = (blockIdx.x - params.logit_blocks) * kLogitThreads + threadIdx.x;
       piece < params.cleared_pieces; piece += (gridDim.x - params.logit_blocks) * kLogitThreads) {
    static_cast<uint4*>(params.cleared)[piece] = {kUnwritten, kUnwritten, kUnwritten, kUnwritten};
  }
}

}  // namespace turnout::kernels
