// Small checkpoints that a test can damage before it saves them. The Python tests read ones that
// the producers' own packers wrote.
#pragma once

#include <gtest/gtest.h>

#include <cstdint>
#include <initializer_list>
#include <optional>
#include <string>
#include <string_view>

#include "checkpoint/folder.hpp"
#include "support/random.hpp"
#include "turnout/checkpoint.hpp"

namespace turnout::test {

inline constexpr std::int64_t kExperts = 4;
inline constexpr std::int64_t kHidden = 256;
inline constexpr std::int64_t kIntermediate = 128;

/// How weights are put on disk.
struct Storage {
  enum class Writer : std::uint8_t { Plain, ModelOpt, CompressedTensors, CompressedTensorsWords };

  Writer writer = Writer::Plain;
  WeightKind kind = kBf16;
};

inline constexpr Storage kModelOpt{Storage::Writer::ModelOpt, kNvfp4};
inline constexpr Storage kPackedNvfp4{Storage::Writer::CompressedTensors, kNvfp4};
inline constexpr Storage kPackedW8{Storage::Writer::CompressedTensorsWords, kW8};

/// How a family names its tensors and sizes. Without `up`, the experts are fused and stacked.
struct Naming {
  std::string model_type = "qwen3_moe";
  std::string block = "mlp";
  std::string router = "gate";
  std::string gate = "gate_proj";
  std::optional<std::string> up = "up_proj";
  std::string down = "down_proj";
  std::string experts_key = "num_experts";
  std::string intermediate_key = "moe_intermediate_size";
};

/// A model of two layers, whose layer 1 has the weights below. Layer 0 has others.
struct Model {
  explicit Model(const Storage& storage = {}, const Naming& naming = {});

  /// Writes config.json and model.safetensors.
  void save(const Folder& folder) const;
  /// Writes an index and three shards: layer 0 is in a.safetensors, and the tensors of layer 1
  /// alternate between b.safetensors and c.safetensors.
  void save_sharded(const Folder& folder) const;

  /// Whether `layer` routes and computes as layer 1 should, with these options.
  [[nodiscard]] ::testing::AssertionResult is_layer(const MoE& layer,
                                                    const Routing& routing = {}) const;
  /// Whether it saves as a checkpoint whose layer 1 is right.
  [[nodiscard]] ::testing::AssertionResult loads(const Routing& routing = {}) const;
  /// Whether loading layer 1 throws ErrorCode::Checkpoint with all of `words`.
  [[nodiscard]] ::testing::AssertionResult is_refused(
      std::initializer_list<std::string_view> words) const;

  Random random{7};
  Array router;
  PlainWeight gate_up;
  PlainWeight down;
  Members config;
  Tensors tensors;
};

}  // namespace turnout::test
