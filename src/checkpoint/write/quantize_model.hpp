// Writes an unquantized or FP8 checkpoint as a compressed-tensors one.
#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "checkpoint/write/shards.hpp"
#include "turnout/checkpoint.hpp"

namespace turnout::checkpoint {

struct PartFormat {
  Format format = Format::W8;
  QuantizeOptions quantize = {};
};

struct WriteOptions {
  /// A module's format, or none if it stays as it is. Routed experts go by their module `experts`.
  /// `by_name_only` marks a matrix outside the layers, such as an embedding or the head.
  std::function<std::optional<PartFormat>(const std::string& module, bool by_name_only)> format_of;
  /// It is called once every module has its format, and may throw before anything is written.
  std::function<void()> planned = [] {};
  bool force = false;
  i64 shard_bytes = i64{4} << 30;
};

struct WriteReport {
  /// The relative L2 of each decoder layer's quantized matrices, taken together.
  std::map<int, double> layer_errors;
  i64 matrices = 0;
  std::map<std::string, i64> formats;  ///< How many of the matrices each has.
  i64 bytes = 0;                       ///< Of the tensors.
  std::vector<std::string> ignored;
  std::vector<Path> copied_files;
  std::vector<Path> skipped_links;  ///< They lead out of the source.
  std::string transformers_fault;   ///< Why the config makes transformers raise, if it does.
};

/// The checkpoint appears in `out` whole, or not at all.
WriteReport quantize_model(const Checkpoint& source, const Path& out, const WriteOptions& options,
                           const Progress& progress);

}  // namespace turnout::checkpoint
