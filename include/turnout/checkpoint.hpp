#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "turnout/array.hpp"
#include "turnout/moe.hpp"
#include "turnout/parallel.hpp"
#include "turnout/tensor.hpp"
#include "turnout/weight.hpp"

namespace turnout {

struct LoadOptions {
  Device device = {};
  /// The format for weights that are stored unquantized. Without it they keep their type. A
  /// weight stored in another quantized format is an error.
  std::optional<Format> quantize = std::nullopt;
  /// As in QuantizeOptions.
  int group_size = 0;
  /// Whether activations will be 16 bits wide, as they always are on a GPU. Weights stored as
  /// float32 then round to bfloat16.
  bool half_activations = false;
  /// As in QuantizeOptions.
  int bits = 0;
  Rounding rounding = Rounding::Search;
};

namespace detail {
struct CheckpointData;
}

/// A Hugging Face folder: config.json and safetensors files. Only the tensors asked for are read.
/// A missing, damaged or unsupported file throws ErrorCode::Checkpoint, as does one that has
/// changed since it was opened. Any number of threads may use it, and what it returns outlives it.
class Checkpoint {
 public:
  explicit Checkpoint(const std::filesystem::path& folder);

  /// The text of config.json, without a byte-order mark.
  [[nodiscard]] const std::string& config() const noexcept;
  /// In alphabetical order.
  [[nodiscard]] std::vector<std::string> tensor_names() const;
  /// The indices of the decoder layers that are MoE layers, in increasing order.
  [[nodiscard]] std::vector<int> moe_layers() const;

  /// One tensor as it is stored, on the CPU. Writing to it changes nothing else.
  [[nodiscard]] Array tensor(std::string_view name) const;
  /// The weight of a module such as "model.layers.0.self_attn.q_proj", without its bias: [N,K], or
  /// [E,N,K] with gate rows first for stacked experts.
  [[nodiscard]] Weight weight(std::string_view module, const LoadOptions& options = {}) const;
  /// One layer: its router, its experts and any shared one.
  [[nodiscard]] MoE moe(int layer, const LoadOptions& options = {}) const;
  /// Collective: this rank's part of a layer. It reads only this rank's experts, and expert 0, to
  /// check that all ranks have the same model. The device is the communicator's.
  [[nodiscard]] ParallelMoE moe(int layer, comm::Communicator& comm,
                                const ParallelOptions& parallel = {},
                                const LoadOptions& options = {}) const;

 private:
  friend struct detail::CheckpointData;

  std::shared_ptr<const detail::CheckpointData> data_;
};

}  // namespace turnout
