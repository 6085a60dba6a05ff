#pragma once

#include <cstddef>

#include "backend/common/layer.hpp"
#include "backend/cpu/kernel.hpp"
#include "base/arena.hpp"
#include "base/rows.hpp"

namespace turnout::cpu {

/// A router's product, with the scratch for one batch. It has too few panels to keep many threads
/// busy, so K is split too, in a way that depends on neither the threads nor the tokens.
class LogitsBatch {
 public:
  LogitsBatch(Arena& arena, const backend::LogitWeights& weights, i64 tokens);

  /// Each row starts with its token's logits.
  Rows operator()(KernelSource kernels, const Rows& x) const;

 private:
  /// `sums` are a token's for the first split of the first panel, and `stride` leads to the next.
  void add_up(const PanelSums* sums, i64 stride, float* logits) const;

  const backend::LogitWeights& weights_;
  i64 splits_;
  std::byte* staged_x_;
  PanelSums* sums_;
  float* logits_;
};

}  // namespace turnout::cpu
