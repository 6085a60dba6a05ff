// Quantizes activations to E4M3, with a scale for each row, and moves rows into sorted order as it
// does. Within a step, columns take the order of the 8-bit operands.
#pragma once

#include "backend/cuda/kernels/ptx/barrier.cuh"
#include "backend/cuda/kernels/ptx/fp8.cuh"
#include "backend/cuda/kernels/ptx/half.cuh"
#include "backend/cuda/kernels/ptx/shared.cuh"
#include "backend/cuda/kernels/quantize/params.cuh"
#include "base/integers.hpp"
#include "quant/minifloat.hpp"

namespace turnout::kernels {

/// Calls `visit(row, source, live)` for each row, by the `kRowWarps` warps that share it. All
/// threads take the same turns, so that they can meet at the block's barrier.
template <int kRowWarps, class Visit>
__device__ __forceinline__ void for_each_row(const QuantizeParams& params, const Visit& visit) {
  constexpr int kRowThreads = kRowWarps * kWarpThreads;
  constexpr int kBlockRows = kQuantizeThreads / kRowThreads;
  const SortedSlots& sorted = params.sorted;
  ptx::wait_for_predecessor();
  const int rows = sorted.row_count != nullptr ? *sorted.row_count : params.rows;
#pragma unroll 1
  for (int first = blockIdx.x * kBlockRows; first < rows; first += gridDim.x * kBlockRows) {
    const int own = first + threadIdx.x / kRowThreads;
    const int row = min(own, rows - 1);
    const int source = sorted.sources != nullptr ? sorted.sources[row] : row;
    visit(row, params.x + source * params.x_stride_bytes, own < rows);
  }
}

__device__ __forceinline__ float as_bfloat16(float value) {
  return __uint_as_float(ptx::BFloat16::pack(0, value));
}

__device__ __forceinline__ void put_scale(const QuantizeParams& params, int row, float scale) {
  const float* factors = params.sorted.factors;
  params.out.scales[row * params.out.scale_stride] =
      factors != nullptr ? as_bfloat16(scale * factors[row]) : scale;
}

/// For rows that another rank has quantized.
template <int kRowWarps>
__device__ __forceinline__ void gather_records(const QuantizeParams& params) {
  constexpr int kRowThreads = kRowWarps * kWarpThreads;
  for_each_row<kRowWarps>(params, [&](int row, const u8* record, bool live) {
    if (!live) return;
    const int thread = threadIdx.x % kRowThreads;
    auto* out = reinterpret_cast<uint4*>(params.out.codes + row * params.out.stride);
#pragma unroll 4
    for (int piece = thread; piece < params.out.width / 16; piece += kRowThreads)
      out[piece] = __ldcg(reinterpret_cast<const uint4*>(record) + piece);
    if (thread == 0)
      put_scale(params, row, __ldcg(reinterpret_cast<const float*>(record + params.out.width)));
  });
}

/// Each thread keeps its first `kHeld` steps of a row in registers, and reads any others twice.
template <class Half, int kRowWarps, int kHeld>
class RowQuantizer {
 public:
  __device__ static void run(const QuantizeParams& params) {
    for_each_row<kRowWarps>(
        params, [&](int row, const u8* x, bool live) { quantize(params, row, x, live); });
  }

 private:
  static constexpr int kRowThreads = kRowWarps * kWarpThreads;

  struct Step {
    uint4 low;
    uint4 high;
  };

  __device__ static Step load(const QuantizeParams& params, const u8* row, int step) {
    if (step >= params.steps) return {};
    const uint4* place = reinterpret_cast<const uint4*>(row) + 2 * step;
    return {place[0], place[1]};
  }

  /// Bits order as magnitudes do, with NaN highest.
  __device__ static u32 larger(u32 magnitudes, const Step& step) {
    const u32 pairs[] = {step.low.x,  step.low.y,  step.low.z,  step.low.w,
                         step.high.x, step.high.y, step.high.z, step.high.w};
#pragma unroll
    for (const u32 pair : pairs) magnitudes = __vmaxu2(magnitudes, pair & 0x7fff7fffU);
    return magnitudes;
  }

  __device__ static float largest_in_row(u32 magnitudes) {
    u32 largest = __reduce_max_sync(~0U, max(magnitudes >> 16, magnitudes & 0xffffU));
    if constexpr (kRowWarps > 1) {
      auto& warps = ptx::shared_memory<u32[kQuantizeThreads / kWarpThreads]>();
      __syncthreads();
      if (threadIdx.x % kWarpThreads == 0) warps[threadIdx.x / kWarpThreads] = largest;
      __syncthreads();
#pragma unroll
      for (int i = 0; i < kRowWarps; ++i)
        largest = max(largest, warps[threadIdx.x / kRowThreads * kRowWarps + i]);
    }
    return Half::unpack(largest).x;
  }

  __device__ static uint4 codes_of(const Step& step, float factor) {
    const auto word = [&](u32 low, u32 high) {
      const float2 first = Half::unpack(low);
      const float2 second = Half::unpack(high);
      return ptx::to_e4m3(float2{first.x * factor, first.y * factor},
                          float2{second.x * factor, second.y * factor});
    };
    return {word(step.low.x, step.high.x), word(step.low.y, step.high.y),
            word(step.low.z, step.high.z), word(step.low.w, step.high.w)};
  }

  __device__ static void quantize(const QuantizeParams& params, int row, const u8* x, bool live) {
    const int thread = threadIdx.x % kRowThreads;
    Step held[kHeld];
#pragma unroll
    for (int i = 0; i < kHeld; ++i) held[i] = load(params, x, i * kRowThreads + thread);
    u32 magnitudes = 0;
#pragma unroll
    for (const Step& step : held) magnitudes = larger(magnitudes, step);
    for (int step = kHeld * kRowThreads + thread; step < params.steps; step += kRowThreads)
      magnitudes = larger(magnitudes, load(params, x, step));

    // The floor keeps the factor finite. NaN and infinity spoil this row, and no other.
    const float largest = largest_in_row(magnitudes);
    const float scale =
        as_bfloat16(__fdiv_rn(largest < 0x1p-117F ? 0x1p-117F : largest, quant::kMaxE4M3));
    const float factor = __fdiv_rn(1, scale);
    uint4 codes[kHeld];
#pragma unroll
    for (int i = 0; i < kHeld; ++i) codes[i] = codes_of(held[i], factor);

    const int padded_steps = params.out.width / quant::kStepColumns;
    for (int slot = 0; live && slot < params.token_slots; ++slot) {
      const int place =
          params.positions != nullptr ? params.positions[row * params.token_slots + slot] : row;
      if (place < 0) continue;
      auto* out = reinterpret_cast<uint4*>(params.out.codes + place * params.out.stride);
#pragma unroll
      for (int i = 0; i < kHeld; ++i) {
        if (i * kRowThreads + thread < padded_steps) out[i * kRowThreads + thread] = codes[i];
      }
      for (int step = kHeld * kRowThreads + thread; step < padded_steps; step += kRowThreads)
        out[step] = codes_of(load(params, x, step), factor);
      if (thread == 0) put_scale(params, place, scale);
    }
  }
};

}  // namespace turnout::kernels
