// How a fused layer's hidden activations get from the first product's parts to the shared memory of
// the blocks that need them. If those are few, each block activates what it needs. Otherwise
// (`kSharesActivation`) each activates an equal share for all, which takes one more exchange.
#pragma once

#include "backend/cuda/kernels/fused/runs.cuh"
#include "backend/cuda/kernels/gemm/epilogues.cuh"
#include "backend/cuda/kernels/ptx/barrier.cuh"

namespace turnout::kernels {

/// For a block's consumers.
template <class Spec>
struct Hidden {
  const FusedParams& params;
  const GroupTable& table;
  const Runs& first;
  u8* shared_rows;

  __device__ void publish(u32 share) const {
    const u32 total = table.row_count * params.down.chunks.value() * kChunkFours;
    const u32 each = params.blocks.divide(total + params.blocks.value() - 1);
#pragma unroll 1
    for (u32 four = share * each + threadIdx.x; four < min((share + 1) * each, total);
         four += kFusedConsumers) {
      const uint2 values = activate(four);
      ptx::store_relaxed(params.parts + (params.activated + four * 2), values.x, values.y);
    }
    __syncwarp();
  }

  /// Puts `rows` in the place of x, or of the rows before.
  __device__ void fetch(Runs::Rows rows) const {
    constexpr u32 kAtOnce = Spec::kSharesActivation ? 4 : 1;
    constexpr u32 kPieceFours = Spec::kSharesActivation ? 2 : 1;
    const u32 begin = rows.first * params.down.chunks.value() * kChunkFours;
    const u32 count = rows.count * params.down.chunks.value() * kChunkFours;
    u32 turn = 0;
#pragma unroll 1
    do {
      const auto four = [&](u32 i) {
        return turn + (i * kFusedConsumers + threadIdx.x) * kPieceFours;
      };
      uint4 pieces[kAtOnce] = {};
      if constexpr (Spec::kSharesActivation) {
#pragma unroll
        for (u32 i = 0; i < kAtOnce; ++i) pieces[i].x = four(i) < count ? kUnwritten : 0;
        await(params.parts, pieces,
              [&](u32 i) { return params.activated + (begin + four(i)) * 2; });
      } else if (four(0) < count) {
        const uint2 values = activate(begin + four(0));
        pieces[0] = {values.x, values.y, 0, 0};
      }
      __syncwarp();
      // Other workers may still be reading what it replaces.
      if (turn == 0) ptx::sync_first_threads<kFusedConsumers>();
#pragma unroll
      for (u32 i = 0; i < kAtOnce; ++i) {
        if (four(i) >= count) break;
        u8* const place =
            shared_rows + four(i) * 8 +
            params.down.chunks.divide(four(i) / kChunkFours) * activation_row_bytes(0);
        if constexpr (Spec::kSharesActivation) {
          *reinterpret_cast<uint4*>(place) = pieces[i];
        } else {
          *reinterpret_cast<uint2*>(place) = {pieces[i].x, pieces[i].y};
        }
      }
      turn += kAtOnce * kFusedConsumers * kPieceFours;
    } while (turn < count);
    __syncwarp();
    ptx::sync_first_threads<kFusedConsumers>();
  }

 private:
  static constexpr u32 kChunkFours = quant::kChunkColumns / 4;

  /// Four neighbouring values, counted through the sorted rows. A packed NaN is never `kUnwritten`.
  __device__ uint2 activate(u32 four) const {
    using Half = typename Spec::Down::Half;
    const u32 row = params.down.chunks.divide(four / kChunkFours);
    float sums[4][traits_of(Spec::kActivation).inputs];
    first.sum(table.row_tokens[row].group, row,
              four / kChunkFours - row * params.down.chunks.value(), four % kChunkFours * 4, sums);
    const auto value = [&](int at) {
      return backend::finish<Spec::kActivation, FastMath>(sums[at], params.clamp);
    };
    return {Half::pack(value(0), value(1)), Half::pack(value(2), value(3))};
  }
};

}  // namespace turnout::kernels
