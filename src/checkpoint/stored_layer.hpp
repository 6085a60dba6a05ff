#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "checkpoint/family.hpp"
#include "checkpoint/layer_parts.hpp"
#include "checkpoint/load.hpp"
#include "checkpoint/weight_finder.hpp"

namespace turnout::checkpoint {

/// What the names of a layer's MoE tensors start with, such as "model.layers.3.mlp.".
[[nodiscard]] std::string block_prefix(const TensorStore& store, const Architecture& architecture,
                                       int layer);

/// Each prefix, such as "model.layers.3.mlp.", under which experts seem to be stored.
[[nodiscard]] std::set<std::string> expert_prefixes(const TensorStore& store);

/// Experts without a gate have one first matrix, which both Gate and Up name.
enum class Role : std::uint8_t { Gate, Up, Down };

/// The tensors of one MoE layer, checked against the config from their headers alone.
class StoredLayer {
 public:
  StoredLayer(const WeightFinder& finder, const Architecture& architecture, int layer)
      : StoredLayer(finder, architecture, block_prefix(finder.store, architecture, layer)) {}
  StoredLayer(const WeightFinder& finder, const Architecture& architecture, std::string prefix);

  [[nodiscard]] const std::string& prefix() const noexcept { return prefix_; }
  [[nodiscard]] std::vector<const StoredWeight*> weights() const;
  /// The tensors that it applies beside its weights.
  [[nodiscard]] std::vector<const StoredTensor*> biases() const;
  /// Of its weights in memory, in the formats that they are stored in.
  [[nodiscard]] i64 loaded_bytes() const;
  /// The block's other tensors.
  [[nodiscard]] std::vector<const StoredTensor*> unused(const TensorStore& store) const;

  /// Whether each expert's three matrices are tensors of their own.
  [[nodiscard]] bool is_split() const noexcept {
    return routed_.size() == 3 && !routed_[0].weights[0].is_stack();
  }
  /// Those of an expert's first GEMM.
  [[nodiscard]] std::span<const Role> first_roles() const;
  [[nodiscard]] StoredMatrix matrix(Role role, i64 expert) const;
  /// float32, for a family that has biases.
  [[nodiscard]] Array bias(Role role, i64 expert) const;

  /// float32 [E,H], on the CPU. It takes the experts' input, even where the model's own does not.
  [[nodiscard]] Array router() const;
  /// Some of the experts, in this order. Empty means all.
  using Experts = std::span<const int>;

  /// Throws what loading the routed experts would, if the options are at fault.
  void check(const LoadOptions& options) const;
  /// The stacks [E,2I,H], or [E,I,H] without a gate, and [E,H,I].
  [[nodiscard]] Weight gate_up(const LoadOptions& options, Experts experts = {}) const;
  [[nodiscard]] Weight down(const LoadOptions& options, Experts experts = {}) const;
  /// One expert's two matrices.
  [[nodiscard]] std::vector<Weight> expert(const LoadOptions& options, int index) const;
  [[nodiscard]] LayerExtras extras(const LoadOptions& options, Experts experts = {}) const;

  /// A single stack, or a weight for each expert. Any biases are stored likewise.
  struct Projection {
    std::vector<StoredWeight> weights;
    std::vector<const StoredTensor*> biases;
    /// The codes of a flattened stack, with three axes.
    std::shared_ptr<const StoredTensor> unflattened;
  };

 private:
  [[nodiscard]] const Projection& projection_of(Role role) const;
  [[nodiscard]] i64 first_rows(i64 width) const { return std::ssize(first_roles()) * width; }
  [[nodiscard]] std::vector<StoredMatrix> shared_first() const;
  [[nodiscard]] std::vector<int> listed(Experts experts) const;
  [[nodiscard]] std::vector<StoredMatrix> matrices(std::span<const Role> roles,
                                                   Experts experts = {}) const;
  [[nodiscard]] Array all_biases(std::span<const Role> roles, i64 width, Experts experts) const;

  const Architecture& architecture_;
  std::string prefix_;
  StoredWeight router_;
  const StoredTensor* router_bias_ = nullptr;
  const StoredTensor* selection_bias_ = nullptr;
  const StoredTensor* expert_scales_ = nullptr;
  const StoredTensor* router_scale_ = nullptr;
  const StoredTensor* input_norm_ = nullptr;
  std::vector<Projection> routed_;    ///< Gate and up, or the two fused; then down.
  std::vector<StoredWeight> shared_;  ///< Any gate, up and down, and then any gate of its output.
};

}  // namespace turnout::checkpoint
