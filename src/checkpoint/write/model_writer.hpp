// Writes a model that is in memory in a public layout that holds it exactly.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "checkpoint/write/output_layout.hpp"
#include "turnout/moe.hpp"

namespace turnout::checkpoint {

/// A model that cannot be written is refused before anything is. Weights may be on any device; the
/// host holds one of them at a time.
class ModelWriter {
 public:
  /// The text of config.json.
  explicit ModelWriter(std::string config);
  ModelWriter(const ModelWriter&) = delete;
  ModelWriter& operator=(const ModelWriter&) = delete;

  /// `fill` writes its bytes.
  void add_tensor(PlannedTensor tensor, std::function<void(const TensorSink&)> fill);
  void add_matrix(const std::string& module, const Weight& weight);
  /// `module` is the routed experts', such as "model.layers.3.mlp.experts".
  void add_experts(const std::string& module, const Experts& experts);
  /// A family's MoE block, in a decoder layer such as "model.layers.3".
  void add_layer(const std::string& decoder_layer, const MoE& layer);

  /// Replaces the config and the tensors in `out`, and adds `files`, all or none. Other files stay.
  /// Returns why transformers alone will refuse a compressed-tensors folder, or "".
  std::string write(const Path& out, const std::map<std::string, std::string>& files,
                    i64 shard_bytes, const Progress& progress);

 private:
  void add_rows(const std::string& module, const Weight& weight, i64 first, i64 rows);
  void add_floats(const std::string& name, const Array& values, const Dims& shape, i64 first = 0);
  void add_routed(const std::string& module, const Experts& experts,
                  const std::optional<Array>& first_bias, const std::optional<Array>& down_bias);
  Weight on_host(const Weight& weight);

  std::string config_text_;
  Json config_;
  WrittenModules modules_;
  std::vector<Job>
      jobs_;  ///< Of all but the quantized matrices, whose layout they decide together.
  std::vector<PackedMatrix> quantized_;
  std::optional<std::pair<Weight, Weight>> last_copy_;  ///< A weight, and its copy on the CPU.
};

}  // namespace turnout::checkpoint
