// What a checkpoint holds, from its headers.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "checkpoint/family.hpp"
#include "checkpoint/importers/stored_weight.hpp"
#include "turnout/checkpoint.hpp"

namespace turnout::checkpoint {

/// Tensors or weights whose names differ only in their numbers, and that are stored alike.
struct InspectedGroup {
  std::string name;  ///< With "*" for each number.
  std::string note;  ///< The format, or why it is not used.
  i64 count = 0;
  i64 stored_bytes = 0;
  i64 loaded_bytes = 0;
};

struct Inspection {
  std::string quant_method;
  std::optional<Architecture> architecture;  ///< If the family is one that loads.
  std::vector<InspectedGroup> parts;
  std::vector<InspectedGroup> unused;
  /// The errors that loading would give, one for each group.
  std::vector<std::string> problems;

  // The parts again, one by one.
  struct Block {
    std::string prefix;
    bool quantized = false;  ///< Whether any of its routed experts' matrices is.
    i64 loaded_bytes = 0;
  };
  std::map<int, Block> blocks;        ///< By MoE layer.
  std::vector<StoredWeight> modules;  ///< The matrices outside those.
  std::vector<std::string> tensors;   ///< The rest.
};

/// Without `as_layers`, it goes as for a family that has no row.
[[nodiscard]] Inspection inspect(const Checkpoint& checkpoint, bool as_layers = true);

}  // namespace turnout::checkpoint
