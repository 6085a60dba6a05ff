// From router logits to each token's experts and weights.
#pragma once

#include "base/integers.hpp"
#include "kernels/moe/params.cuh"
#include "kernels/ptx/barrier.cuh"

namespace turnout::kernels {

/// An integer that orders as the float does, since the warp-wide reduction takes only integers.
/// It is never 0, and NaN comes highest, so that it reaches the output.
__device__ __forceinline__ u32 order_key(float value) {
  const u32 bits = __float_as_uint(value);
  return bits >> 31 != 0 ? ~bits : bits | 0x80000000U;
}

__device__ __forceinline__ float from_order_key(u32 key) {
  return __uint_as_float(key >> 31 != 0 ? key & 0x7fffffffU : ~key);
}

__device__ __forceinline__ float warp_sum(float value) {
#pragma unroll
  for (int distance = 16; distance > 0; distance /= 2)
    value += __shfl_xor_sync(~0U, value, distance);
  return value;
}

/// One warp serves one token, with its logits in registers.
template <int kMaxExperts>
__device__ __forceinline__ void select_for_token(const SelectParams& params, int token, int lane) {
  constexpr int kPerLane = kMaxExperts / 32;
  const float* row = params.logits + token * params.logits_stride;
  float logits[kPerLane] = {};  // Adding to zero also makes -0 and NaN canonical.
  for (int part = 0; part < params.parts; ++part, row += params.experts) {
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      if (i * 32 + lane < params.experts) logits[i] += row[i * 32 + lane];
    }
  }
  u32 keys[kPerLane];
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) {
    keys[i] = i * 32 + lane < params.experts ? order_key(logits[i]) : 0;
  }

  u32 chosen_key = 0;  // Lane j keeps choice j.
  u32 chosen_id = 0;
  for (int choice = 0; choice < params.top_k; ++choice) {
    u32 lane_key = 0;
    u32 lane_id = 0;
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      if (keys[i] > lane_key) lane_key = keys[i], lane_id = i * 32 + lane;
    }
    const u32 key = __reduce_max_sync(~0U, lane_key);
    const u32 id = __reduce_min_sync(~0U, lane_key == key ? lane_id : ~0U);
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      if (id == i * 32 + lane) keys[i] = 0;
    }
    if (lane == choice) chosen_key = key, chosen_id = id;
  }

  const float largest = from_order_key(__shfl_sync(~0U, chosen_key, 0));
  const auto exponential = [&](u32 key) {
    return key == 0 ? 0 : expf(from_order_key(key) - largest);
  };
  const float chosen = exponential(chosen_key);
  float total = chosen;
  if (!params.renormalize) {
#pragma unroll
    for (const u32 key : keys) total += exponential(key);
  }
  total = warp_sum(total);
  if (lane < params.top_k) {
    params.ids[token * params.top_k + lane] = static_cast<int>(chosen_id);
    params.weights[token * params.top_k + lane] = chosen / total;
  }
}

template <int kMaxExperts>
__device__ __forceinline__ void select_experts(const SelectParams& params) {
  const int warps = blockDim.x / 32;
  for (int token = blockIdx.x * warps + threadIdx.x / 32; token < params.tokens;
       token += gridDim.x * warps) {
    select_for_token<kMaxExperts>(params, token, threadIdx.x % 32);
  }
}

}  // namespace turnout::kernels
