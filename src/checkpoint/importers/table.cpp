// The table of importers, and what goes by all its rows.
#include <algorithm>

#include "checkpoint/importers/describer.hpp"
#include "checkpoint/importers/importer.hpp"

namespace turnout::checkpoint {

extern const Producer kUnquantized, kModelOpt, kCompressedTensors, kFineGrainedFp8, kGptOssMxfp4,
    kGptq, kAwq, kAutoRound, kMlx;

namespace {

constexpr std::array kProducers = {
    &kModelOpt, &kCompressedTensors, &kFineGrainedFp8, &kGptOssMxfp4, &kGptq, &kAwq, &kAutoRound,
    &kMlx};

/// If the codes are missing, it is the name that the tensors beside them imply.
std::optional<std::string> codes_name(const NamedTensors& tensors, const std::string& module) {
  const auto has = [&](std::string_view suffix) {
    return !suffix.empty() && tensors.contains(module + std::string(suffix));
  };
  for (const Producer* producer : kProducers) {
    if (has(producer->codes_suffix)) return module + std::string(producer->codes_suffix);
  }
  if (has(".weight")) return module + ".weight";
  if (tensors.contains(module)) return module;
  for (const Producer* producer : kProducers) {
    if (std::ranges::any_of(producer->beside_codes, has))
      return module + std::string(producer->codes_suffix);
  }
  return std::nullopt;
}

bool is_written_by(const Producer& producer, const StoredWeight& weight) {
  const std::string_view suffix = std::string_view(weight.codes->name).substr(weight.module.size());
  if (!suffix.empty() && suffix != ".weight") return suffix == producer.codes_suffix;
  return producer.weight_dtype && weight.codes->dtype == producer.weight_dtype;
}

}  // namespace

std::shared_ptr<const Importer> open_importer(const std::optional<Json>& settings) {
  if (!settings) return kUnquantized.open(Json::parse("{}", {}));
  const bool has_method = settings->find("quant_method").has_value();
  // MLX's other keys are the names of modules.
  if (!has_method && !settings->find("quant_algo") && is_mlx(*settings))
    return kMlx.open(*settings);
  refuse_transforms(*settings);
  // hf_quant_config.json has no quant_method, and nests its settings. vLLM adds one, such as
  // "modelopt_fp4".
  if (!has_method || settings->at("quant_method").string().starts_with(kModelOpt.quant_method)) {
    if (settings->find("quant_algo")) return kModelOpt.open(*settings);
    if (const std::optional<Json> nested = settings->find("quantization"))
      return kModelOpt.open(*nested);
    if (has_method) return kModelOpt.open(*settings);
  }
  const Json method = settings->at("quant_method");
  std::string known;
  for (const Producer* producer : kProducers) {
    if (method.string() == producer->quant_method) return producer->open(*settings);
    known += concat(known.empty() ? "" : ", ", '"', producer->quant_method, '"');
  }
  method.reject("is ", method.excerpt(), ", which is not supported; ", known, " load");
}

StoredWeight Importer::describe(const Module& module) const {
  check_supported(module.name);
  const NamedTensor& codes =
      module.tensors.at(codes_name(module.tensors, module.name).value_or(module.name + ".weight"));
  StoredWeight weight;
  weight.importer = shared_from_this();
  weight.module = module.name;
  weight.transposed = module.transposed && codes.name == module.name && codes.shape.size() == 3;
  weight.parts = module.parts;
  weight.may_be_slice = module.shape.has_value();
  weight.codes = &codes;
  Describer describer(module, weight);
  for (const Producer* other : kProducers) {
    if (is_written_by(producer_, weight) || !is_written_by(*other, weight)) continue;
    codes.reject("is ", codes.dtype_name, ", as ", other->quant_method,
                 " stores it, but the checkpoint's quant_method is ", producer_.quant_method,
                 describer.config_hint());
  }
  recognize(describer);
  if (module.shape && weight.shape != *module.shape)
    codes.reject("holds a weight ", weight.shape, ", but the module's is ", *module.shape);
  return weight;
}

bool has_weight(const NamedTensors& tensors, const std::string& module) {
  return codes_name(tensors, module).has_value();
}

std::optional<std::string> module_of_weight(std::string_view name) {
  const auto has_its_suffix = [&](const Producer* producer) {
    return producer->codes_suffix.starts_with('.') && name.ends_with(producer->codes_suffix);
  };
  if (!name.ends_with(".weight") && std::ranges::none_of(kProducers, has_its_suffix))
    return std::nullopt;
  return std::string(name.substr(0, name.rfind('.')));
}

bool is_companion(std::string_view name) {
  const auto ends_it = [&](std::string_view end) { return !end.empty() && name.ends_with(end); };
  return std::ranges::any_of(kProducers, [&](const Producer* producer) {
    return std::ranges::any_of(producer->companions, ends_it);
  });
}

}  // namespace turnout::checkpoint
