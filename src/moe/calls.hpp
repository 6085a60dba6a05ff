// The calls of a router, experts and a layer. Errors start with `operation`.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string_view>

#include "backend/common/layer.hpp"
#include "ops/operator.hpp"
#include "turnout/moe.hpp"
#include "turnout/parallel.hpp"

namespace turnout::ops {

std::size_t route(std::string_view operation, const Router& router, const Tensor& x,
                  const Tensor& ids, const Tensor& weights, const Request& request);

/// A caller's own routing.
struct Choices {
  const Tensor& ids;
  const Tensor& weights;
  const std::optional<Tensor>& expert_map;
};

/// `choices` is null if `op` has a router. With `partial`, `out` is of `Backend::partial_dtype`.
std::size_t run_experts(std::string_view operation, Device device, backend::ExpertsOp op,
                        const Tensor& x, const Choices* choices, const Tensor& out,
                        const Request& request, bool partial = false);

std::size_t experts(const Experts& experts, const Tensor& x, const Choices& choices,
                    const Tensor& out, const Request& request, bool partial = false);
std::size_t moe(const MoE& layer, const Tensor& x, const Tensor& out, const Request& request);
std::size_t experts(const MoE& layer, const Tensor& x, const Tensor& ids, const Tensor& weights,
                    const Tensor& out, const Request& request);

std::size_t moe(const ParallelMoE& layer, const Tensor& x, const Tensor& out,
                const Request& request, std::int64_t total_tokens);
std::size_t experts(const ParallelMoE& layer, const Tensor& x, const Tensor& ids,
                    const Tensor& weights, const Tensor& out, const Request& request,
                    std::int64_t total_tokens);

}  // namespace turnout::ops
