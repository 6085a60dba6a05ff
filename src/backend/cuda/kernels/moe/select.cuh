// From router logits to each token's experts and weights.
#pragma once

#include "backend/cuda/kernels/moe/params.cuh"
#include "backend/cuda/kernels/ptx/barrier.cuh"
#include "base/integers.hpp"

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

__device__ __forceinline__ float sigmoid(float value) { return 1 / (1 + expf(-value)); }

struct Best {
  u32 key;
  u32 id;
};

/// The warp's highest key among the ids [begin, end), which it then clears. Lane l has the ids l,
/// l + 32 and so on, and a tie goes to the lower one.
template <int kPerLane>
__device__ __forceinline__ Best take_best(u32 (&keys)[kPerLane], int lane, u32 begin = 0,
                                          u32 end = kPerLane * 32) {
  Best own = {0, 0};
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) {
    const u32 id = i * 32 + lane;
    if (keys[i] > own.key && (end - begin == kPerLane * 32 || id - begin < end - begin))
      own = {keys[i], id};
  }
  const u32 key = __reduce_max_sync(~0U, own.key);
  const u32 id = __reduce_min_sync(~0U, own.key == key ? own.id : ~0U);
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) {
    if (id == i * 32 + lane) keys[i] = 0;
  }
  return {key, id};
}

/// Clears the keys of all but the best groups, which rank by the sum of their two best scores.
template <int kPerLane>
__device__ __forceinline__ void keep_best_groups(const SelectParams& params, u32 (&keys)[kPerLane],
                                                 int lane) {
  const u32 size = params.experts / params.gating.groups;
  u32 group_keys[1] = {};  // Lane j keeps group j.
  for (int group = 0; group < params.gating.groups; ++group) {
    u32 left[kPerLane];
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) left[i] = keys[i];
    const u32 first = take_best(left, lane, group * size, (group + 1) * size).key;
    const u32 second = take_best(left, lane, group * size, (group + 1) * size).key;
    if (lane == group) group_keys[0] = order_key(from_order_key(first) + from_order_key(second));
  }
  u32 kept = 0;
  for (int i = 0; i < params.gating.top_groups; ++i) kept |= 1U << take_best(group_keys, lane).id;
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) {
    if (keys[i] != 0 && (kept >> (i * 32 + lane) / size & 1U) == 0) keys[i] = 0;
  }
}

__device__ __forceinline__ float logit_of(const SelectParams& params, int token, u32 id) {
  float sum = 0;
#pragma unroll 1
  for (int part = 0; part < params.parts; ++part) {
    sum += params.logits[token * params.logits_stride + part * params.part_logits + id];
  }
  return sum;
}

/// The weight of this lane's choice, or 0 if it has none. `others` are the keys that were not
/// chosen.
template <backend::Scoring kScoring, int kPerLane>
__device__ __forceinline__ float weigh(const SelectParams& params, int token, Best choice,
                                       const u32 (&others)[kPerLane]) {
  if constexpr (kScoring == backend::Scoring::SigmoidInput) {
    return sigmoid(from_order_key(choice.key));
  } else if constexpr (kScoring == backend::Scoring::SigmoidGroups) {
    const float score = choice.key == 0 ? 0 : sigmoid(logit_of(params, token, choice.id));
    const float total = warp_sum(score) + 1e-20F;
    return (params.gating.renormalize ? score / total : score) * params.gating.scale;
  } else {
    const float largest = from_order_key(__shfl_sync(~0U, choice.key, 0));
    const auto exponential = [&](u32 key) {
      return key == 0 ? 0 : expf(from_order_key(key) - largest);
    };
    const float chosen = exponential(choice.key);
    float total = chosen;
    if (!params.gating.renormalize) {
#pragma unroll
      for (const u32 key : others) total += exponential(key);
    }
    return chosen / warp_sum(total);
  }
}

/// One warp serves one token, with its logits in registers.
template <int kMaxExperts, backend::Scoring kScoring>
__device__ __forceinline__ void select_for_token(const SelectParams& params, int token, int lane) {
  constexpr int kPerLane = kMaxExperts / 32;
  constexpr bool kGroups = kScoring == backend::Scoring::SigmoidGroups;
  const float* row = params.logits + token * params.logits_stride;
  float logits[kPerLane] = {};  // Adding to zero also makes -0 and NaN canonical.
#pragma unroll 1
  for (int part = 0; part < params.parts; ++part, row += params.part_logits) {
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      if (i * 32 + lane < params.experts) logits[i] += row[i * 32 + lane];
    }
  }
  u32 keys[kPerLane] = {};
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) {
    if (i * 32 + lane >= params.experts) continue;
    keys[i] = order_key(kGroups ? sigmoid(logits[i]) + params.gating.selection_bias[i * 32 + lane]
                                : logits[i]);
  }
  if constexpr (kGroups) {
    if (params.gating.top_groups < params.gating.groups) keep_best_groups(params, keys, lane);
  }

  Best chosen = {0, 0};  // Lane j keeps choice j.
#pragma unroll 1
  for (int choice = 0; choice < params.top_k; ++choice) {
    const Best best = take_best(keys, lane);
    if (lane == choice) chosen = best;
  }
  const float weight = weigh<kScoring>(params, token, chosen, keys);
  const int first_slot = token * params.token_slots;
  if (lane < params.top_k) {
    params.ids[first_slot + lane] = static_cast<int>(chosen.id);
    params.weights[first_slot + lane] = weight;
  }
  if (lane == 0 && params.token_slots > params.top_k) {
    const bool gated = params.part_logits > params.experts;
    params.ids[first_slot + params.top_k] = params.experts;
    params.weights[first_slot + params.top_k] =
        gated ? sigmoid(logit_of(params, token, params.experts)) : 1;
  }
  if (params.gating.expert_scales != nullptr && lane < params.top_k) {
    // It reads them back: holding them would spill registers with the most experts.
    params.weights[first_slot + lane] *= params.gating.expert_scales[params.ids[first_slot + lane]];
  }
}

template <int kMaxExperts, backend::Scoring kScoring>
__device__ __forceinline__ void select_experts(const SelectParams& params) {
  const int warps = blockDim.x / 32;
#pragma unroll 1
  for (int token = blockIdx.x * warps + threadIdx.x / 32; token < params.tokens;
       token += gridDim.x * warps) {
    select_for_token<kMaxExperts, kScoring>(params, token, threadIdx.x % 32);
  }
}

}  // namespace turnout::kernels
