#include "turnout/checkpoint.hpp"

#include "checkpoint/checkpoint_data.hpp"
#include "checkpoint/importers/column_order.hpp"
#include "checkpoint/layer_parts.hpp"
#include "checkpoint/model_folder.hpp"
#include "checkpoint/stored_layer.hpp"
#include "moe/parallel/fingerprint.hpp"
#include "moe/parallel/parallel_data.hpp"
#include "quant/formats.hpp"

namespace turnout {

using namespace checkpoint;

namespace {

/// A layer that has no unused tensor that would change the result.
struct WholeLayer {
  WholeLayer(const Checkpoint& checkpoint, int layer)
      : data(detail::CheckpointData::of(checkpoint)),
        architecture(read_architecture(data.config)),
        stored(data.finder(), architecture, layer) {
    for (const StoredTensor* tensor : stored.unused(data.store)) refuse_unless_harmless(*tensor);
  }

  const detail::CheckpointData& data;
  const Architecture architecture;
  const StoredLayer stored;
};

/// How a module is stored, if it is among a known family's experts.
BlockStorage storage_of(const WeightFinder& finder, const Json& config, const std::string& module) {
  const std::size_t experts = module.find(".experts.");
  if (experts == std::string::npos || !is_known_family(config)) return {};
  const Architecture architecture = read_architecture(config);
  BlockStorage storage = architecture.storage;
  // One stack may be square, so it takes both to tell their order.
  if (storage.either_order && module.rfind('.') == module.find('.', experts + 1)) {
    const StoredLayer layer(finder, architecture, module.substr(0, experts + 1));
    storage.transposed = layer.matrix(Role::Down, 0).weight->transposed;
  }
  return storage;
}

/// A module that has no unused tensor that would change the result.
struct WholeModule {
  WholeModule(const detail::CheckpointData& data, std::string_view module,
              const LoadOptions& options) {
    // "q_proj.weight" means the module too, so that its scales are still applied.
    const std::string name = module_of_weight(module).value_or(std::string(module));
    if (is_companion(name) || name.ends_with("bias")) {
      fail(ErrorCode::InvalidArgument, "Checkpoint: '", without_controls(name),
           "' names a scale or a bias, and not a weight; `tensor` reads it");
    }
    const WeightFinder finder = data.finder();
    const BlockStorage storage = storage_of(finder, data.config, name);
    stored = finder.find(name, storage.transposed);
    if (options.quantize && quant::info_of(*options.quantize).has_global_scale())
      stored.fused_with = fused_with(finder, stored);
    for (const StoredTensor* tensor : finder.unused(stored)) refuse_unless_harmless(*tensor);
    stored.reordered = stored.reordered && !has_groups_in_order(stored);
    interleaved =
        storage.interleaved && name.ends_with("gate_up_proj") && stored.shape[-2] % 2 == 0;
  }

  [[nodiscard]] Weight load(const LoadOptions& options) const {
    return load_weight(stored, options, interleaved);
  }

  StoredWeight stored;
  bool interleaved = false;
};

/// Views, which live only as long as `more`.
MoEExtras as_arguments(const LayerExtras& more) {
  MoEExtras extras = {{more.router_bias, more.selection_bias, more.gate_up_bias, more.down_bias,
                       more.expert_scales}};
  if (!more.shared.empty()) extras.shared = {more.shared[0], more.shared[1], more.shared_gate};
  return extras;
}

}  // namespace

detail::CheckpointData::CheckpointData(const Path& absolute_folder)
    : folder(absolute_folder),
      config_text(read_json_text(folder / kConfigFile)),
      config(Json::parse(config_text, folder / kConfigFile)),
      quantization_text(read_quantization_file(config, folder)),
      store(folder) {
  // The folder may have been replaced before the store noted its shards.
  if (read_json_text(folder / kConfigFile) != config_text ||
      read_quantization_file(config, folder) != quantization_text)
    reject_change(folder);
}

WeightFinder detail::CheckpointData::finder() const {
  if (refuses_adapter) refuse_adapter(folder);
  const WeightFinder plain = {store, importer_for(config, quantization_text, folder), false,
                              checkpoint::declared_dtype(config)};
  WeightFinder guessing = plain;
  guessing.guess_input_sizes =
      [this, shared = std::make_shared<const WeightFinder>(plain)](const StoredWeight& weight) {
        return input_sizes.guess(*shared, config, weight);
      };
  return guessing;
}

Checkpoint::Checkpoint(const std::filesystem::path& folder)
    : data_(std::make_shared<const detail::CheckpointData>(model_folder(folder))) {}

const std::string& Checkpoint::config() const noexcept { return data_->config_text; }

std::vector<std::string> Checkpoint::tensor_names() const { return data_->store.names_under(""); }

std::vector<int> Checkpoint::moe_layers() const {
  return read_architecture(data_->config).moe_layers;
}

Array Checkpoint::tensor(std::string_view name) const {
  return data_->store.at(name).read(std::nullopt);
}

Weight Checkpoint::weight(std::string_view module, const LoadOptions& options) const {
  return WholeModule(*data_, module, options).load(options);
}

MoE Checkpoint::moe(int layer, const LoadOptions& options) const {
  const WholeLayer whole(*this, layer);
  const Array router = whole.stored.router();
  const Weight gate_up = whole.stored.gate_up(options);
  const Weight down = whole.stored.down(options);
  return {router, gate_up, down, whole.architecture.options,
          as_arguments(whole.stored.extras(options))};
}

ParallelMoE Checkpoint::moe(int layer, comm::Communicator& comm, const ParallelOptions& parallel,
                            const LoadOptions& options) const {
  LoadOptions placed = options;
  placed.device = comm.device();
  return detail::ParallelData::make(comm, parallel, [&] {
    return layer_share(*this, layer, comm.rank(), comm.size(), parallel.placement, placed);
  });
}

ops::Share checkpoint::layer_share(const Checkpoint& checkpoint, int layer, int rank, int size,
                                   const std::vector<int>& placement, const LoadOptions& options) {
  const WholeLayer whole(checkpoint, layer);
  const StoredLayer& stored = whole.stored;
  std::vector<int> own = experts_of(rank, size, whole.architecture.experts, placement);
  if (own.empty()) own = {0};
  // The ranks compare an expert too, since a fine-tuned model may keep its parent's router.
  const LoadOptions on_cpu = {.quantize = options.quantize,
                              .group_size = options.group_size,
                              .bits = options.bits,
                              .rounding = options.rounding};
  const u64 sample = ops::Fingerprint()
                         .add_weight(stored.gate_up(on_cpu, std::array{0}))
                         .add_weight(stored.down(on_cpu, std::array{0}))
                         .value();
  return {stored.router(),
          stored.gate_up(options, own),
          stored.down(options, own),
          whole.architecture.options,
          as_arguments(stored.extras(options, own)),
          nullptr,
          sample};
}

LayerFiles checkpoint::layer_files(const Path& folder, std::optional<int> layer) {
  const Json config = Json::load(model_folder(folder) / kConfigFile);
  refuse_adapter(folder);
  const Architecture architecture = read_architecture(config);
  (void)importer_for(config, read_quantization_file(config, folder), folder);
  const std::vector<int>& layers = architecture.moe_layers;
  const int chosen = layer.value_or(layers.empty() ? 0 : layers.front());
  check_layer(architecture, chosen);
  if (!TensorStore::is_sharded(folder)) return {chosen, {TensorStore::kSingleFile}};
  const TensorStore store(folder);
  const auto files = store.files_under(block_prefix(store, architecture, chosen));
  return {chosen, {files.begin(), files.end()}};
}

Array checkpoint::layer_router(const Checkpoint& checkpoint, int layer) {
  return WholeLayer(checkpoint, layer).stored.router();
}

std::vector<Weight> checkpoint::layer_expert(const Checkpoint& checkpoint, int layer, int expert,
                                             const LoadOptions& options) {
  return WholeLayer(checkpoint, layer).stored.expert(options, expert);
}

LayerExtras checkpoint::layer_extras(const Checkpoint& checkpoint, int layer,
                                     const LoadOptions& options) {
  return WholeLayer(checkpoint, layer).stored.extras(options);
}

}  // namespace turnout
