// Rounds a whole matrix to E4M3 ahead of a GEMM, which would otherwise do so for each tile of
// tokens. The result is a packed FP8 weight with a scale for each row.
#pragma once

#include "backend/cuda/kernels/gemm/decoders.cuh"
#include "backend/cuda/kernels/gemm/operands.cuh"
#include "backend/cuda/kernels/ptx/barrier.cuh"
#include "backend/cuda/kernels/ptx/copy.cuh"
#include "backend/cuda/kernels/ptx/shared.cuh"
#include "backend/cuda/kernels/quantize/params.cuh"
#include "base/integers.hpp"

namespace turnout::kernels {

/// A block is a warpgroup, and takes a run of chunks.
template <quant::Encoding kEncoding>
__device__ __forceinline__ void predecode(const PredecodeParams& params) {
  using Decoder = PackedDecoder<ptx::Float16, kEncoding>;
  using Narrow = Narrowing<Decoder, false, false>;
  constexpr int kChunkBytes = kEncoding.chunk_bytes();
  struct alignas(16) Chunks {
    u8 bytes[kPredecodedChunks * kChunkBytes];
  };
  const u32 shared = ptx::shared_address(ptx::shared_memory<Chunks>().bytes);
  const i64 first = i64{blockIdx.x} * kPredecodedChunks;
  const int chunks = static_cast<int>(min(i64{kPredecodedChunks}, params.chunks - first));
  ptx::wait_for_predecessor();
  for (int offset = threadIdx.x * 16; offset < chunks * kChunkBytes; offset += kGroupThreads * 16)
    ptx::copy_async(shared + offset, params.weight + first * kChunkBytes + offset);
  for (i64 row = i64{blockIdx.x} * kGroupThreads + threadIdx.x; row < params.rows;
       row += i64{gridDim.x} * kGroupThreads) {
    params.out_scales[row] = params.row_scales[row] * Narrow::kAccumulatorScale;
  }
  ptx::finish_copies();
  __syncthreads();

  const int tile = threadIdx.x / kWarpThreads;
  const int lane = threadIdx.x % kWarpThreads;
  const int row = tile * quant::kTileRows + lane / 4 * 2;
#pragma unroll 2
  for (int chunk = 0; chunk < chunks; ++chunk) {
    const u32 start = shared + chunk * kChunkBytes;
    Decoder decoder;
    decoder.load(start + Decoder::lane_offset(tile, lane), start + kEncoding.scale_offset(row, 0),
                 start + kEncoding.zero_offset(row, 0));
#pragma unroll
    for (int step = 0; step < quant::kChunkSteps; step += 2) {
      u32 a[4];
      Narrow::decode(decoder, step, a);
      // In a packed word, the two rows take turns.
      *reinterpret_cast<uint4*>(
          params.out + (first + chunk) * kPredecoded.chunk_bytes() +
          quant::word_offset(kPredecoded.element, {tile, lane, step, 0, 0})) = {
          __byte_perm(a[0], a[1], 0x5140), __byte_perm(a[0], a[1], 0x7362),
          __byte_perm(a[2], a[3], 0x5140), __byte_perm(a[2], a[3], 0x7362)};
    }
  }
}

}  // namespace turnout::kernels
