// The sort, for a caller's ids that need an expert map or a slot for the shared expert.
#pragma once

#include "backend/cuda/kernels/moe/params.cuh"
#include "backend/cuda/kernels/moe/select.cuh"
#include "backend/cuda/kernels/moe/sort.cuh"
#include "backend/cuda/kernels/ptx/barrier.cuh"

namespace turnout::kernels {

template <bool kMapped, bool kShared>
struct GivenSlots {
  static constexpr int kInFlight = 12;
  static constexpr u64 kNoExpert = ~u64{0};

  const GivenSortParams& params;

  /// No load is behind a branch, so that a thread's loads overlap.
  __device__ u64 id(int slot) const {
    const SelectParams& given = params.given;
    const int token = kShared ? slot / given.token_slots : 0;
    const bool shared = kShared && slot - token * given.token_slots == given.top_k;
    u64 id = RoutedSlots{params.sort}.id(slot - token - (shared ? 1 : 0));
    if constexpr (kMapped) {
      const bool listed = id < params.global_experts;
      const u32 local = params.expert_map[listed ? id : 0];
      id = listed ? local : kNoExpert;
    }
    if (shared) return given.experts;
    return id < given.experts ? id : kNoExpert;
  }

  __device__ float weight(int slot) const {
    const SelectParams& given = params.given;
    const int token = kShared ? slot / given.token_slots : 0;
    if (!kShared || slot - token * given.token_slots < given.top_k)
      return params.sort.weights[slot - token];
    return given.logits != nullptr ? sigmoid(logit_of(given, token, given.part_logits - 1)) : 1;
  }

  /// With a shared expert it also writes every slot's weight, for the combine.
  __device__ void place(int slot, int position) const {
    const SortParams& sort = params.sort;
    if constexpr (!kShared) return RoutedSlots{sort}.place(slot, position);
    const SelectParams& given = params.given;
    const int token = slot / given.token_slots;
    const bool shared = slot - token * given.token_slots == given.top_k;
    const float weight = this->weight(slot);
    given.weights[slot] = weight;
    sort.positions[slot] = shared && position < 0 ? sort.spare_row + token : position;
    if (position < 0) return;
    sort.sorted.sources[position] = token;
    if (sort.factored_slots > 0) sort.sorted.factors[position] = shared ? 1 : weight;
  }
};

template <int kMaxSorted, bool kMapped, bool kShared>
__device__ __forceinline__ void sort_given(const GivenSortParams& params) {
  ptx::wait_for_predecessor();
  sort_slots<kMaxSorted>(params.sort, GivenSlots<kMapped, kShared>{params});
}

}  // namespace turnout::kernels
