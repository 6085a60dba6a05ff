#include "turnout/moe.hpp"

#include <algorithm>
#include <iterator>
#include <utility>

#include "base/fail.hpp"
#include "moe/calls.hpp"
#include "moe/moe_data.hpp"
#include "moe/parameters.hpp"
#include "moe/pieces.hpp"
#include "ops/invocation.hpp"
#include "weight/parts.hpp"
#include "weight/weight_data.hpp"

namespace turnout {
namespace {

using detail::ExpertsData;
using detail::Logits;
using detail::RouterData;

std::vector<float> router_rows(const RouterData::Contents& router) {
  return detail::joined_rows(router.logits.weight, router.logits.count, 0, router.experts);
}

std::vector<float> gate_row(const Logits& gate) {
  return detail::joined_rows(gate.weight, gate.count, gate.count - 1, 1);
}

/// Both on `device`, and both with the same weight for their logits if the shared expert is gated.
std::pair<Router, Experts> with_logits(RouterData::Contents router, ExpertsData::Contents experts,
                                       const Logits& logits, Device device) {
  router.logits = {logits.weight.to(device), logits.count};
  if (experts.shared && experts.shared->gate) experts.shared->gate = router.logits;
  return {RouterData::make(std::move(router), device),
          ExpertsData::make(std::move(experts), device)};
}

/// Makes any gate of the shared expert the router's last logit, so that it costs no launch.
std::pair<Router, Experts> as_one_layer(const Router& router, const Experts& experts) {
  if (router.num_experts() != experts.num_experts() ||
      router.hidden_size() != experts.hidden_size()) {
    fail(ErrorCode::InvalidArgument, "MoE: router has shape ",
         Dims{router.num_experts(), router.hidden_size()}, ", but for these experts it must be ",
         Dims{experts.num_experts(), experts.hidden_size()});
  }
  if ((router.routing().kind == Routing::Kind::SigmoidInput) != experts.weights_on_input()) {
    fail(ErrorCode::InvalidArgument, "MoE: the experts' weights_on_input is ",
         experts.weights_on_input() ? "true" : "false",
         ", but must be true for sigmoid_input routing, and only for that");
  }
  const RouterData::Contents& own = RouterData::of(router).contents;
  const Logits* const gate = ExpertsData::of(experts).gate();
  const auto memory = [](const Logits& logits) {
    return detail::WeightData::of(logits.weight).packed().data;
  };
  if (gate == nullptr ? own.logits.count == own.experts : memory(*gate) == memory(own.logits))
    return {router.device() == experts.device() ? router : router.to(experts.device()), experts};
  std::vector<float> rows = router_rows(own);
  if (gate != nullptr) std::ranges::copy(gate_row(*gate), std::back_inserter(rows));
  const i64 hidden = router.hidden_size();
  return with_logits(own, ExpertsData::of(experts).contents,
                     {detail::split_rows(rows, hidden), std::ssize(rows) / hidden},
                     experts.device());
}

backend::ExpertsOp routed_alone(const MoE& layer) {
  return {ExpertsData::of(layer.parts().second).packed, layer.options().top_k};
}

Array as_array(const std::vector<float>& rows, i64 width) {
  Array array(DType::Float32, {std::ssize(rows) / width, width});
  std::ranges::copy(rows, static_cast<float*>(array.data()));
  return array;
}

}  // namespace

std::pair<Router, Experts> detail::layer_parts(const Tensor& router, const Weight& gate_up,
                                               const Weight& down, const MoEOptions& options,
                                               const MoEExtras& extras, Stream stream,
                                               bool is_share) {
  const MoEBiases& biases = extras.biases;
  ExpertsData::Contents experts =
      ExpertsData::read("MoE", gate_up, down,
                        {options.activation,
                         {biases.gate_up, biases.down},
                         extras.shared,
                         options.routing.kind == Routing::Kind::SigmoidInput},
                        stream);
  const Dims shape = down.shape();
  const i64 routed = is_share && router.rank() == 2 ? router.shape()[0] : shape[0];
  ops::Checks{"MoE", down.device()}.shape("router", router, {routed, shape[1]}, "down", shape);
  RouterData::Contents rule = RouterData::read("MoE", router, options.top_k, options.routing,
                                               biases.router, biases.selection, stream);
  rule.expert_scales = ParameterReader{"MoE", "router", router.shape(), stream}.bias(
      "expert_scales", biases.expert_scales, {routed}, routed, routed);
  return {RouterData::make(std::move(rule), down.device()),
          ExpertsData::make(std::move(experts), down.device())};
}

backend::ExpertsOp detail::whole_layer(const MoE& layer) {
  backend::ExpertsOp op = routed_alone(layer);
  op.with_shared = op.experts.shared.has_value();
  op.router = &RouterData::of(layer.parts().first).packed;
  return op;
}

detail::LayerArguments detail::arguments_of(const MoE& layer) {
  const RouterData::Contents& router = RouterData::of(layer.parts().first).contents;
  const ExpertsData& data = ExpertsData::of(layer.parts().second);
  const ExpertsData::Contents& experts = data.contents;
  const i64 count = layer.num_experts();
  const i64 hidden = layer.hidden_size();
  const i64 width = layer.intermediate_size();
  const int inputs = traits_of(data.packed.activation).inputs;
  const auto unpadded_first = [&](const Weight& first, const Weight& down) {
    const Weight host = first.to(Device::cpu());
    return inputs == 1 ? host : unpad_halves(host, down.shape()[-1]);
  };
  LayerExtras extras = {unpadded(router.bias, count, {count}),
                        unpadded(router.selection_bias, count, {count}),
                        unpadded(experts.first_bias, width, {count, inputs * width}),
                        unpadded(experts.down_bias, hidden, {count, hidden}),
                        {},
                        std::nullopt,
                        unpadded(router.expert_scales, count, {count})};
  if (const auto& shared = experts.shared)
    extras.shared = {unpadded_first(shared->first, shared->down), shared->down.to(Device::cpu())};
  if (data.gate() != nullptr) extras.shared_gate = as_array(gate_row(*data.gate()), hidden);
  return {as_array(router_rows(router), hidden), unpadded_first(experts.first, experts.down),
          experts.down.to(Device::cpu()), extras};
}

std::size_t ops::moe(const MoE& layer, const Tensor& x, const Tensor& out, const Request& request) {
  return run_experts("MoE", layer.device(), detail::whole_layer(layer), x, nullptr, out, request);
}

std::size_t ops::experts(const MoE& layer, const Tensor& x, const Tensor& ids,
                         const Tensor& weights, const Tensor& out, const Request& request) {
  const std::optional<Tensor> no_map;
  const Choices choices = {ids, weights, no_map};
  return run_experts("MoE.experts", layer.device(), routed_alone(layer), x, &choices, out, request);
}

MoE::MoE(const Tensor& router, const Weight& gate_up, const Weight& down, const MoEOptions& options,
         const MoEExtras& extras, Stream stream)
    : MoE(std::make_from_tuple<MoE>(
          detail::layer_parts(router, gate_up, down, options, extras, stream))) {}

MoE::MoE(const Router& router, const Experts& experts)
    : parts_(as_one_layer(router, experts)),
      options_{router.top_k(), router.routing(), experts.activation()} {}

void MoE::operator()(const Tensor& x, const Tensor& out, const Context& context) const {
  ops::moe(*this, x, out, {context});
}

void MoE::route(const Tensor& x, const Tensor& ids, const Tensor& weights,
                const Context& context) const {
  ops::route("MoE.route", parts_.first, x, ids, weights, {context});
}

void MoE::experts(const Tensor& x, const Tensor& ids, const Tensor& weights, const Tensor& out,
                  const Context& context) const {
  ops::experts(*this, x, ids, weights, out, {context});
}

std::size_t MoE::workspace_bytes(std::int64_t max_tokens, const Numerics& numerics) const {
  // The whole layer's scratch includes that of `route` and of `experts`.
  const backend::ExpertsOp op = detail::whole_layer(*this);
  const ops::Checks check{"MoE.workspace_bytes", device()};
  check.token_count(max_tokens, op.token_slots());
  const backend::Backend& backend = check.backend(numerics);
  max_tokens = std::min(max_tokens, ops::piece_tokens(num_experts(), numerics));
  if (max_tokens == 0) return 0;
  return ops::with_alignment_slack(
      ops::layer_staging_bytes(device(), max_tokens, hidden_size(), op.top_k) +
      backend.experts_scratch_bytes(op, max_tokens));
}

void MoE::prepare(DType dtype, std::int64_t max_tokens, const Numerics& numerics) const {
  const backend::ExpertsOp whole = detail::whole_layer(*this);
  const ops::Checks check{"MoE.prepare", device()};
  check.activation_dtype("dtype", dtype);
  check.token_count(max_tokens, whole.token_slots());
  const backend::Backend& backend = check.backend(numerics);
  max_tokens = std::min(max_tokens, ops::piece_tokens(num_experts(), numerics));
  if (max_tokens == 0) return;
  for (const backend::ExpertsOp& op : {whole, routed_alone(*this)})
    backend.prepare_experts(op, dtype, dtype, max_tokens);
  parts_.first.prepare(dtype, max_tokens, numerics);
}

MoE MoE::to(Device device) const {
  const RouterData::Contents& router = RouterData::of(parts_.first).contents;
  return std::make_from_tuple<MoE>(
      with_logits(router, ExpertsData::of(parts_.second).contents, router.logits, device));
}

Device MoE::device() const noexcept { return parts_.second.device(); }
std::int64_t MoE::num_experts() const noexcept { return parts_.second.num_experts(); }
std::int64_t MoE::hidden_size() const noexcept { return parts_.second.hidden_size(); }
std::int64_t MoE::intermediate_size() const noexcept { return parts_.second.intermediate_size(); }

std::size_t MoE::nbytes() const noexcept {
  const Logits* const in_both = ExpertsData::of(parts_.second).gate();
  return parts_.first.nbytes() + parts_.second.nbytes() -
         (in_both != nullptr ? in_both->weight.nbytes() : 0);
}

}  // namespace turnout
