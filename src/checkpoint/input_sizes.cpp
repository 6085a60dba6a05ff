#include "checkpoint/input_sizes.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <span>
#include <string_view>

#include "checkpoint/quantizing.hpp"
#include "checkpoint/stored_layer.hpp"
#include "weight/tensor_rows.hpp"

namespace turnout::checkpoint {
namespace {

constexpr auto kAttentionInputs = std::to_array<std::string_view>(
    {"q_proj", "k_proj", "v_proj", "qkv_proj", "q_a_proj", "kv_a_proj_with_mqa"});
constexpr auto kFeedForwardInputs = std::to_array<std::string_view>(
    {"gate_proj", "up_proj", "w1", "w3", "gate_up_proj", "input_linear"});

/// Sums over the rows of a layer's first gates.
class GateSums {
 public:
  explicit GateSums(i64 columns)
      : sums_(round_up(columns, quant::kStepColumns)), columns_(columns) {}

  [[nodiscard]] bool has_enough() const { return rows_ >= kEnoughRows; }

  void add(const StoredMatrix& gate) {
    if (gate.weight->shape[-1] != columns_) return;
    const Array values = blaming_the_file([&] { return dense_values(gate); });
    const quant::StridedRows rows = detail::rows_of(values);
    for (i64 row = 0; row < gate.rows.count && !has_enough(); ++row, ++rows_) {
      const quant::StridedRow own = rows.row(0, row);
      quant::Step<float> squares = {};
      for (i64 column = 0; column < columns_; column += quant::kStepColumns) {
        const quant::Step<float> step = own.numbers(column);
        for (int i = 0; i < quant::kStepColumns; ++i) {
          sums_[column + i] += step.at[i];
          squares.at[i] += step.at[i] * step.at[i];
        }
      }
      for (const float square : squares.at) squares_ += square;
    }
  }

  /// Empty unless the mean row stands out from the mean of as many unrelated rows.
  [[nodiscard]] std::vector<float> sizes() const {
    double total = 0;
    for (const float sum : sums_) total += double{sum} * sum;
    if (!std::isfinite(total) || !(total > 2 * squares_)) return {};
    const double typical = total / static_cast<double>(columns_);
    std::vector<float> sizes;
    for (const float sum : std::span(sums_).first(columns_))
      sizes.push_back(static_cast<float>(std::sqrt(2 + double{sum} * sum / typical)));
    return sizes;
  }

 private:
  static constexpr i64 kEnoughRows = 8192;

  std::vector<float> sums_;
  i64 columns_;
  i64 rows_ = 0;
  double squares_ = 0;
};

/// `block` is such as "model.layers.3.mlp.".
void add_gates(const WeightFinder& finder, const Json& config, const std::string& block,
               GateSums& sums) {
  const auto add = [&](const std::string& module) {
    if (sums.has_enough() || !finder.has(module)) return false;
    const StoredWeight gate = finder.find(module);
    if (!gate.is_stack()) sums.add(StoredMatrix(gate));
    return true;
  };
  for (const char* name : {"gate_proj", "w1"}) {
    add(block + name);
    int expert = 0;
    while (add(concat(block, "experts.", expert, '.', name))) ++expert;
  }
  // Only a family's row tells which of a stack's rows are the gate's.
  const bool stacked =
      finder.has(block + "experts.gate_up_proj") || finder.has(block + "input_linear");
  if (!stacked || !is_known_family(config)) return;
  const Architecture architecture = read_architecture(config);
  const StoredLayer layer(finder, architecture, block);
  for (i64 expert = 0; expert < architecture.experts && !sums.has_enough(); ++expert)
    sums.add(layer.matrix(Role::Gate, expert));
}

/// Gates that cannot be loaded show nothing, and must not keep another module from loading.
std::vector<float> gate_sizes(const WeightFinder& finder, const Json& config,
                              const std::string& layer, i64 columns) {
  GateSums sums(columns);
  try {
    for (const char* block : {"mlp.", "block_sparse_moe.", "feed_forward."})
      add_gates(finder, config, layer + block, sums);
  } catch (const Error& error) {
    if (error.code() != ErrorCode::Checkpoint) throw;
    return {};
  }
  return sums.sizes();
}

/// A norm's factors over their median, with a floor. Empty if they are not stored as they are
/// applied: some models store each less one, which many negative ones give away.
std::vector<float> norm_factors(const TensorStore& store, const std::string& name, i64 columns) {
  if (!store.contains(name)) return {};
  const StoredTensor& tensor = store.at(name);
  if (tensor.shape != Dims{columns} || !tensor.dtype || !detail::is_float(*tensor.dtype)) return {};
  const Array stored = load_floats(tensor);
  const std::span values(static_cast<const float*>(stored.data()), columns);
  std::vector<float> factors(values.begin(), values.end());
  std::ranges::sort(factors);
  if (!(factors[columns / 16] > 0)) return {};
  const double median = factors[columns / 2];
  std::ranges::transform(values, factors.begin(), [&](float value) {
    const double factor = std::min(std::abs(value) / median, 256.0);
    return static_cast<float>(std::sqrt(factor * factor + 1.0 / 32));
  });
  return factors;
}

std::vector<float> attention_sizes(const TensorStore& store, const std::string& layer,
                                   std::vector<float> sizes, i64 columns) {
  // With this one, `post_attention_layernorm` is on attention's output.
  if (store.contains(layer + "pre_feedforward_layernorm.weight")) return sizes;
  const auto first = norm_factors(store, layer + "input_layernorm.weight", columns);
  const auto second = norm_factors(store, layer + "post_attention_layernorm.weight", columns);
  if (first.empty() || second.empty() || first == second) return sizes;
  sizes.resize(columns, 1);
  for (i64 column = 0; column < columns; ++column) sizes[column] *= first[column] / second[column];
  return sizes;
}

}  // namespace

std::vector<float> InputSizes::guess(const WeightFinder& finder, const Json& config,
                                     const StoredWeight& weight) const {
  const std::string& module = weight.module;
  const std::string_view own = std::string_view(module).substr(module.rfind('.') + 1);
  const bool attends = std::ranges::count(kAttentionInputs, own) > 0;
  const i64 columns = weight.shape[-1];
  if (!decoder_layer_of(module) || columns == 0 ||
      (!attends && std::ranges::count(kFeedForwardInputs, own) == 0))
    return {};
  constexpr std::string_view kLayers = "layers.";
  const std::string prefix =
      module.substr(0, module.find('.', module.find(kLayers) + kLayers.size()) + 1);

  const std::scoped_lock lock(mutex_);
  auto found = layers_.find({prefix, columns});
  if (found == layers_.end())
    found = layers_.emplace(std::pair(prefix, columns), gate_sizes(finder, config, prefix, columns))
                .first;
  return attends ? attention_sizes(finder.store, prefix, found->second, columns) : found->second;
}

}  // namespace turnout::checkpoint
