#include "checkpoint/family.hpp"

#include <algorithm>
#include <array>
#include <charconv>
#include <limits>
#include <set>
#include <string>
#include <utility>

#include "backend/common/layer.hpp"
#include "checkpoint/family_table.hpp"

namespace turnout::checkpoint {
namespace {

constexpr i64 kMaxLayers = 1 << 16;
constexpr i64 kMaxWidth = std::numeric_limits<int>::max();

using Kind = Routing::Kind;

/// The MoE layers, if the config gives each layer's type.
std::optional<std::vector<int>> read_typed_layers(const Json& config, const LayerTypes& types) {
  std::vector<int> layers;
  int layer = 0;
  for (const std::string_view key : types.keys) {
    const std::optional<Json> list = config.find(key);
    if (!list) continue;
    for (const Json& type : list->elements(kMaxLayers)) {
      if (type.string() == types.moe) layers.push_back(layer);
      ++layer;
    }
    return layers;
  }
  const auto pattern = types.pattern_key.empty() ? std::nullopt : config.find(types.pattern_key);
  if (!pattern) return std::nullopt;
  if (std::ssize(pattern->string()) > kMaxLayers)
    pattern->reject("has more than ", kMaxLayers, " layers");
  for (const char letter : pattern->string()) {
    if (letter == 'E') layers.push_back(layer);
    ++layer;
  }
  return layers;
}

/// Why the family's row does not describe this model, or "" if it does.
std::string misfit(const Json& config, const Family& family) {
  if (family.may_be_dense &&
      read_typed_layers(config, family.layer_types).value_or(std::vector<int>()).empty())
    return "lists no MoE layer";
  if (!family.enabling_key.empty() && !config.boolean_or(family.enabling_key, false))
    return concat("does not set ", family.enabling_key, ", so it has no MoE layer");
  for (const std::string_view key : family.variant_keys) {
    if (const std::optional<Json> given = config.find(key); given && given->excerpt() != "false") {
      return concat("has ", key, " ", given->excerpt(),
                    ", which a Turnout layer does not apply; turnout.hf loads the whole model");
    }
  }
  return "";
}

const Family& family_of(const Json& config) {
  const std::optional<Json> nested = text_config(config).find("model_type");
  const Json model_type = nested ? *nested : config.at("model_type");
  if (const Family* family = find_family(model_type.string())) {
    const Json text = text_config(config);
    if (const std::string cause = misfit(text, *family); !cause.empty()) text.reject(cause);
    return *family;
  }
  std::string known;
  for (const Family& family : families())
    known.append(known.empty() ? "" : ", ").append(family.model_type);
  model_type.reject("is ", model_type.excerpt(), ", but the MoE families that load are ", known,
                    "; turnout.hf loads whole models of other types too");
}

void require_if_given(const Json& config, std::string_view key, std::string_view value,
                      std::string_view synonym = {}) {
  const std::optional<Json> given = config.find(key);
  if (given && given->string() != value && (synonym.empty() || given->string() != synonym)) {
    given->reject("is ", given->excerpt(), ", but only \"", value, "\" is supported");
  }
}

i64 read_expert_count(const Json& config) {
  constexpr std::array kKeys = {"num_experts", "num_local_experts", "n_routed_experts"};
  const auto* key = std::ranges::find_if(kKeys, [&](auto k) { return config.find(k).has_value(); });
  return config.at(key == kKeys.end() ? kKeys[0] : *key).integer(1, backend::kMaxExperts);
}

Routing read_routing(const Json& config, const Family& family, i64 experts) {
  Routing routing = family.routing;
  if (family.reads_norm_topk_prob) {
    // The models' own code only tests whether it is true, so null turns it off.
    routing.renormalize = config.boolean_or(
        "norm_topk_prob", routing.renormalize && !config.has_null("norm_topk_prob"));
  }
  if (routing.kind != Kind::SigmoidGroups) return routing;
  require_if_given(config, "scoring_func", "sigmoid");
  require_if_given(config, "topk_method", "noaux_tc");
  if (!family.reads_groups) return routing;
  if (config.has_null("n_group")) routing.groups = 1;
  routing.groups =
      static_cast<int>(config.integer_or("n_group", 1, backend::kMaxGroups, routing.groups));
  routing.top_groups = static_cast<int>(config.integer_or(
      "topk_group", 1, routing.groups, std::min(routing.top_groups, routing.groups)));
  routing.scale = config.positive_or("routed_scaling_factor", routing.scale);
  if (experts % routing.groups != 0 || (routing.groups > 1 && experts == routing.groups)) {
    config.reject("has n_group ", routing.groups, ", but its ", experts,
                  " experts do not form that many groups of at least two");
  }
  return routing;
}

Activation read_activation(const Json& config, const Family& family) {
  if (family.activation == Activation::Kind::Relu2) {
    require_if_given(config, family.activation_key, "relu2");
  } else if (family.activation == Activation::Kind::GeGluTanh) {
    require_if_given(config, family.activation_key, "gelu_pytorch_tanh");
  } else {
    require_if_given(config, family.activation_key, "silu", "swish");
  }
  Activation activation = {family.activation};
  if (activation.kind == Activation::Kind::ClampedSwiGlu) {
    activation.limit = config.positive_or("swiglu_limit", activation.limit);
    activation.alpha = config.positive_or("swiglu_alpha", activation.alpha);
    return activation;
  }
  // transformers applies these to FP8 experts only, so it is unclear what such a config means.
  for (const char* key : {"swiglu_limit", "swiglu_alpha"}) {
    if (const std::optional<Json> given = config.find(key)) {
      given->reject("is ", given->excerpt(), ", but Turnout applies it in gpt_oss only, not in ",
                    family.model_type);
    }
  }
  return activation;
}

std::optional<std::set<i64>> read_layer_set(const Json& config, std::string_view key) {
  const std::optional<Json> list = config.find(key);
  if (!list) return std::nullopt;
  std::set<i64> layers;
  for (const Json& layer : list->elements(kMaxLayers)) layers.insert(layer.integer(0, kMaxLayers));
  return layers;
}

std::vector<int> read_moe_layers(const Json& config, const Family& family) {
  if (auto typed = read_typed_layers(config, family.layer_types)) return *std::move(typed);
  const bool steps = !family.step_key.empty();
  const bool starts_dense = family.first_dense_layers > 0;
  const i64 step = steps ? config.integer_or(family.step_key, 1, kMaxLayers, 1) : 1;
  const auto dense = steps ? read_layer_set(config, "mlp_only_layers") : std::nullopt;
  const auto listed = steps ? read_layer_set(config, "moe_layers") : std::nullopt;
  const i64 first = starts_dense ? config.integer_or("first_k_dense_replace", 0, kMaxLayers,
                                                     family.first_dense_layers)
                                 : 0;
  const i64 period = starts_dense ? config.integer_or("moe_layer_freq", 1, kMaxLayers, 1) : 1;
  std::vector<int> layers;
  const i64 count = config.at("num_hidden_layers").integer(0, kMaxLayers);
  for (auto layer = static_cast<int>(first); layer < count; ++layer) {
    const bool chosen =
        listed ? listed->contains(layer) : (layer + 1) % step == 0 && layer % period == 0;
    if (chosen && !(dense && dense->contains(layer))) layers.push_back(layer);
  }
  return layers;
}

i64 read_shared_width(const Json& config, const Family& family, i64 intermediate) {
  if (family.storage.shared.empty()) return 0;
  if (!family.shared_key.empty()) return config.at(family.shared_key).integer(0, kMaxWidth);
  if (config.has_null("n_shared_experts")) return 0;
  return intermediate * config.integer_or("n_shared_experts", 0, kMaxWidth / intermediate, 1);
}

}  // namespace

std::optional<int> decoder_layer_of(std::string_view name) {
  for (const std::string_view prefix : kLayerPrefixes) {
    if (!name.starts_with(prefix)) continue;
    int layer = 0;
    const auto [stop, error] =
        std::from_chars(name.data() + prefix.size(), name.data() + name.size(), layer);
    if (error == std::errc() && stop != name.data() + name.size() && *stop == '.') return layer;
  }
  return std::nullopt;
}

bool is_projection(std::string_view module) {
  const std::string_view last = module.substr(module.rfind('.') + 1);
  const auto mentions = [&](const char* word) { return module.find(word) != std::string::npos; };
  // A sparse attention's `weights_proj` scores tokens as a router does, and stays in float32.
  return last != "gate" && last != "weights_proj" && last != "shared_expert_gate" &&
         !mentions("router") && !mentions("embed") && !mentions("norm") && last != "head";
}

Json text_config(const Json& config) { return config.find("text_config").value_or(config); }

std::string model_type_of(const Json& config) {
  return text_config(config).string_or("model_type", config.string_or("model_type", ""));
}

bool is_known_family(const Json& config) {
  const Family* family = find_family(model_type_of(config));
  return family != nullptr && misfit(text_config(config), *family).empty();
}

Architecture read_architecture(const Json& config) {
  const Family& family = family_of(config);
  const Json text = text_config(config);
  const i64 experts = read_expert_count(text);
  const Routing routing = read_routing(text, family, experts);
  const i64 candidates = experts / routing.groups * routing.top_groups;
  const i64 top_k =
      text.at(family.top_k_key).integer(1, std::min<i64>(candidates, backend::kMaxTopK));
  const i64 intermediate = text.at(family.intermediate_key).integer(1, kMaxWidth);
  return {.storage = family.storage,
          .moe_layers = read_moe_layers(text, family),
          .experts = experts,
          .hidden = text.at("hidden_size").integer(1, kMaxWidth),
          .intermediate = intermediate,
          .shared_intermediate = read_shared_width(text, family, intermediate),
          .options = {static_cast<int>(top_k), routing, read_activation(text, family)}};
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
