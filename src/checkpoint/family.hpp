#pragma once

#include <string>
#include <vector>

#include "checkpoint/json.hpp"
#include "turnout/moe.hpp"

namespace turnout::checkpoint {

/// What a model's config says about its MoE layers.
struct Architecture {
  /// The names that a layer's MoE block, and the router inside it, may have.
  std::vector<std::string> blocks;
  std::vector<std::string> routers;
  std::vector<int> moe_layers;
  i64 experts = 0;
  i64 hidden = 0;
  i64 intermediate = 0;
  MoEOptions options;
};

/// Refuses an unknown family, and a layer that computes something Turnout does not.
[[nodiscard]] Architecture read_architecture(const Json& config);

/// Throws InvalidArgument unless `layer` is an MoE layer.
void check_layer(const Architecture& architecture, int layer);

}  // namespace turnout::checkpoint
