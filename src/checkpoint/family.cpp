#include "checkpoint/family.hpp"

#include <algorithm>
#include <array>
#include <limits>
#include <set>
#include <string>
#include <utility>

#include "format/layer.hpp"

namespace turnout::checkpoint {
namespace {

constexpr i64 kMaxLayers = 1 << 16;
constexpr i64 kMaxWidth = std::numeric_limits<int>::max();

/// Where two names are given, the first is in published checkpoints, and the second is
/// transformers' own, which it saves on request.
struct Family {
  std::string_view model_type;
  std::vector<std::string> blocks;
  std::vector<std::string> routers;
  std::string_view intermediate_key = "intermediate_size";
  Routing::Kind routing = Routing::Kind::SoftmaxTopK;
  /// The key that turns renormalization on. Without one, it is always on.
  std::string_view renormalize_key = {};
  /// Whether mlp_only_layers and decoder_sparse_step can make layers dense.
  bool has_dense_layers = false;
};

const std::vector<Family>& families() {
  static const std::vector<Family> rows = {
      {.model_type = "granitemoe",
       .blocks = {"block_sparse_moe"},
       .routers = {"router.layer", "router"},
       .routing = Routing::Kind::TopKSoftmax},
      {.model_type = "mixtral", .blocks = {"block_sparse_moe", "mlp"}, .routers = {"gate"}},
      {.model_type = "olmoe",
       .blocks = {"mlp"},
       .routers = {"gate"},
       .renormalize_key = "norm_topk_prob"},
      {.model_type = "qwen3_moe",
       .blocks = {"mlp"},
       .routers = {"gate"},
       .intermediate_key = "moe_intermediate_size",
       .renormalize_key = "norm_topk_prob",
       .has_dense_layers = true},
  };
  return rows;
}

const Family& find_family(const Json& model_type) {
  std::string known;
  for (const Family& family : families()) {
    if (family.model_type == model_type.string()) return family;
    known.append(known.empty() ? "" : ", ").append(family.model_type);
  }
  model_type.reject("is ", model_type.excerpt(), ", but the MoE families that load are ", known);
}

void check_activation(const Json& config) {
  const std::optional<Json> activation = config.find("hidden_act");
  if (activation && activation->string() != "silu" && activation->string() != "swish") {
    activation->reject("is ", activation->excerpt(), ", but only \"silu\" is supported");
  }
}

i64 read_expert_count(const Json& config) {
  constexpr std::array kKeys = {"num_experts", "num_local_experts", "n_routed_experts"};
  const auto* key = std::ranges::find_if(kKeys, [&](auto k) { return config.find(k).has_value(); });
  return config.at(key == kKeys.end() ? kKeys[0] : *key).integer(1, format::kMaxExperts);
}

std::vector<int> read_moe_layers(const Json& config, const Family& family) {
  i64 step = 1;
  std::set<i64> dense;
  if (family.has_dense_layers) {
    if (const auto value = config.find("decoder_sparse_step")) step = value->integer(1, kMaxLayers);
    if (const auto list = config.find("mlp_only_layers")) {
      for (const Json& layer : list->elements(kMaxLayers)) {
        dense.insert(layer.integer(0, kMaxLayers));
      }
    }
  }
  std::vector<int> layers;
  const i64 count = config.at("num_hidden_layers").integer(0, kMaxLayers);
  for (int layer = 0; layer < count; ++layer) {
    if ((layer + 1) % step == 0 && !dense.contains(layer)) layers.push_back(layer);
  }
  return layers;
}

}  // namespace

Architecture read_architecture(const Json& config) {
  const Family& family = find_family(config.at("model_type"));
  check_activation(config);
  const i64 experts = read_expert_count(config);
  const i64 top_k =
      config.at("num_experts_per_tok").integer(1, std::min<i64>(experts, format::kMaxTopK));
  const bool renormalize =
      family.renormalize_key.empty() || config.boolean_or(family.renormalize_key, false);
  return {.blocks = family.blocks,
          .routers = family.routers,
          .moe_layers = read_moe_layers(config, family),
          .experts = experts,
          .hidden = config.at("hidden_size").integer(1, kMaxWidth),
          .intermediate = config.at(family.intermediate_key).integer(1, kMaxWidth),
          .options = {.top_k = static_cast<int>(top_k), .routing = {family.routing, renormalize}}};
}

void check_layer(const Architecture& architecture, int layer) {
  const std::vector<int>& layers = architecture.moe_layers;
  if (std::ranges::binary_search(layers, layer)) return;
  if (layers.empty()) fail(ErrorCode::InvalidArgument, "Checkpoint: the model has no MoE layer");
  const bool gaps = std::cmp_not_equal(layers.back() - layers.front() + 1, layers.size());
  fail(ErrorCode::InvalidArgument, "Checkpoint: layer ", layer, " is no MoE layer; those run from ",
       layers.front(), " to ", layers.back(), gaps ? ", with dense layers among them" : "");
}

}  // namespace turnout::checkpoint
