#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <utility>

#include "turnout/tensor.hpp"
#include "turnout/weight.hpp"

namespace turnout {

/// How router logits become experts and their weights. Ties go to the lower expert id.
struct Routing {
  enum class Kind : std::uint8_t {
    SoftmaxTopK,  ///< Softmax over all experts, then the best k.
    TopKSoftmax,  ///< The best k logits, then softmax over those.
    /// Sigmoid scores, to which the selection bias is added for choosing only. Groups of experts
    /// rank by the sum of their two best, and the best k come from the best groups.
    SigmoidGroups,
    /// The best k logits. Their sigmoids multiply the experts' inputs, and not their outputs.
    SigmoidInput,
  };

  Kind kind = Kind::SoftmaxTopK;
  /// Whether SoftmaxTopK and SigmoidGroups rescale a token's k weights to sum to one.
  bool renormalize = true;
  // For SigmoidGroups. The scale multiplies the weights last.
  int groups = 1;
  int top_groups = groups;
  float scale = 1;
};

/// What an expert makes of its gate g and its up projection u.
struct Activation {
  enum class Kind : std::uint8_t {
    SwiGlu,         ///< silu(g) u.
    ClampedSwiGlu,  ///< (u + beta) g sigmoid(alpha g), with g at most the limit, u within it.
    GeGlu,          ///< gelu(g) u.
    GeGluTanh,      ///< The same, with GELU's approximation by tanh.
    Relu2,          ///< max(u, 0)^2. There is no gate, so the first weight has I rows and not 2I.
    /// cap(g) sigmoid(g) cap(u), where a cap c makes c tanh(x / c) of x.
    SoftcappedSwiGlu,
  };

  Kind kind = Kind::SwiGlu;
  // For ClampedSwiGlu.
  float limit = 7;
  float alpha = 1.702F;
  float beta = 1;
  // For SoftcappedSwiGlu.
  float gate_cap = 4;
  float up_cap = 25;
};

struct MoEOptions {
  int top_k = 0;
  Routing routing = {};
  Activation activation = {};
};

/// Float tensors on any device, which the layer copies.
struct MoEBiases {
  std::optional<Tensor> router = std::nullopt;     ///< [E], added to the logits.
  std::optional<Tensor> selection = std::nullopt;  ///< [E], for SigmoidGroups.
  std::optional<Tensor> gate_up = std::nullopt;    ///< [E,2I], or [E,I] for Relu2.
  std::optional<Tensor> down = std::nullopt;       ///< [E,H].
  /// [E]. No bias, but a factor of each expert's routing weight, after any renormalization.
  std::optional<Tensor> expert_scales = std::nullopt;
};

/// An expert that every token uses, with the layer's activation and without biases.
struct SharedExpert {
  Weight gate_up;  ///< [2S,H], gate rows first, or [S,H] for Relu2.
  Weight down;     ///< [H,S].
  /// Float [H] or [1,H]. With it, sigmoid(gate x) multiplies the expert's output.
  std::optional<Tensor> gate = std::nullopt;
};

struct MoEExtras {
  MoEBiases biases = {};
  std::optional<SharedExpert> shared = std::nullopt;
};

namespace detail {
struct RouterData;
struct ExpertsData;
}  // namespace detail

// The three classes below are immutable, so any number of threads and streams may call them. Copies
// share their memory. A constructor's `stream` is the one that produced its tensors.

/// Chooses each token's experts, and weighs them.
class Router {
 public:
  /// `router` is float [E,H]. `bias` [E] is added to the logits, and `selection_bias` [E] is for
  /// SigmoidGroups. All are copied, to the device of `router`.
  Router(const Tensor& router, int top_k, const Routing& routing = {},
         const std::optional<Tensor>& bias = std::nullopt,
         const std::optional<Tensor>& selection_bias = std::nullopt, Stream stream = nullptr);

  /// For x [..., H], writes int32 `ids` and float32 `weights`, both [..., top_k], the best first.
  void operator()(const Tensor& x, const Tensor& ids, const Tensor& weights,
                  const Context& context) const;

  /// Enough workspace for a call with up to `max_tokens` rows.
  [[nodiscard]] std::size_t workspace_bytes(std::int64_t max_tokens) const;
  /// Compiles and loads, in parallel, the kernels for up to `max_tokens` rows.
  void prepare(DType dtype, std::int64_t max_tokens, const Numerics& numerics = {}) const;

  [[nodiscard]] Router to(Device device) const;

  [[nodiscard]] Device device() const noexcept;
  [[nodiscard]] std::int64_t num_experts() const noexcept;
  [[nodiscard]] std::int64_t hidden_size() const noexcept;
  [[nodiscard]] int top_k() const noexcept;
  [[nodiscard]] const Routing& routing() const noexcept;
  /// The memory that its weights hold.
  [[nodiscard]] std::size_t nbytes() const noexcept;

 private:
  friend struct detail::RouterData;
  explicit Router(std::shared_ptr<const detail::RouterData> data);

  std::shared_ptr<const detail::RouterData> data_;
};

/// Float tensors on any device, which are copied.
struct ExpertBiases {
  std::optional<Tensor> gate_up = std::nullopt;  ///< [E,2I], or [E,I] for Relu2.
  std::optional<Tensor> down = std::nullopt;     ///< [E,H].
};

struct ExpertsOptions {
  Activation activation = {};
  ExpertBiases biases = {};
  std::optional<SharedExpert> shared = std::nullopt;
  /// Whether the routing weights multiply the experts' inputs, and not their outputs.
  bool weights_on_input = false;
};

/// Experts that compute down(activation(first x)), for routing from anywhere.
class Experts {
 public:
  /// `first` is [E,2I,H], gate rows first, or [E,I,H] for Relu2. `down` is [E,H,I]. Both are used
  /// in place, except that a gated `first` is copied if I is no multiple of 64. To avoid that, give
  /// [E,2P,H], where P is I rounded up to 64, up rows start at P and the other rows are zero.
  Experts(const Weight& first, const Weight& down, const ExpertsOptions& options = {},
          Stream stream = nullptr);

  /// From x [..., H] to out [..., H]: each token's weighted sum, plus any shared expert. `ids` is
  /// int32 or int64 and `weights` float, both [..., top_k] for any top_k from 1 to 32. An id may
  /// repeat, and one outside [0,E) adds nothing.
  void operator()(const Tensor& x, const Tensor& ids, const Tensor& weights, const Tensor& out,
                  const Context& context) const;
  /// `expert_map` is int32 [global experts]: each id's index among these experts, or -1. An id
  /// outside it adds nothing.
  void operator()(const Tensor& x, const Tensor& ids, const Tensor& weights,
                  const std::optional<Tensor>& expert_map, const Tensor& out,
                  const Context& context) const;

  /// Enough workspace for a call with up to `max_tokens` rows and up to `top_k` ids for each.
  [[nodiscard]] std::size_t workspace_bytes(std::int64_t max_tokens, int top_k,
                                            const Numerics& numerics = {}) const;
  /// Compiles and loads, in parallel, the kernels for up to `max_tokens` rows of `top_k` ids.
  /// `global_experts` is the size of the calls' expert map, or 0 if they have none.
  void prepare(DType dtype, std::int64_t max_tokens, int top_k, std::int64_t global_experts = 0,
               const Numerics& numerics = {}) const;

  [[nodiscard]] Experts to(Device device) const;

  [[nodiscard]] Device device() const noexcept;
  [[nodiscard]] std::int64_t num_experts() const noexcept;
  [[nodiscard]] std::int64_t hidden_size() const noexcept;
  [[nodiscard]] std::int64_t intermediate_size() const noexcept;
  [[nodiscard]] const Activation& activation() const noexcept;
  [[nodiscard]] bool weights_on_input() const noexcept;
  /// The memory that its weights hold.
  [[nodiscard]] std::size_t nbytes() const noexcept;

 private:
  friend struct detail::ExpertsData;
  explicit Experts(std::shared_ptr<const detail::ExpertsData> data);

  std::shared_ptr<const detail::ExpertsData> data_;
};

/// A Mixture-of-Experts layer: a Router and its Experts, in fewer launches than the two in turn.
class MoE {
 public:
  /// `router` is as for Router, and `gate_up` and `down` as for Experts. The layer lives on the
  /// weights' device.
  MoE(const Tensor& router, const Weight& gate_up, const Weight& down, const MoEOptions& options,
      const MoEExtras& extras = {}, Stream stream = nullptr);
  /// It lives on the experts' device. They have `weights_on_input` for SigmoidInput, and only then.
  MoE(const Router& router, const Experts& experts);

  /// The whole layer: x [..., H] to out [..., H].
  void operator()(const Tensor& x, const Tensor& out, const Context& context) const;
  /// Writes int32 `ids` and float32 `weights`, both [..., top_k], the best expert first.
  void route(const Tensor& x, const Tensor& ids, const Tensor& weights,
             const Context& context) const;
  /// The routed experts alone, for int32 or int64 `ids` and float `weights`, both [..., top_k]. An
  /// id outside [0,E) adds nothing.
  void experts(const Tensor& x, const Tensor& ids, const Tensor& weights, const Tensor& out,
               const Context& context) const;

  /// Enough workspace for any of the three calls with up to `max_tokens` rows.
  [[nodiscard]] std::size_t workspace_bytes(std::int64_t max_tokens,
                                            const Numerics& numerics = {}) const;
  /// Compiles and loads, in parallel, the kernels for up to `max_tokens` rows.
  void prepare(DType dtype, std::int64_t max_tokens, const Numerics& numerics = {}) const;

  [[nodiscard]] MoE to(Device device) const;

  [[nodiscard]] Device device() const noexcept;
  [[nodiscard]] std::int64_t num_experts() const noexcept;
  [[nodiscard]] std::int64_t hidden_size() const noexcept;
  [[nodiscard]] std::int64_t intermediate_size() const noexcept;
  [[nodiscard]] const MoEOptions& options() const noexcept { return options_; }
  /// They share its memory. Unlike `experts`, the Experts add any shared expert.
  [[nodiscard]] const std::pair<Router, Experts>& parts() const noexcept { return parts_; }
  /// The memory that its weights hold.
  [[nodiscard]] std::size_t nbytes() const noexcept;

 private:
  std::pair<Router, Experts> parts_;
  MoEOptions options_;
};

}  // namespace turnout
