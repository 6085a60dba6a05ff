#include "cpu/routing.hpp"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <span>

#include "cpu/tasks.hpp"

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

}  // namespace

void choose_experts(const format::PackedLayer& layer, const Rows& logits, const Rows& ids,
                    const Rows& weights) {
  const i64 experts = layer.experts();
  for_each_row(logits.count, experts * layer.top_k, [&](i64 token) {
    float* own = static_cast<float*>(logits.data) + token * logits.stride;
    for (int part = 1; part < layer.router_parts; ++part) {
      for (i64 expert = 0; expert < experts; ++expert) own[expert] += own[part * experts + expert];
    }
    const std::span best(static_cast<std::int32_t*>(ids.data) + token * layer.top_k, layer.top_k);
    select_best({own, own + experts}, best);
    softmax({own, own + experts}, best, layer.renormalize,
            static_cast<float*>(weights.data) + token * layer.top_k);
  });
}

}  // namespace turnout::cpu
