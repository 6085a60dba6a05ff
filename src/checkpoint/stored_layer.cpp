#include "checkpoint/stored_layer.hpp"

#include <algorithm>
#include <array>
#include <set>

namespace turnout::checkpoint {
namespace {

/// The second is what a model saved without its language-model head has.
constexpr std::array<std::string_view, 2> kLayerPrefixes = {"model.layers.", "layers."};

/// Names within a block. Tools that quantize a model rename, split and stack its experts, so any
/// family may have any of these.
struct ExpertNames {
  const char* container;  ///< Followed by the expert's number, unless the experts are stacked.
  const char* gate;
  const char* up;  ///< Null if its rows follow the gate's in one matrix.
  const char* down;
};

constexpr std::array<ExpertNames, 4> kExpertNames = {{
    {"experts.", "gate_proj", "up_proj", "down_proj"},
    {"experts.", "w1", "w3", "w2"},
    {"experts.", "gate_up_proj", nullptr, "down_proj"},
    {"", "input_linear", nullptr, "output_linear"},
}};

/// Finds the weights of one block, and checks their shapes.
struct BlockReader {
  const TensorStore& store;
  Quantization quantization;
  std::string prefix;
  i64 experts;

  [[nodiscard]] std::string module(const ExpertNames& names, const char* projection,
                                   std::optional<i64> expert) const {
    return prefix + names.container + (expert ? std::to_string(*expert) + "." : "") + projection;
  }

  [[nodiscard]] bool has(const ExpertNames& names, std::optional<i64> expert) const {
    return has_weight(store, module(names, names.gate, expert)) ||
           (names.up != nullptr && has_weight(store, module(names, names.up, expert)));
  }

  [[nodiscard]] const ExpertNames& expert_names() const {
    for (const ExpertNames& names : kExpertNames) {
      if (has(names, 0) || has(names, std::nullopt)) return names;
    }
    reject(store.listing(), "has no experts under '", prefix, "', such as '",
           module(kExpertNames[0], kExpertNames[0].gate, 0), ".weight'");
  }

  [[nodiscard]] StoredWeight weight(const std::string& name, const Dims& shape) const {
    StoredWeight found = find_weight(store, quantization, name);
    if (found.shape != shape) {
      found.codes->reject("holds a weight ", found.shape, ", but config.json calls for ", shape);
    }
    return found;
  }

  [[nodiscard]] StoredWeight router(const Architecture& architecture) const {
    std::string name = prefix + architecture.routers[0];
    for (const std::string& router : architecture.routers) {
      if (has_weight(store, prefix + router)) name = prefix + router;
    }
    return weight(name, {experts, architecture.hidden});
  }

  [[nodiscard]] std::vector<StoredWeight> projection(const ExpertNames& names, const char* name,
                                                     i64 rows, i64 columns) const {
    if (!has(names, 0)) return {weight(module(names, name, {}), {experts, rows, columns})};
    std::vector<StoredWeight> weights;
    weights.reserve(static_cast<std::size_t>(experts));
    for (i64 expert = 0; expert < experts; ++expert) {
      weights.push_back(weight(module(names, name, expert), {rows, columns}));
    }
    return weights;
  }
};

}  // namespace

std::string block_prefix(const TensorStore& store, const Architecture& architecture, int layer) {
  check_layer(architecture, layer);
  const auto join = [layer](std::string_view layers, std::string_view block) {
    return std::string(layers).append(std::to_string(layer)).append(".").append(block).append(".");
  };
  for (const std::string_view layers : kLayerPrefixes) {
    for (const std::string_view block : architecture.blocks) {
      if (!store.files_under(join(layers, block)).empty()) return join(layers, block);
    }
  }
  reject(store.listing(), "has no tensor under '", join(kLayerPrefixes[0], architecture.blocks[0]),
         "', though config.json makes layer ", layer, " an MoE layer");
}

StoredLayer::StoredLayer(const detail::CheckpointData& checkpoint, int layer)
    : architecture_(read_architecture(checkpoint.config)) {
  const BlockReader block{checkpoint.store, read_quantization(checkpoint.config, checkpoint.folder),
                          block_prefix(checkpoint.store, architecture_, layer),
                          architecture_.experts};
  const i64 hidden = architecture_.hidden;
  const i64 intermediate = architecture_.intermediate;
  const ExpertNames& names = block.expert_names();
  router_ = block.router(architecture_);
  if (names.up == nullptr) {
    gate_up_ = {block.projection(names, names.gate, 2 * intermediate, hidden)};
  } else {
    gate_up_.push_back(block.projection(names, names.gate, intermediate, hidden));
    gate_up_.push_back(block.projection(names, names.up, intermediate, hidden));
  }
  down_ = block.projection(names, names.down, hidden, intermediate);
  refuse_unused(checkpoint.store, block.prefix);
}

void StoredLayer::refuse_unused(const TensorStore& store, const std::string& prefix) const {
  std::set<const StoredTensor*> used;
  const auto add = [&used](const StoredWeight& weight) {
    for (const StoredTensor* tensor : weight.tensors()) used.insert(tensor);
  };
  add(router_);
  for (const Projection& projection : gate_up_) std::ranges::for_each(projection, add);
  std::ranges::for_each(down_, add);
  for (const StoredTensor* tensor : store.tensors_under(prefix)) {
    if (!used.contains(tensor)) refuse_unless_harmless(*tensor);
  }
}

Array StoredLayer::router() const {
  if (router_.packing == Packing::Dense) return load_floats(*router_.codes);
  return load_weight(router_, {}).dequantize();
}

Weight StoredLayer::gate_up(const LoadOptions& options, std::optional<i64> expert) const {
  return load(gate_up_, 2 * architecture_.intermediate, architecture_.hidden, options, expert);
}

Weight StoredLayer::down(const LoadOptions& options, std::optional<i64> expert) const {
  return load({&down_, 1}, architecture_.hidden, architecture_.intermediate, options, expert);
}

Weight StoredLayer::load(std::span<const Projection> projections, i64 rows, i64 columns,
                         const LoadOptions& options, std::optional<i64> expert) const {
  const i64 experts = architecture_.experts;
  if (expert && (*expert < 0 || *expert >= experts)) {
    fail(ErrorCode::InvalidArgument, "Checkpoint: expert ", *expert, " is not below ", experts);
  }
  std::vector<StoredMatrix> matrices;
  for (i64 index = expert.value_or(0); index <= expert.value_or(experts - 1); ++index) {
    for (const Projection& weights : projections) {
      matrices.push_back(weights[0].is_stack()
                             ? StoredMatrix{weights.data(), index}
                             : StoredMatrix{&weights[static_cast<std::size_t>(index)]});
    }
  }
  return load_weight(matrices, expert ? Dims{rows, columns} : Dims{experts, rows, columns},
                     options);
}

}  // namespace turnout::checkpoint
