// How a layer chooses and activates its experts. Freestanding: NVRTC compiles this header too.
#pragma once

#include "base/integers.hpp"

namespace turnout::backend {

enum class Scoring : u8 {
  Softmax,
  SigmoidGroups,
  SigmoidInput,  ///< The sigmoids of the best logits.
};

struct Gating {
  Scoring scoring = Scoring::Softmax;
  /// Whether a token's weights are divided by their own sum. Otherwise, a softmax is over all
  /// experts.
  bool renormalize = true;
  // For SigmoidGroups.
  int groups = 1;
  int top_groups = 1;
  float scale = 1;
  const float* selection_bias = nullptr;
  const float* expert_scales = nullptr;  ///< If there are any, they multiply the weights last.
};

/// For `cap` tanh(x / `cap`).
struct Softcap {
  float cap = 0;
  float reciprocal = 0;
};

/// The constants of the clamped and the softcapped activation, as `Activation` has them.
struct Clamp {
  float limit = 0;
  float alpha = 0;
  float beta = 0;
  Softcap gate = {};
  Softcap up = {};
};

}  // namespace turnout::backend
