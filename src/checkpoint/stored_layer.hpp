#pragma once

#include <string>
#include <vector>

#include "checkpoint/checkpoint_data.hpp"
#include "checkpoint/family.hpp"
#include "checkpoint/load.hpp"

namespace turnout::checkpoint {

/// What the names of a layer's MoE tensors start with, such as "model.layers.3.mlp.".
[[nodiscard]] std::string block_prefix(const TensorStore& store, const Architecture& architecture,
                                       int layer);

/// The tensors of one MoE layer, checked against the config from their headers alone. Every tensor
/// of the block is accounted for.
class StoredLayer {
 public:
  StoredLayer(const detail::CheckpointData& checkpoint, int layer);

  [[nodiscard]] const Architecture& architecture() const noexcept { return architecture_; }

  /// float32 [E,H], on the CPU.
  [[nodiscard]] Array router() const;
  /// The stacks [E,2I,H] and [E,H,I], or the matrices of one expert.
  [[nodiscard]] Weight gate_up(const LoadOptions& options, std::optional<i64> expert = {}) const;
  [[nodiscard]] Weight down(const LoadOptions& options, std::optional<i64> expert = {}) const;

 private:
  /// A single stack, or one weight for each expert.
  using Projection = std::vector<StoredWeight>;

  [[nodiscard]] Weight load(std::span<const Projection> projections, i64 rows, i64 columns,
                            const LoadOptions& options, std::optional<i64> expert) const;
  void refuse_unused(const TensorStore& store, const std::string& prefix) const;

  Architecture architecture_;
  StoredWeight router_;
  std::vector<Projection> gate_up_;  ///< Gate and up, or the two fused.
  Projection down_;
};

}  // namespace turnout::checkpoint
