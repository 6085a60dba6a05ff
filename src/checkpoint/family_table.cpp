#include "checkpoint/family_table.hpp"

#include <algorithm>

namespace turnout::checkpoint {

const std::vector<Family>& families() {
  using Kind = Routing::Kind;
  constexpr std::string_view kPlainWidth = "intermediate_size";
  constexpr std::string_view kQwenShared = "shared_expert_intermediate_size";
  constexpr std::string_view kQwenStep = "decoder_sparse_step";
  constexpr Routing kUnnormalized = {Kind::SoftmaxTopK, false};
  constexpr InTransformers kSharedInput = {.shares_qkv_input = true};
  static const BlockStorage deepseek = {.shared = "shared_experts"};
  static const BlockStorage qwen = {.shared = "shared_expert", .shared_gate = true};
  static const LayerTypes sparse = {{"mlp_layer_types"}, "sparse"};
  static const std::vector<Family> rows = {
      {.model_type = "deepseek_v3",
       .storage = deepseek,
       .routing = {Kind::SigmoidGroups, true, 8, 4, 2.5F},
       .first_dense_layers = 3},
      {.model_type = "deepseek_v32",
       .storage = deepseek,
       .routing = {Kind::SigmoidGroups, true, 8, 4, 2.5F},
       .first_dense_layers = 3,
       .layer_types = sparse},
      {.model_type = "gemma4",
       .storage = {.blocks = {},
                   .routers = {"router.proj"},
                   .expert_scales = "router.per_expert_scale",
                   .router_scale = "router.scale",
                   .input_norm = "pre_feedforward_layernorm_2.weight"},
       .top_k_key = "top_k_experts",
       .reads_norm_topk_prob = false,
       .activation = Activation::Kind::GeGluTanh,
       .activation_key = "hidden_activation",
       .enabling_key = "enable_moe_block",
       .transformers = {.keeps_router = true, .quantized = QuantizedLoading::NeedsStacks}},
      {.model_type = "glm4_moe",
       .storage = deepseek,
       .routing = {Kind::SigmoidGroups},
       .first_dense_layers = 1,
       .transformers = kSharedInput},
      {.model_type = "glm4_moe_lite",
       .storage = deepseek,
       .routing = {Kind::SigmoidGroups, true, 1, 1, 1.8F},
       .first_dense_layers = 1,
       .layer_types = sparse},
      {.model_type = "glm_moe_dsa",
       .storage = deepseek,
       .routing = {Kind::SigmoidGroups, true, 1, 1, 2.5F},
       .first_dense_layers = 3,
       .layer_types = sparse},
      {.model_type = "gpt_oss",
       .storage = {.routers = {"router"}, .biases = true, .transposed = true, .interleaved = true},
       .intermediate_key = kPlainWidth,
       .routing = {Kind::TopKSoftmax},
       .reads_norm_topk_prob = false,
       .activation = Activation::Kind::ClampedSwiGlu,
       .transformers = {.returns_scores = true, .quantized = QuantizedLoading::NeedsStacks}},
      {.model_type = "granitemoe",
       .storage = {.blocks = {"block_sparse_moe"}, .routers = {"router.layer", "router"}},
       .intermediate_key = kPlainWidth,
       .routing = {Kind::TopKSoftmax},
       .reads_norm_topk_prob = false,
       .transformers = {.shares_qkv_input = true, .quantized = QuantizedLoading::NeedsStacks}},
      {.model_type = "kimi_k2",
       .storage = deepseek,
       .routing = {Kind::SigmoidGroups},
       .first_dense_layers = 1,
       .transformers = {.same_as = "deepseek_v3"}},
      {.model_type = "llama4",
       .storage = {.blocks = {"feed_forward"},
                   .routers = {"router"},
                   .shared = "shared_expert",
                   .transposed = true},
       .intermediate_key = kPlainWidth,
       .shared_key = kPlainWidth,
       .routing = {Kind::SigmoidInput},
       .reads_norm_topk_prob = false,
       .step_key = "interleave_moe_layer_step",
       .transformers = {.shares_qkv_input = true,
                        .returns_scores = true,
                        .quantized = QuantizedLoading::KeepsExperts}},
      {.model_type = "minimax_m2",
       .storage = {.blocks = {"block_sparse_moe", "mlp"},
                   .selection_bias = "e_score_correction_bias"},
       .intermediate_key = kPlainWidth,
       .routing = {Kind::SigmoidGroups},
       .reads_norm_topk_prob = false,
       .reads_groups = false,
       .transformers = {.shares_qkv_input = true, .numbered_experts = true}},
      {.model_type = "mixtral",
       .storage = {.blocks = {"block_sparse_moe", "mlp"}},
       .intermediate_key = kPlainWidth,
       .reads_norm_topk_prob = false,
       .transformers = {.shares_qkv_input = true, .numbered_experts = true}},
      {.model_type = "nemotron_h",
       .storage = {.blocks = {"mixer"}, .shared = "shared_experts"},
       .shared_key = "moe_shared_expert_intermediate_size",
       .routing = {Kind::SigmoidGroups},
       .activation = Activation::Kind::Relu2,
       .activation_key = "mlp_hidden_act",
       .layer_types = {{"layers_block_type", "layer_types"}, "moe", "hybrid_override_pattern"},
       .may_be_dense = true,
       .variant_keys = {"moe_latent_size", "mlp_bias"}},
      {.model_type = "olmoe",
       .intermediate_key = kPlainWidth,
       .routing = kUnnormalized,
       .transformers = kSharedInput},
      {.model_type = "qwen2_moe",
       .storage = qwen,
       .shared_key = kQwenShared,
       .routing = kUnnormalized,
       .step_key = kQwenStep},
      {.model_type = "qwen3_5_moe",
       .storage = qwen,
       .shared_key = kQwenShared,
       .reads_norm_topk_prob = false,
       .transformers = kSharedInput},
      {.model_type = "qwen3_moe",
       .routing = kUnnormalized,
       .step_key = kQwenStep,
       .transformers = kSharedInput},
      {.model_type = "qwen3_next",
       .storage = qwen,
       .shared_key = kQwenShared,
       .step_key = kQwenStep,
       .transformers = kSharedInput},
      // Without images, its language model computes what Qwen3-MoE does.
      {.model_type = "qwen3_vl_moe",
       .storage = {.transposed = true, .either_order = true},
       .reads_norm_topk_prob = false,
       .step_key = kQwenStep,
       .transformers = {.same_as = "qwen3_moe",
                        .shares_qkv_input = true,
                        .quantized = QuantizedLoading::NeedsStacks}},
  };
  return rows;
}

const Family* find_family(std::string_view model_type) {
  constexpr std::string_view kNested = "_text";
  if (model_type.ends_with(kNested)) model_type.remove_suffix(kNested.size());
  const auto found = std::ranges::find(families(), model_type, &Family::model_type);
  return found == families().end() ? nullptr : &*found;
}

InTransformers in_transformers(std::string_view model_type) {
  if (const Family* family = find_family(model_type)) return family->transformers;
  return {.shares_qkv_input =
              model_type == "llama" || model_type == "mistral" || model_type == "qwen3"};
}

}  // namespace turnout::checkpoint
