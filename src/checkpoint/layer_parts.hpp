// The pieces of an MoE layer one at a time, for tools that check or fetch a layer.
#pragma once

#include <string>
#include <vector>

#include "turnout/checkpoint.hpp"

namespace turnout::checkpoint {

/// The files that `Checkpoint::moe` reads for `layer`, relative to the folder. A sharded
/// checkpoint answers from its index, so they need not exist yet.
[[nodiscard]] std::vector<std::string> layer_files(const Checkpoint& checkpoint, int layer);

/// The router as float32 [E,H], on the CPU.
[[nodiscard]] Array layer_router(const Checkpoint& checkpoint, int layer);

/// One expert's gate_up [2I,H] and down [H,I], with the values that `Checkpoint::moe` gives them
/// under the same options.
[[nodiscard]] std::vector<Weight> layer_expert(const Checkpoint& checkpoint, int layer, int expert,
                                               const LoadOptions& options);

}  // namespace turnout::checkpoint
