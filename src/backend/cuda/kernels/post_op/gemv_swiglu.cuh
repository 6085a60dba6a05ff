// A GEMV with SwiGLU, for weights whose pairs of tiles would load the SMs unevenly. One block of a
// cluster takes the gate's tiles and the other the up's, so work is dealt as finely as in `linear`.
#pragma once

#include "backend/cuda/kernels/gemv/gemv.cuh"
#include "backend/cuda/kernels/ptx/cluster.cuh"

namespace turnout::kernels {

/// A cluster has at most half the items that a block has room for. The up's results land in the
/// partial sums of the other half.
template <class Spec>
__device__ __forceinline__ void gemv_swiglu(const GemmParams& params) {
  using Kernel = Gemv<Spec>;
  constexpr int kTokens = Spec::kTiling.tokens;
  constexpr int kItemValues = kTokens * quant::kTileRows;
  auto& partials = Kernel::shared().partials;
  float* const ups = partials[Kernel::kThreads / kWarpThreads + Kernel::kMostItems / 2][0][0];
  ptx::Barrier& arrived = Kernel::shared().arrived;

  const u32 tiles = params.row_blocks * quant::kPanelTiles / 2;
  const u32 first = params.items.first(ptx::cluster_index());
  const u32 count = params.items.count(ptx::cluster_index());
  const u32 values = count * kItemValues;
  const bool is_up = ptx::cluster_rank() == 1;
  if (threadIdx.x == 0 && !is_up) {
    arrived.init(1);
    arrived.arrive_expecting(values * sizeof(float));
    ptx::publish_barriers();
  }
  ptx::meet_cluster();
  if (params.borrowed_weights) ptx::wait_for_predecessor();
  Kernel::multiply(params, Items{first + (is_up ? tiles : 0), static_cast<u32>(params.tokens)},
                   count);

#pragma unroll 1
  for (u32 i = threadIdx.x; i / kWarpThreads * kWarpThreads < values; i += Kernel::kThreads) {
    const u32 index = min(i / kItemValues, count - 1);
    const int token = i / quant::kTileRows % kTokens;
    const int row = i % quant::kTileRows;
    const float own = Kernel::result(index, Kernel::shared().items[index], token, 0, row, 0);
    if (is_up) {
      const float four[] = {own, __shfl_xor_sync(~0U, own, 1), __shfl_xor_sync(~0U, own, 2),
                            __shfl_xor_sync(~0U, own, 3)};
      if (i % 4 == 0 && i < values)
        ptx::send_to_rank(reinterpret_cast<float4*>(ups + i), 0, four, arrived);
    } else {
      const float gate = silu(own);
      ptx::await_ranks(arrived);
      if (i < values && token < params.tokens)
        Kernel::store(params.targets[0], token, (first + index) * quant::kTileRows + row,
                      gate * ups[i]);
    }
  }
}

}  // namespace turnout::kernels
