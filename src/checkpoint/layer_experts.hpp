// A block's routed experts alone, for a model whose router and block a framework runs.
#pragma once

#include <string>
#include <vector>

#include "checkpoint/stored_layer.hpp"
#include "turnout/checkpoint.hpp"

namespace turnout::checkpoint {

/// What the framework's own module says of the experts, in place of a family's row.
struct ExpertsForm {
  i64 experts = 0;
  i64 hidden = 0;
  i64 intermediate = 0;
  Activation activation = {};
  // As in `BlockStorage`.
  bool biases = false;
  bool transposed = false;
  bool interleaved = false;
  std::vector<std::string> stacks = {};
  bool flattened = false;
};

/// Checked against the form from their headers alone.
class LayerExperts {
 public:
  /// `prefix` is one of `expert_prefixes`, or is empty if the form names its stacks in full.
  LayerExperts(Checkpoint checkpoint, const std::string& prefix, const ExpertsForm& form);
  LayerExperts(const LayerExperts&) = delete;
  LayerExperts& operator=(const LayerExperts&) = delete;

  /// The names of all the modules and tensors that `load` applies.
  [[nodiscard]] std::vector<std::string> names() const;
  /// The modules that hold the first expert's gate, up and down. Fused ones repeat.
  [[nodiscard]] std::vector<std::string> projections() const;
  [[nodiscard]] bool is_stacked() const;
  [[nodiscard]] bool is_quantized() const;
  /// Of their weights in memory, in the formats that they are stored in.
  [[nodiscard]] i64 loaded_bytes() const { return stored_.loaded_bytes(); }

  void check(const LoadOptions& options) const { stored_.check(options); }
  [[nodiscard]] Experts load(const LoadOptions& options) const;

 private:
  Checkpoint checkpoint_;
  Architecture architecture_;
  StoredLayer stored_;  ///< It points into the other two.
};

}  // namespace turnout::checkpoint
