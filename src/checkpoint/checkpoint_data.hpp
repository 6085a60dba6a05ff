#pragma once

#include <memory>
#include <optional>
#include <string>

#include "checkpoint/input_sizes.hpp"
#include "checkpoint/json.hpp"
#include "checkpoint/quantizing.hpp"
#include "checkpoint/tensor_store.hpp"
#include "checkpoint/weight_finder.hpp"
#include "turnout/checkpoint.hpp"

namespace turnout::detail {

/// The config is interpreted only when a weight or a layer is asked for, so that the plain tensors
/// of any model can be read.
struct CheckpointData {
  explicit CheckpointData(const checkpoint::Path& absolute_folder);

  checkpoint::Path folder;
  std::string config_text;
  checkpoint::Json config;
  std::optional<std::string> quantization_text;  ///< Of hf_quant_config.json.
  checkpoint::TensorStore store;
  checkpoint::InputSizes input_sizes;
  bool refuses_adapter = true;

  [[nodiscard]] checkpoint::WeightFinder finder() const;

  /// Opens it again, for a caller that applies the adapter in its folder.
  static Checkpoint without_adapter(Checkpoint checkpoint) {
    const auto data = std::make_shared<CheckpointData>(checkpoint.data_->folder);
    data->refuses_adapter = false;
    checkpoint.data_ = data;
    return checkpoint;
  }

  static const CheckpointData& of(const Checkpoint& checkpoint) { return *checkpoint.data_; }
};

}  // namespace turnout::detail
