// The state of a Router and of Experts: their memory, and the back ends' view of it.
#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <string_view>
#include <utility>
#include <vector>

#include "backend/common/layer.hpp"
#include "turnout/moe.hpp"

namespace turnout::detail {

/// The weight of `backend::LogitWeights`.
struct Logits {
  Weight weight;
  i64 count;
};

struct RouterData {
  struct Contents {
    int top_k;
    Routing routing;
    i64 experts;
    Logits logits;  ///< In a layer, the gate of a shared expert comes after the experts'.
    std::optional<Array> bias = {};
    std::optional<Array> selection_bias = {};
    std::optional<Array> expert_scales = {};
  };

  /// Checks the arguments of Router's constructor. Errors start with `operation`.
  [[nodiscard]] static Contents read(std::string_view operation, const Tensor& router, int top_k,
                                     const Routing& routing, const std::optional<Tensor>& bias,
                                     const std::optional<Tensor>& selection_bias, Stream stream);
  /// The contents are copied only if they are not on `device`.
  [[nodiscard]] static Router make(Contents contents, Device device);
  static const RouterData& of(const Router& router) { return *router.data_; }

  RouterData(Contents given, Device device);

  Contents contents;
  backend::PackedRouter packed;
};

struct ExpertsData {
  struct Shared {
    Weight first;
    Weight down;
    /// Its last logit is the gate. In a layer it is the router's weight, so one GEMM makes both.
    std::optional<Logits> gate = {};
  };

  struct Contents {
    Activation activation;
    bool weights_on_input;
    Weight first;
    Weight down;
    std::optional<Array> first_bias = {};
    std::optional<Array> down_bias = {};
    std::optional<Shared> shared = {};
  };

  // As RouterData's.
  [[nodiscard]] static Contents read(std::string_view operation, const Weight& first,
                                     const Weight& down, const ExpertsOptions& options,
                                     Stream stream);
  [[nodiscard]] static Experts make(Contents contents, Device device);
  static const ExpertsData& of(const Experts& experts) { return *experts.data_; }

  ExpertsData(Contents given, Device device);

  [[nodiscard]] const Logits* gate() const {
    return contents.shared && contents.shared->gate ? &*contents.shared->gate : nullptr;
  }

  Contents contents;
  backend::PackedExperts packed;
};

/// Checks the arguments of MoE's constructor. With `is_share`, the router may have other experts
/// than the weights.
[[nodiscard]] std::pair<Router, Experts> layer_parts(const Tensor& router, const Weight& gate_up,
                                                     const Weight& down, const MoEOptions& options,
                                                     const MoEExtras& extras, Stream stream,
                                                     bool is_share = false);

/// The call of the back end that is the whole layer.
[[nodiscard]] backend::ExpertsOp whole_layer(const MoE& layer);

/// What a layer has beside its router and its routed experts. The arrays are float32, on the CPU.
struct LayerExtras {
  std::optional<Array> router_bias;
  std::optional<Array> selection_bias;
  std::optional<Array> gate_up_bias;
  std::optional<Array> down_bias;
  std::vector<Weight> shared;  ///< Its gate_up and down, if there is a shared expert.
  std::optional<Array> shared_gate;
  std::optional<Array> expert_scales = {};
};

/// The arguments that make the same layer again, on the CPU.
struct LayerArguments {
  Array router;
  Weight gate_up;
  Weight down;
  LayerExtras extras;
};

[[nodiscard]] LayerArguments arguments_of(const MoE& layer);

}  // namespace turnout::detail
