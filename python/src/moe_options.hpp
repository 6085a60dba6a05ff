// A layer's arguments, with the classes Routing and Activation.
#pragma once

#include <optional>
#include <string_view>

#include "errors.hpp"
#include "operands.hpp"
#include "turnout/moe.hpp"
#include "types.hpp"

namespace turnout::python {

/// A constructor's tensors, of which there may be none. The first decides the stream.
class LazyOperands {
 public:
  LazyOperands(std::string_view operation, nb::handle stream)
      : operation_(operation), stream_(stream) {}

  /// Empty for None.
  [[nodiscard]] std::optional<Tensor> add_optional(std::string_view name, nb::handle tensor);
  [[nodiscard]] Tensor add(std::string_view name, nb::handle tensor);

  [[nodiscard]] std::string_view operation() const { return operation_; }
  [[nodiscard]] Stream stream() const { return operands_ ? operands_->stream() : nullptr; }

 private:
  std::string_view operation_;
  nb::handle stream_;
  std::optional<Operands> operands_;
};

/// What the constructors of MoE and ParallelMoE share.
struct LayerParts {
  LayerParts(std::string_view operation, nb::handle router, nb::handle gate_up, nb::handle down,
             int top_k, nb::handle routing, nb::handle activation, nb::handle biases,
             nb::handle shared, nb::handle stream);

  const Weight& gate_up;
  const Weight& down;
  const MoEOptions options;
  LazyOperands operands;
  const Tensor router;
  const MoEExtras extras;
};

// Each takes None, an instance, or the name of a kind.
[[nodiscard]] Routing parse_routing(nb::handle routing, std::string_view operation);
[[nodiscard]] Activation parse_activation(nb::handle activation, std::string_view operation);

/// The keywords of Experts' constructor.
struct ExpertsParts {
  ExpertsParts(nb::handle activation, nb::handle biases, nb::handle shared, bool weights_on_input,
               nb::handle stream);

  LazyOperands operands;
  ExpertsOptions options;
};

/// A call of `router`, under the name `operation`.
[[nodiscard]] Returns<"tuple[_T, _T]"> route_with(std::string_view operation, const Router& router,
                                                  LikeArg x, TensorArg out, StreamArg stream,
                                                  TensorArg workspace,
                                                  const Numerics& numerics = {});
/// A call of `experts`. With `partial`, the result has the type of one rank's terms of a sum.
[[nodiscard]] ReturnsLike call_experts(const Experts& experts, LikeArg x, TensorArg ids,
                                       TensorArg weights, TensorArg expert_map, TensorArg out,
                                       StreamArg stream, TensorArg workspace,
                                       const Numerics& numerics, bool partial);

void bind_moe_options(nb::module_& module);

}  // namespace turnout::python
