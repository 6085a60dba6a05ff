// Joins a folder's files to their importer.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "checkpoint/importers/importer.hpp"
#include "checkpoint/tensor_store.hpp"

namespace turnout::checkpoint {

/// The text of hf_quant_config.json, if the folder has it and the config has no
/// `quantization_config`.
[[nodiscard]] std::optional<std::string> read_quantization_file(const Json& config,
                                                                const Path& folder);

/// The importer for the config's `quantization_config`, or else for that text.
[[nodiscard]] std::shared_ptr<const Importer> importer_for(
    const Json& config, const std::optional<std::string>& file_text, const Path& folder);

/// Finds weights by the name of their module, or of their parameter if they are stacked experts.
struct WeightFinder {
  const TensorStore& store;
  std::shared_ptr<const Importer> importer;
  bool headers_only = false;  ///< As in `Module`.
  std::optional<DType> model_dtype = {};
  decltype(StoredWeight::guess_input_sizes) guess_input_sizes = {};

  [[nodiscard]] bool has(const std::string& module) const { return has_weight(store, module); }
  /// Whether it lies within a module that has a weight of its own, as a low-rank residual does.
  [[nodiscard]] bool is_inside_weight(const std::string& module) const;
  /// A module's tensors beside its weight and its bias.
  [[nodiscard]] std::vector<const StoredTensor*> unused(const StoredWeight& weight) const;
  /// `transposed` applies to a stacked parameter only.
  [[nodiscard]] StoredWeight find(const std::string& module, bool transposed = false) const;
};

}  // namespace turnout::checkpoint
