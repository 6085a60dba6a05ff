#include "checkpoint/weight_finder.hpp"

#include "checkpoint/family.hpp"
#include "checkpoint/model_folder.hpp"

namespace turnout::checkpoint {

std::optional<std::string> read_quantization_file(const Json& config, const Path& folder) {
  if (config.find("quantization_config") || !is_present(folder / kQuantizationFile))
    return std::nullopt;
  return read_json_text(folder / kQuantizationFile);
}

std::shared_ptr<const Importer> importer_for(const Json& config,
                                             const std::optional<std::string>& file_text,
                                             const Path& folder) {
  refuse_rotations(config);
  std::optional<Json> settings = config.find("quantization_config");
  if (!settings) settings = text_config(config).find("quantization_config");
  if (!settings) settings = config.find("compression_config");  // Early compressed-tensors.
  if (!settings && file_text) settings = Json::parse(*file_text, folder / kQuantizationFile);
  if (const std::optional<Json> mlx = config.find("quantization"); !settings && mlx && is_mlx(*mlx))
    settings = mlx;
  return open_importer(settings);
}

bool WeightFinder::is_inside_weight(const std::string& module) const {
  const std::size_t dot = module.rfind('.');
  return dot != std::string::npos && has(module.substr(0, dot));
}

std::vector<const StoredTensor*> WeightFinder::unused(const StoredWeight& weight) const {
  std::vector<const StoredTensor*> others = store.tensors_under(weight.module + ".");
  std::erase_if(others, [&](const StoredTensor* tensor) { return !weight.leaves_unused(*tensor); });
  return others;
}

StoredWeight WeightFinder::find(const std::string& module, bool transposed) const {
  StoredWeight weight = importer->describe({store, module, transposed, headers_only});
  weight.model_dtype = model_dtype;
  weight.guess_input_sizes = guess_input_sizes;
  return weight;
}

}  // namespace turnout::checkpoint
