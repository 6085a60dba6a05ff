#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "checkpoint/family.hpp"

namespace turnout::checkpoint {

/// What transformers 5.17 does with a family's quantized tensors.
enum class QuantizedLoading : std::uint8_t {
  MergesExperts,  ///< Decodes any experts from their codes and scales alone, and stacks them.
  KeepsExperts,   ///< Gives each expert linear modules.
  NeedsStacks,    ///< Looks for unquantized stacks only.
};

/// How transformers implements a family.
struct InTransformers {
  /// The model_type to build, for a family that has no causal language model of its own there.
  std::string_view same_as = {};
  bool shares_qkv_input = false;  ///< Whether attention passes one input, unchanged, to q, k and v.
  bool returns_scores = false;    ///< Whether the MoE block returns the router's scores too.
  bool numbered_experts = false;  ///< Whether gate, up and down are saved as w1, w3 and w2.
  /// Whether it has no block for a layer to replace, so that its own router stays.
  bool keeps_router = false;
  QuantizedLoading quantized = QuantizedLoading::MergesExperts;
};

/// How a config gives the type of each layer.
struct LayerTypes {
  std::vector<std::string_view> keys = {};  ///< Of a list with a word for each layer.
  std::string_view moe = {};                ///< The word for an MoE layer.
  std::string_view pattern_key = {};        ///< Of a string with a letter for each. E means MoE.
};

/// How one family of models names and configures its MoE layers.
struct Family {
  std::string_view model_type;
  BlockStorage storage = {};
  std::string_view intermediate_key = "moe_intermediate_size";
  /// The shared expert's width. Without a key, it is `n_shared_experts` times an expert's.
  std::string_view shared_key = {};
  std::string_view top_k_key = "num_experts_per_tok";
  /// With transformers' values for the keys that a config leaves out.
  Routing routing = {};
  bool reads_norm_topk_prob = true;
  bool reads_groups = true;  ///< And the scale, for SigmoidGroups.
  Activation::Kind activation = Activation::Kind::SwiGlu;
  std::string_view activation_key = "hidden_act";
  /// The config's key for n, where every nth layer is an MoE layer.
  std::string_view step_key = {};
  int first_dense_layers = 0;
  LayerTypes layer_types = {};  ///< If the config has them, they decide.
  bool may_be_dense = false;    ///< Whether models with no MoE layer have this model_type too.
  std::string_view enabling_key = {};  ///< Of a flag, without which the model is dense.
  /// Keys that, if set, give the block parts that a Turnout layer does not have.
  std::vector<std::string_view> variant_keys = {};
  InTransformers transformers = {};
};

[[nodiscard]] const std::vector<Family>& families();

/// Null if there is no such row. The `model_type` of a nested text config finds its family too.
[[nodiscard]] const Family* find_family(std::string_view model_type);

/// For any model, dense or not.
[[nodiscard]] InTransformers in_transformers(std::string_view model_type);

}  // namespace turnout::checkpoint
