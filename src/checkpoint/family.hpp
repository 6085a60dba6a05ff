#pragma once

#include <array>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/json.hpp"
#include "turnout/moe.hpp"

namespace turnout::checkpoint {

/// What comes before a decoder layer's number: in a language model, in one saved without its head,
/// in multimodal ones, and in Nemotron.
inline constexpr std::array<std::string_view, 6> kLayerPrefixes = {"model.layers.",
                                                                   "layers.",
                                                                   "model.language_model.layers.",
                                                                   "language_model.model.layers.",
                                                                   "language_model.layers.",
                                                                   "backbone.layers."};

/// The decoder layer that a tensor belongs to, if it belongs to one.
[[nodiscard]] std::optional<int> decoder_layer_of(std::string_view name);

/// Of a layer's matrices only the projections are quantized: not its routers, embeddings or norms.
[[nodiscard]] bool is_projection(std::string_view module);

/// How a family stores its MoE block. Where two names are given, the first is in published
/// checkpoints, and the second is transformers' own, which it saves on request.
struct BlockStorage {
  std::vector<std::string> blocks = {"mlp"};    ///< Empty if its parts are the layer's own.
  std::vector<std::string> routers = {"gate"};  ///< Empty if only the experts are read.
  std::string_view selection_bias = "gate.e_score_correction_bias";
  std::string_view expert_scales = {};
  /// A router that normalizes the residual itself, and multiplies it by `router_scale` / sqrt(H),
  /// where the experts get it normalized and multiplied by `input_norm`.
  std::string_view router_scale = {};
  std::string_view input_norm = {};
  std::string_view shared = {};  ///< The shared expert's module.
  bool shared_gate = false;
  bool biases = false;        ///< Of the router and of every projection.
  bool transposed = false;    ///< Whether a stacked parameter is [E,K,N].
  bool either_order = false;  ///< Whether it may be the other way too. Its shape then tells.
  bool interleaved = false;   ///< Whether gate and up rows alternate where they are fused.
  /// Stacks under none of the usual names: the first matrix, or gate and up, and then down.
  std::vector<std::string> stacks = {};
  /// Whether each is unquantized, and stored as [E*I,H], so that down alone is transposed.
  bool flattened = false;
};

/// What a model's config says about its MoE layers.
struct Architecture {
  BlockStorage storage;
  std::vector<int> moe_layers;
  i64 experts = 0;
  i64 hidden = 0;
  i64 intermediate = 0;
  i64 shared_intermediate = 0;
  MoEOptions options;

  [[nodiscard]] bool has_gate() const { return options.activation.kind != Activation::Kind::Relu2; }
};

/// The language model's part of a config, which multimodal models nest.
[[nodiscard]] Json text_config(const Json& config);

/// That of the language model, or "" if the config has none.
[[nodiscard]] std::string model_type_of(const Json& config);
/// Whether a row of the table describes its MoE layers.
[[nodiscard]] bool is_known_family(const Json& config);

/// Refuses an unknown family, and a layer that computes something Turnout does not.
[[nodiscard]] Architecture read_architecture(const Json& config);

/// Throws InvalidArgument unless `layer` is an MoE layer.
void check_layer(const Architecture& architecture, int layer);

}  // namespace turnout::checkpoint
