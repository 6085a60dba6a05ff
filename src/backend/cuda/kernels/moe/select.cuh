// From router logits to each token's experts and weights.
#pragma once

#include "backend/cuda/kernels/moe/params.cuh"
#include "backend/cuda/kernels/moe/shortlist.cuh"
#include "backend/cuda/kernels/ptx/barrier.cuh"
#include "base/integers.hpp"

namespace turnout::kernels {

/// An integer that orders as the float does, since the warp-wide reduction takes only integers.
/// It is never 0, and NaN comes highest, so that it reaches the output.
__device__ __forceinline__ u32 order_key(float value) {
  const u32 bits = __float_as_uint(value);
  return bits ^ (static_cast<u32>(static_cast<int>(bits) >> 31) | 0x80000000U);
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
  if (kPerLane <= 8 && size == 32) {
    // A group is then one key of each lane, and the groups' reductions overlap.
#pragma unroll
    for (int group = 0; group < kPerLane; ++group) {
      u32 own[] = {keys[group]};
      const u32 first = take_best(own, lane).key;
      const u32 second = __reduce_max_sync(~0U, own[0]);
      if (lane == group && first != 0)
        group_keys[0] = order_key(from_order_key(first) + from_order_key(second));
    }
  }
  for (int group = 0; (kPerLane > 8 || size != 32) && group < params.gating.groups; ++group) {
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
    const u32 group = size == 32 ? i : (i * 32 + lane) / size;
    if (keys[i] != 0 && (kept >> group & 1U) == 0) keys[i] = 0;
  }
}

__device__ __forceinline__ float logit_of(const SelectParams& params, int token, u32 id) {
  float sum = 0;
#pragma unroll 1
  for (int part = 0; part < params.parts; ++part) {
    sum += __ldcg(params.logits + token * params.logits_stride + part * params.part_logits + id);
  }
  return sum;
}

/// The weight of this lane's choice, or 0 if it has none. `others` are the keys that were not
/// chosen.
template <backend::Scoring kScoring, int kPerLane>
__device__ __forceinline__ float weight_of(const SelectParams& params, int token, Best choice,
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
class Selection {
 public:
  __device__ __forceinline__ void score(const SelectParams& params, int token, int lane) {
    constexpr bool kGroups = kScoring == backend::Scoring::SigmoidGroups;
    const float* row = params.logits + token * params.logits_stride + lane;
    float logits[kPerLane] = {};  // Adding to zero also makes -0 and NaN canonical.
    int parts = params.parts;
#pragma unroll 1
    do {
#pragma unroll
      for (int i = 0; i < kPerLane; ++i) {
        // The compiler starts all of the first kind at once, which would spill with many.
        if (i * 32 + lane < params.experts)
          logits[i] += kPerLane <= 16 ? __ldcg(row + i * 32) : row[i * 32];
      }
      row += params.part_logits;
    } while (--parts > 0);
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      keys_[i] = 0;
      if (i * 32 + lane >= params.experts) continue;
      keys_[i] = order_key(
          kGroups ? sigmoid(logits[i]) + params.gating.selection_bias[i * 32 + lane] : logits[i]);
    }
    if constexpr (kGroups) {
      if (params.gating.top_groups < params.gating.groups) keep_best_groups(params, keys_, lane);
    }
  }

  /// Writes the token's `ids`, best first.
  __device__ __forceinline__ void choose(const SelectParams& params, int lane, int* ids) {
    chosen_ = {0, 0};
#pragma unroll 1
    for (int choice = 0; choice < params.top_k; ++choice) {
      const Best best = take_best(keys_, lane);
      if (lane == choice) chosen_ = best;
    }
    if (lane < params.top_k) ids[lane] = static_cast<int>(chosen_.id);
    add_shared(params, lane, ids);
  }

  /// The same ids, sooner. If it returns true, `recall` must come before `weigh`.
  __device__ __forceinline__ bool choose(const SelectParams& params, int lane, int* ids,
                                         Shortlist& list) {
    u32 id = 0;
    u32 rank = 0;
    if (!rank_best(keys_, params.top_k, lane, list, id, rank)) {
      choose(params, lane, ids);
      return false;
    }
    if (rank < params.top_k) {
      ids[rank] = static_cast<int>(id);
      list.lane_bests[rank] = list.entries[lane] >> 32;
    }
    add_shared(params, lane, ids);
    return true;
  }

  __device__ __forceinline__ void recall(const SelectParams& params, int lane, const int* ids,
                                         const Shortlist& list) {
    const auto choice = [&](int rank) {
      return Best{list.lane_bests[rank], static_cast<u32>(ids[rank])};
    };
    chosen_ = lane < params.top_k ? choice(lane) : Best{0, 0};
    if (kScoring != backend::Scoring::Softmax || params.gating.renormalize) return;
    const Best last = choice(params.top_k - 1);
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      if (keys_[i] > last.key || (keys_[i] == last.key && i * 32 + lane <= last.id)) keys_[i] = 0;
    }
  }

  __device__ __forceinline__ void weigh(const SelectParams& params, int token, int lane,
                                        const int* ids, float* weights) const {
    const float weight = weight_of<kScoring>(params, token, chosen_, keys_);
    const int first_slot = token * params.token_slots;
    if (lane < params.top_k) weights[first_slot + lane] = weight;
    if (lane == 0 && params.token_slots > params.top_k) {
      const bool gated = params.part_logits > params.experts;
      weights[first_slot + params.top_k] =
          gated ? sigmoid(logit_of(params, token, params.experts)) : 1;
    }
    if (params.gating.expert_scales != nullptr && lane < params.top_k) {
      // It reads them back: holding them would spill registers with the most experts.
      weights[first_slot + lane] *= params.gating.expert_scales[ids[first_slot + lane]];
    }
  }

 private:
  static constexpr int kPerLane = kMaxExperts / 32;

  __device__ static void add_shared(const SelectParams& params, int lane, int* ids) {
    if (lane == 0 && params.token_slots > params.top_k) ids[params.top_k] = params.experts;
  }

  u32 keys_[kPerLane];  ///< 0 once chosen.
  Best chosen_;         ///< Lane j keeps choice j.
};

template <int kMaxExperts, backend::Scoring kScoring>
__device__ __forceinline__ void select_for_token(const SelectParams& params, int token, int lane) {
  Selection<kMaxExperts, kScoring> selection;
  selection.score(params, token, lane);
  selection.choose(params, lane, params.ids + token * params.token_slots);
  selection.weigh(params, token, lane, params.ids, params.weights);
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
