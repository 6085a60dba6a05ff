#include "checkpoint/quantization.hpp"

#include <algorithm>
#include <limits>

namespace turnout::checkpoint {
namespace {

constexpr i64 kMaxGroupSize = std::numeric_limits<int>::max();

Quantization read_modelopt(const Json& settings) {
  // The algorithm is null where only the KV cache is quantized.
  if (const std::optional<Json> algorithm = settings.find("quant_algo")) {
    const std::string& name = algorithm->string();
    if (name != "NVFP4" && name != "W4A16_NVFP4" && name != "MIXED_PRECISION") {
      algorithm->reject("is ", algorithm->excerpt(),
                        ", which is not supported; of ModelOpt's algorithms, NVFP4 loads");
    }
  }
  return {Producer::ModelOpt, {{"float", 4, 16}}};
}

void refuse_other_compression(const Json& settings) {
  for (const char* key : {"transform_config", "moe_sparsity_config"}) {
    const std::optional<Json> setting = settings.find(key);
    if (setting && !setting->members().empty()) {
      setting->reject("changes what the weights compute, and Turnout does not apply it");
    }
  }
  const std::optional<Json> sparsity = settings.find("sparsity_config");
  if (sparsity && sparsity->string_or("format", "dense") != "dense") {
    sparsity->reject("has the format ", sparsity->at("format").excerpt(),
                     ", but only weights stored \"dense\" load");
  }
}

/// Whether the scheme is complete without weight_zero_point and weight_g_idx.
bool is_plain(const Json& weights) {
  const std::optional<Json> order = weights.find("actorder");
  const std::string spelling = order ? order->excerpt() : "";
  const bool reorders = spelling == "true" || spelling == "\"group\"" || spelling == "\"dynamic\"";
  return weights.boolean_or("symmetric", true) && !reorders;
}

Scheme read_scheme(const Json& weights) {
  const std::optional<Json> bits = weights.find("num_bits");
  const std::optional<Json> group = weights.find("group_size");
  // A group size of -1 is another spelling of one scale per row.
  return {weights.string_or("type", "int"), bits ? bits->integer(1, 64) : 8,
          group ? std::max<i64>(group->integer(-1, kMaxGroupSize), 0) : 0};
}

Quantization read_compressed_tensors(const Json& settings) {
  refuse_other_compression(settings);
  Quantization quantization{Producer::CompressedTensors, {}};
  if (const std::optional<Json> groups = settings.find("config_groups")) {
    for (const auto& [name, group] : groups->members()) {
      const std::optional<Json> weights = group.find("weights");
      if (weights && is_plain(*weights)) quantization.schemes.push_back(read_scheme(*weights));
    }
  }
  return quantization;
}

}  // namespace

std::string_view to_string(Producer producer) noexcept {
  if (producer == Producer::None) return "none";
  return producer == Producer::ModelOpt ? "modelopt" : "compressed-tensors";
}

Quantization read_quantization(const Json& config, const Path& folder) {
  std::optional<Json> settings = config.find("quantization_config");
  if (!settings) settings = config.find("compression_config");  // Early compressed-tensors.
  if (!settings) {
    const Path file = folder / "hf_quant_config.json";
    return is_present(file) ? read_modelopt(Json::load(file).at("quantization")) : Quantization{};
  }
  // Some of ModelOpt's exports name only their algorithm.
  if (!settings->find("quant_method") && settings->find("quant_algo")) {
    return read_modelopt(*settings);
  }
  const Json method = settings->at("quant_method");
  if (method.string().starts_with("modelopt")) return read_modelopt(*settings);
  if (method.string() == "compressed-tensors") return read_compressed_tensors(*settings);
  method.reject("is ", method.excerpt(),
                ", which is not supported; \"modelopt\" and \"compressed-tensors\" load");
}

}  // namespace turnout::checkpoint
