// When an MoE layer runs as the fused kernel, and how that divides its shared memory.
#pragma once

#include <optional>

#include "backend/common/layer.hpp"
#include "backend/cuda/plan/problem.hpp"

namespace turnout::plan {

struct FusedPlan {
  int blocks = 0;
  int pool_bytes = 0;
  int activation_bytes = 0;
  int stage_weights = 0;  ///< In bytes.
  int stages = 0;
  int stages_in_flight = 0;
  bool shares_activation = false;
};

/// The most blocks that it takes on any GPU, or 0 if no GPU would fuse it.
[[nodiscard]] int most_fused_blocks(const backend::ExpertsOp& op, i64 tokens,
                                    const Numerics& numerics);

[[nodiscard]] std::optional<FusedPlan> plan_fused(const backend::ExpertsOp& op, i64 tokens,
                                                  const Numerics& numerics,
                                                  const Hardware& hardware);

}  // namespace turnout::plan
