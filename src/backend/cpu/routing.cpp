#include "backend/cpu/routing.hpp"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <limits>
#include <span>

#include "backend/cpu/tasks.hpp"

namespace turnout::cpu {
namespace {

bool outranks(float logit, float other) {
  return logit > other || (std::isnan(other) && !std::isnan(logit));
}

/// An insertion sort that keeps only the best. An expert never passes an equal one before it.
void select_best(std::span<const float> logits, std::span<std::int32_t> best) {
  for (std::size_t expert = 0; expert < logits.size(); ++expert) {
    std::size_t place = std::min(expert, best.size());
    for (; place > 0 && outranks(logits[expert], logits[best[place - 1]]); --place) {
      if (place < best.size()) best[place] = best[place - 1];
    }
    if (place < best.size()) best[place] = static_cast<std::int32_t>(expert);
  }
}

void softmax(std::span<const float> logits, std::span<const std::int32_t> best, bool renormalize,
             float* weights) {
  const float largest = logits[best.front()];
  double total = 0;
  if (renormalize) {
    for (const std::int32_t expert : best) total += std::exp(logits[expert] - largest);
  } else {
    for (const float logit : logits) total += std::exp(logit - largest);
  }
  for (const std::int32_t expert : best) {
    *weights++ = static_cast<float>(std::exp(logits[expert] - largest) / total);
  }
}

/// Sets the scores outside the best groups to minus infinity. A group ranks by its two best.
void keep_best_groups(std::span<float> scores, const backend::Gating& gating) {
  const std::size_t size = scores.size() / static_cast<std::size_t>(gating.groups);
  float sums[backend::kMaxGroups];
  for (int group = 0; group < gating.groups; ++group) {
    const std::span<const float> own = scores.subspan(group * size, size);
    std::int32_t two[2] = {};
    select_best(own, two);
    sums[group] = own[two[0]] + own[two[1]];
  }
  std::int32_t ranked[backend::kMaxGroups] = {};
  select_best({sums, sums + gating.groups}, {ranked, ranked + gating.groups});
  for (int place = gating.top_groups; place < gating.groups; ++place) {
    std::ranges::fill(scores.subspan(ranked[place] * size, size),
                      -std::numeric_limits<float>::infinity());
  }
}

void choose_in_groups(std::span<const float> logits, const backend::Gating& gating,
                      std::span<std::int32_t> best, float* weights) {
  float scores[backend::kMaxExperts];
  for (std::size_t i = 0; i < logits.size(); ++i)
    scores[i] = sigmoid(logits[i]) + gating.selection_bias[i];
  if (gating.top_groups < gating.groups) keep_best_groups({scores, logits.size()}, gating);
  select_best({scores, logits.size()}, best);
  float total = 1e-20F;
  for (const std::int32_t expert : best) total += sigmoid(logits[expert]);
  // NaN ranks lowest, so it would otherwise never reach the output.
  const bool spoiled = std::ranges::any_of(logits, [](float logit) { return std::isnan(logit); });
  const float factor = spoiled ? std::numeric_limits<float>::quiet_NaN()
                               : gating.scale / (gating.renormalize ? total : 1);
  for (const std::int32_t expert : best) *weights++ = sigmoid(logits[expert]) * factor;
}

void choose(std::span<const float> logits, const backend::Gating& gating,
            std::span<std::int32_t> best, float* weights) {
  if (gating.scoring == backend::Scoring::SigmoidGroups)
    return choose_in_groups(logits, gating, best, weights);
  select_best(logits, best);
  if (gating.scoring == backend::Scoring::Softmax)
    return softmax(logits, best, gating.renormalize, weights);
  for (const std::int32_t expert : best) *weights++ = sigmoid(logits[expert]);
}

}  // namespace

void choose_experts(const backend::PackedRouter& router, const Rows& logits, const Rows& ids,
                    const Rows& weights) {
  const i64 experts = router.experts;
  for_each_row(logits.count, experts * router.top_k, [&](i64 token) {
    const float* own = static_cast<const float*>(logits.data) + token * logits.stride;
    const std::span best(static_cast<std::int32_t*>(ids.data) + token * router.top_k, router.top_k);
    float* shares = static_cast<float*>(weights.data) + token * router.top_k;
    choose({own, own + experts}, router.gating, best, shares);
    if (const float* scales = router.gating.expert_scales) {
      for (const std::int32_t expert : best) *shares++ *= scales[expert];
    }
  });
}

}  // namespace turnout::cpu
