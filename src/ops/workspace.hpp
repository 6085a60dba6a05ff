// The workspace that one call needs for exactly these tensors: less than the public bounds, which
// allow for any strides, and often none. Each checks its arguments as the call itself does.
#pragma once

#include <cstddef>
#include <optional>

#include "turnout/moe.hpp"
#include "turnout/tensor.hpp"
#include "turnout/weight.hpp"

namespace turnout::ops {

[[nodiscard]] std::size_t workspace_for_linear(const Tensor& x, const Weight& weight,
                                               const std::optional<Tensor>& bias,
                                               const Tensor& out);

[[nodiscard]] std::size_t workspace_for_moe(const MoE& layer, const Tensor& x, const Tensor& out);

[[nodiscard]] std::size_t workspace_for_route(const MoE& layer, const Tensor& x, const Tensor& ids,
                                              const Tensor& weights);

[[nodiscard]] std::size_t workspace_for_experts(const MoE& layer, const Tensor& x,
                                                const Tensor& ids, const Tensor& weights,
                                                const Tensor& out);

}  // namespace turnout::ops
