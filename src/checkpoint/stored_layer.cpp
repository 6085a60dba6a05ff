#include "checkpoint/stored_layer.hpp"

#include <algorithm>
#include <cmath>
#include <set>
#include <utility>

#include "checkpoint/importers/column_order.hpp"
#include "checkpoint/importers/describer.hpp"

namespace turnout::checkpoint {
namespace {

constexpr std::array kGateAndUp = {Role::Gate, Role::Up};
constexpr std::array kUp = {Role::Up};
constexpr std::array kDown = {Role::Down};

/// Names within a block. Tools that quantize a model rename, split and stack its experts, so any
/// family may have any of these.
struct ExpertNames {
  const char* container;  ///< Followed by the expert's number, unless the experts are stacked.
  const char* gate;
  const char* up;  ///< Null if its rows follow the gate's in one matrix.
  const char* down;
};

constexpr std::array<ExpertNames, 7> kExpertNames = {{
    {"experts.", "gate_proj", "up_proj", "down_proj"},
    {"experts.", "w1", "w3", "w2"},
    {"experts.", "gate_up_proj", nullptr, "down_proj"},
    {"", "input_linear", nullptr, "output_linear"},
    {"switch_mlp.", "gate_proj", "up_proj", "down_proj"},
    {"switch_mlp.", "fc1", nullptr, "fc2"},
    {"experts.switch_glu.", "gate_proj", "up_proj", "down_proj"},
}};

/// Finds the tensors of one block, and checks their shapes.
struct BlockReader {
  const WeightFinder& finder;
  const Architecture& architecture;
  const std::string& prefix;
  bool transposed = architecture.storage.transposed;

  [[nodiscard]] std::string module(const ExpertNames& names, const char* projection,
                                   std::optional<i64> expert) const {
    return prefix + names.container + (expert ? std::to_string(*expert) + "." : "") + projection;
  }

  [[nodiscard]] bool has(const ExpertNames& names, std::optional<i64> expert) const {
    return finder.has(module(names, names.gate, expert)) ||
           (names.up != nullptr && finder.has(module(names, names.up, expert)));
  }

  [[nodiscard]] ExpertNames expert_names() const {
    if (const std::vector<std::string>& given = architecture.storage.stacks; !given.empty()) {
      return {"", given.front().c_str(), given.size() == 3 ? given[1].c_str() : nullptr,
              given.back().c_str()};
    }
    for (ExpertNames names : kExpertNames) {
      // Without a gate, up is the whole first matrix.
      if (!architecture.has_gate() && names.up != nullptr)
        names.gate = std::exchange(names.up, nullptr);
      if (has(names, 0) || has(names, std::nullopt)) return names;
    }
    reject(finder.store.listing(), "has no experts under '", prefix, "', such as '",
           module(kExpertNames[0], architecture.has_gate() ? "gate_proj" : "up_proj", 0),
           ".weight'");
  }

  [[nodiscard]] StoredWeight weight(const std::string& name, const Dims& shape) const {
    StoredWeight found = finder.find(name, transposed);
    if (found.shape != shape)
      found.codes->reject("holds a weight ", found.shape, ", but config.json calls for ", shape);
    return found;
  }

  [[nodiscard]] const StoredTensor* floats(const std::string& name, const Dims& shape) const {
    const StoredTensor& found = finder.store.at(name);
    require_float(found);
    if (found.shape != shape)
      found.reject("has the shape ", found.shape, ", but config.json calls for ", shape);
    return &found;
  }

  [[nodiscard]] StoredWeight router() const {
    std::string name = prefix + architecture.storage.routers[0];
    for (const std::string& router : architecture.storage.routers) {
      if (finder.has(prefix + router)) name = prefix + router;
    }
    return weight(name, {architecture.experts, architecture.hidden});
  }

  [[nodiscard]] StoredLayer::Projection unflattened(const std::string& name, bool is_down) const {
    const Dims stack = {architecture.experts, architecture.intermediate, architecture.hidden};
    StoredWeight found = weight(name, {stack[0] * stack[1], stack[2]});
    if (found.is_quantized()) found.codes->reject("is quantized, which a flat stack cannot be");
    const auto codes = std::make_shared<StoredTensor>(finder.store.at(found.codes->name));
    codes->shape = stack;
    found.codes = codes.get();
    found.transposed = is_down;
    found.shape = is_down ? Dims{stack[0], stack[2], stack[1]} : stack;
    return {{found}, {}, codes};
  }

  [[nodiscard]] StoredLayer::Projection projection(const ExpertNames& names, const char* name,
                                                   i64 rows, i64 columns) const {
    if (architecture.storage.flattened) return unflattened(prefix + name, name == names.down);
    const i64 experts = architecture.experts;
    const bool stacked = !has(names, 0);
    StoredLayer::Projection result;
    for (i64 expert = 0; expert < (stacked ? 1 : experts); ++expert) {
      const std::string own = module(names, name, stacked ? std::nullopt : std::optional(expert));
      result.weights.push_back(
          weight(own, stacked ? Dims{experts, rows, columns} : Dims{rows, columns}));
      if (!architecture.storage.biases) continue;
      const char* joint = finder.store.contains(own + ".bias") ? ".bias" : "_bias";
      result.biases.push_back(stacked ? floats(own + joint, {experts, rows})
                                      : floats(own + ".bias", {rows}));
    }
    return result;
  }

  [[nodiscard]] std::vector<StoredLayer::Projection> routed() const {
    try {
      return routed_in_its_order();
    } catch (const Error& error) {
      if (!architecture.storage.either_order || error.code() != ErrorCode::Checkpoint) throw;
      try {
        return BlockReader{finder, architecture, prefix, !transposed}.routed_in_its_order();
      } catch (const Error&) {
        throw error;
      }
    }
  }

  [[nodiscard]] std::vector<StoredLayer::Projection> routed_in_its_order() const {
    const ExpertNames names = expert_names();
    const i64 hidden = architecture.hidden;
    const i64 width = architecture.intermediate;
    const bool fused = names.up == nullptr && architecture.has_gate();
    std::vector projections = {projection(names, names.gate, fused ? 2 * width : width, hidden)};
    if (names.up != nullptr) projections.push_back(projection(names, names.up, width, hidden));
    projections.push_back(projection(names, names.down, hidden, width));
    return projections;
  }

  [[nodiscard]] std::vector<StoredWeight> shared() const {
    const i64 hidden = architecture.hidden;
    const i64 width = architecture.shared_intermediate;
    if (width == 0) return {};
    const std::string name = prefix + std::string(architecture.storage.shared);
    std::vector<StoredWeight> weights;
    if (architecture.has_gate()) weights.push_back(weight(name + ".gate_proj", {width, hidden}));
    weights.push_back(weight(name + ".up_proj", {width, hidden}));
    weights.push_back(weight(name + ".down_proj", {hidden, width}));
    if (architecture.storage.shared_gate) weights.push_back(weight(name + "_gate", {1, hidden}));
    return weights;
  }
};

Array values_of(const StoredWeight& weight) {
  return weight.is_quantized() ? load_weight(weight, {}).dequantize() : load_floats(*weight.codes);
}

/// In a model whose experts are quantized already, the shared one may have been left as it was.
LoadOptions for_shared(LoadOptions options, const StoredWeight& shared,
                       const StoredWeight& routed) {
  if (routed.is_quantized() || shared.is_quantized()) options = {.device = options.device};
  return options;
}

}  // namespace

std::string block_prefix(const TensorStore& store, const Architecture& architecture, int layer) {
  check_layer(architecture, layer);
  const std::vector<std::string>& blocks = architecture.storage.blocks;
  for (const std::string_view layers : kLayerPrefixes) {
    std::string prefix = concat(layers, layer, '.');
    if (blocks.empty() && store.contains_under(prefix + "experts.")) return prefix;
    for (const std::string& block : blocks) {
      if (store.contains_under(concat(prefix, block, '.'))) return concat(prefix, block, '.');
    }
  }
  reject(store.listing(), "has no tensor under '", kLayerPrefixes[0], layer, ".",
         blocks.empty() ? "experts" : blocks[0], ".', though config.json makes layer ", layer,
         " an MoE layer");
}

std::set<std::string> expert_prefixes(const TensorStore& store) {
  std::set<std::string> marks;
  for (const ExpertNames& names : kExpertNames)
    marks.insert(concat('.', *names.container != 0 ? names.container : names.gate));
  std::set<std::string> prefixes;
  for (const std::string& name : store.names_under("")) {
    for (const std::string& mark : marks) {
      if (const std::size_t at = name.find(mark); at != std::string::npos)
        prefixes.insert(name.substr(0, at + 1));
    }
  }
  return prefixes;
}

StoredLayer::StoredLayer(const WeightFinder& finder, const Architecture& architecture,
                         std::string prefix)
    : architecture_(architecture), prefix_(std::move(prefix)) {
  const BlockReader block{finder, architecture, prefix_};
  const bool has_router = !architecture.storage.routers.empty();
  if (has_router) router_ = block.router();
  routed_ = block.routed();
  shared_ = block.shared();
  check_same_storage(matrices(first_roles()));
  check_same_storage(matrices(kDown));
  for (i64 expert = 0; expert < architecture.experts; ++expert)
    require_same_order(matrix(Role::Gate, expert), matrix(Role::Up, expert));
  if (!shared_.empty()) {
    check_same_storage(shared_first());
    require_same_order(shared_first().front(), shared_first().back());
  }
  if (has_router && architecture.storage.biases)
    router_bias_ = block.floats(router_.module + ".bias", {architecture.experts});
  if (architecture.options.routing.kind == Routing::Kind::SigmoidGroups) {
    selection_bias_ = block.floats(prefix_ + std::string(architecture.storage.selection_bias),
                                   {architecture.experts});
  }
  const auto vector = [&](std::string_view name, i64 size) {
    return name.empty() ? nullptr : block.floats(concat(prefix_, name), {size});
  };
  expert_scales_ = vector(architecture.storage.expert_scales, architecture.experts);
  router_scale_ = vector(architecture.storage.router_scale, architecture.hidden);
  input_norm_ = vector(architecture.storage.input_norm, architecture.hidden);
}

std::vector<const StoredWeight*> StoredLayer::weights() const {
  std::vector<const StoredWeight*> all;
  if (router_.codes != nullptr) all.push_back(&router_);
  for (const Projection& projection : routed_) {
    for (const StoredWeight& weight : projection.weights) all.push_back(&weight);
  }
  for (const StoredWeight& weight : shared_) all.push_back(&weight);
  return all;
}

i64 StoredLayer::loaded_bytes() const {
  i64 bytes = 0;
  for (const StoredWeight* weight : weights()) bytes += checkpoint::loaded_bytes(*weight);
  return bytes;
}

std::vector<const StoredTensor*> StoredLayer::biases() const {
  std::vector<const StoredTensor*> all = {router_bias_, selection_bias_, expert_scales_,
                                          router_scale_};
  for (const Projection& projection : routed_)
    all.insert(all.end(), projection.biases.begin(), projection.biases.end());
  std::erase(all, nullptr);
  return all;
}

std::vector<const StoredTensor*> StoredLayer::unused(const TensorStore& store) const {
  std::set<const NamedTensor*> used;
  for (const StoredTensor* bias : biases()) used.insert(bias);
  for (const StoredWeight* weight : weights()) {
    for (const NamedTensor* tensor : weight->tensors()) used.insert(tensor);
  }
  std::vector<const StoredTensor*> others = store.tensors_under(prefix_);
  // Without a block, the prefix is that of the whole decoder layer.
  const auto is_elsewhere = [&](const std::string& name) {
    return architecture_.storage.blocks.empty() && !name.starts_with(prefix_ + "experts.") &&
           !name.starts_with(prefix_ + "router.");
  };
  std::erase_if(others, [&](const StoredTensor* tensor) {
    return used.contains(tensor) || is_elsewhere(tensor->name);
  });
  return others;
}

std::span<const Role> StoredLayer::first_roles() const {
  return architecture_.has_gate() ? std::span<const Role>(kGateAndUp) : kUp;
}

std::vector<StoredMatrix> StoredLayer::shared_first() const {
  return {shared_.begin(), shared_.begin() + std::ssize(first_roles())};
}

const StoredLayer::Projection& StoredLayer::projection_of(Role role) const {
  if (role == Role::Gate) return routed_.front();
  return routed_[routed_.size() - (role == Role::Up ? 2 : 1)];
}

StoredMatrix StoredLayer::matrix(Role role, i64 expert) const {
  const std::vector<StoredWeight>& weights = projection_of(role).weights;
  StoredMatrix matrix =
      weights[0].is_stack() ? StoredMatrix(weights[0], expert) : StoredMatrix(weights[expert]);
  if (role == Role::Down || routed_.size() == 3 || !architecture_.has_gate()) return matrix;
  const i64 half = role == Role::Up ? 1 : 0;
  const i64 count = architecture_.intermediate;
  matrix.rows = architecture_.storage.interleaved ? RowChoice{half, 2, count}
                                                  : RowChoice{half * count, 1, count};
  return matrix;
}

Array StoredLayer::bias(Role role, i64 expert) const {
  const StoredMatrix own = matrix(role, expert);
  return own.rows.of(load_floats(*projection_of(role).biases[own.index ? 0 : expert], own.index));
}

Array StoredLayer::router() const {
  Array rows = contiguous_on(Device::cpu(), values_of(router_));
  if (input_norm_ == nullptr) return rows;
  const i64 hidden = architecture_.hidden;
  const Array scale = load_floats(*router_scale_);
  const Array norm = load_floats(*input_norm_);
  for (i64 column = 0; column < hidden; ++column) {
    const double wanted = static_cast<const float*>(scale.data())[column] / std::sqrt(hidden);
    const double applied = static_cast<const float*>(norm.data())[column];
    if (applied == 0 && wanted != 0) {
      input_norm_->reject("is 0 at element ", column,
                          ", so the experts' input lacks what the router needs; turnout.hf loads "
                          "the whole model");
    }
    for (i64 expert = 0; expert < architecture_.experts; ++expert) {
      float& value = static_cast<float*>(rows.data())[expert * hidden + column];
      value = wanted == 0 ? 0 : static_cast<float>(value * wanted / applied);
    }
  }
  return rows;
}

void StoredLayer::check(const LoadOptions& options) const {
  for (const Role role : {Role::Gate, Role::Down}) check_options(*matrix(role, 0).weight, options);
}

Weight StoredLayer::gate_up(const LoadOptions& options, Experts experts) const {
  return load_weight(
      matrices(first_roles(), experts),
      {std::ssize(listed(experts)), first_rows(architecture_.intermediate), architecture_.hidden},
      options);
}

Weight StoredLayer::down(const LoadOptions& options, Experts experts) const {
  return load_weight(
      matrices(kDown, experts),
      {std::ssize(listed(experts)), architecture_.hidden, architecture_.intermediate}, options);
}

std::vector<Weight> StoredLayer::expert(const LoadOptions& options, int index) const {
  const i64 hidden = architecture_.hidden;
  const i64 width = architecture_.intermediate;
  return {load_weight(matrices(first_roles(), {&index, 1}), {first_rows(width), hidden}, options),
          load_weight(matrices(kDown, {&index, 1}), {hidden, width}, options)};
}

std::vector<int> StoredLayer::listed(Experts experts) const {
  std::vector<int> list(experts.begin(), experts.end());
  for (int expert = 0; experts.empty() && expert < architecture_.experts; ++expert)
    list.push_back(expert);
  for (const int expert : list) {
    if (expert < 0 || expert >= architecture_.experts)
      fail(ErrorCode::InvalidArgument, "Checkpoint: expert ", expert, " is not below ",
           architecture_.experts);
  }
  return list;
}

std::vector<StoredMatrix> StoredLayer::matrices(std::span<const Role> roles,
                                                Experts experts) const {
  std::vector<StoredMatrix> all;
  for (const int expert : listed(experts)) {
    for (const Role role : roles) all.push_back(matrix(role, expert));
  }
  return all;
}

Array StoredLayer::all_biases(std::span<const Role> roles, i64 width, Experts experts) const {
  const std::vector<int> list = listed(experts);
  Array all(DType::Float32, {std::ssize(list), std::ssize(roles) * width});
  auto* next = static_cast<float*>(all.data());
  for (const int expert : list) {
    for (const Role role : roles) {
      copy(bias(role, expert), Tensor(next, DType::Float32, {width}));
      next += width;
    }
  }
  return all;
}

LayerExtras StoredLayer::extras(const LoadOptions& options, Experts experts) const {
  LayerExtras extras;
  if (selection_bias_ != nullptr) extras.selection_bias = load_floats(*selection_bias_);
  if (expert_scales_ != nullptr) extras.expert_scales = load_floats(*expert_scales_);
  if (router_bias_ != nullptr) extras.router_bias = load_floats(*router_bias_);
  if (architecture_.storage.biases) {
    extras.gate_up_bias = all_biases(first_roles(), architecture_.intermediate, experts);
    extras.down_bias = all_biases(kDown, architecture_.hidden, experts);
  }
  if (shared_.empty()) return extras;
  const StoredWeight& routed = routed_[0].weights[0];
  const StoredWeight& down = shared_[first_roles().size()];
  extras.shared = {
      load_weight(shared_first(),
                  {first_rows(architecture_.shared_intermediate), architecture_.hidden},
                  for_shared(options, shared_[0], routed)),
      load_weight(down, for_shared(options, down, routed))};
  if (architecture_.storage.shared_gate) extras.shared_gate = values_of(shared_.back());
  return extras;
}

}  // namespace turnout::checkpoint
