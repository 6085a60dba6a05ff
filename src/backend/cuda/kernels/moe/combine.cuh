// Each token's weighted sum of its experts' rows, in the order of its slots.
#pragma once

#include "backend/cuda/kernels/moe/params.cuh"
#include "backend/cuda/kernels/ptx/barrier.cuh"
#include "backend/cuda/kernels/ptx/half.cuh"
#include "base/integers.hpp"

namespace turnout::kernels {

template <class Half, int kSlots>
__device__ __forceinline__ void combine_piece(const CombineParams& params, int token, int piece) {
  // The sort ran three kernels earlier, so its result is in L2 before the PDL wait.
  int positions[kSlots];
#pragma unroll
  for (int i = 0; i < kSlots; ++i) positions[i] = __ldcg(params.positions + token * kSlots + i);
  ptx::wait_for_predecessor();
  if (piece >= params.row_pieces) return;

  constexpr int kInFlight = kSlots < 10 ? kSlots : 10;
  float2 sums[kCombineColumns / 2] = {};
#pragma unroll
  for (int first = 0; first < kSlots; first += kInFlight) {
    uint4 rows[kInFlight] = {};
    float weights[kInFlight] = {};
#pragma unroll
    for (int i = 0; i < kInFlight && first + i < kSlots; ++i) {
      const i64 position = positions[first + i];
      if (position < 0) continue;
      // Each is read once, and should not push the rows that are still to come out of L2.
      rows[i] = __ldcs(reinterpret_cast<const uint4*>(params.rows) + position * params.row_pieces +
                       piece);
    }
#pragma unroll
    for (int i = 0; i < kInFlight && first + i < kSlots; ++i) {
      if (positions[first + i] < 0) continue;
      weights[i] =
          first + i < params.factored_slots ? 1 : params.weights[token * kSlots + first + i];
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const u32 pairs[] = {rows[i].x, rows[i].y, rows[i].z, rows[i].w};
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const float2 values = ptx::BFloat16::unpack(pairs[j]);
        sums[j] = {fmaf(weights[i], values.x, sums[j].x), fmaf(weights[i], values.y, sums[j].y)};
      }
    }
  }

  u32 pairs[4];
#pragma unroll
  for (int j = 0; j < 4; ++j) pairs[j] = Half::pack(sums[j].x, sums[j].y);
  u16* out = params.out + token * params.out_stride + piece * kCombineColumns;
  const int room = params.width - piece * kCombineColumns;
  if (room >= kCombineColumns && reinterpret_cast<u64>(out) % 16 == 0) {
    *reinterpret_cast<uint4*>(out) = {pairs[0], pairs[1], pairs[2], pairs[3]};
  } else {
#pragma unroll
    for (int i = 0; i < kCombineColumns; ++i) {
      if (i < room) out[i] = static_cast<u16>(pairs[i / 2] >> i % 2 * 16);
    }
  }
}

template <class Half, int kSlots, bool kCounted>
__device__ __forceinline__ void combine(const CombineParams& params) {
  const int token_blocks = ceil_div(params.row_pieces, kCombineThreads);
  const int first = blockIdx.x / token_blocks;
  const int piece = blockIdx.x % token_blocks * kCombineThreads + threadIdx.x;
  if constexpr (!kCounted) return combine_piece<Half, kSlots>(params, first, piece);
  ptx::wait_for_predecessor();
#pragma unroll 1
  for (int token = first; token < *params.counted_tokens; token += params.tokens)
    combine_piece<Half, kSlots>(params, token, piece);
}

}  // namespace turnout::kernels
