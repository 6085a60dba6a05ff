#include "moe/parallel/share.hpp"

#include "base/fail.hpp"
#include "moe/parallel/fingerprint.hpp"
#include "weight/parts.hpp"

namespace turnout::ops {
namespace {

using detail::ExpertsData;
using detail::RouterData;

/// The shared expert is checked with the others, and then left out.
std::pair<Router, Experts> without_shared(const std::pair<Router, Experts>& parts) {
  ExpertsData::Contents routed = ExpertsData::of(parts.second).contents;
  routed.shared.reset();
  return {parts.first, ExpertsData::make(std::move(routed), parts.second.device())};
}

/// One expert, which a softmax weighs by 1, or a sigmoid by its gate.
MoE shared_part(const SharedExpert& shared, const Activation& activation, Stream stream) {
  static constexpr float kZero = 0;
  const i64 hidden = shared.down.shape()[0];
  const Tensor gate = shared.gate.value_or(Tensor(&kZero, DType::Float32, {hidden}, Dims{0}));
  const Routing routing = shared.gate ? Routing{Routing::Kind::SigmoidGroups, false} : Routing{};
  return {Tensor(gate.data(), gate.dtype(), {1, hidden}, {0, gate.strides()[-1]}, gate.device()),
          detail::as_stack(shared.gate_up),
          detail::as_stack(shared.down),
          {1, routing, activation},
          {},
          stream};
}

void add_layer(Fingerprint& print, const std::pair<Router, Experts>& parts) {
  const RouterData::Contents& router = RouterData::of(parts.first).contents;
  const ExpertsData::Contents& experts = ExpertsData::of(parts.second).contents;
  const Routing& routing = router.routing;
  const Activation& activation = experts.activation;
  print.add(static_cast<int>(routing.kind), routing.renormalize, routing.groups, routing.top_groups,
            routing.scale, static_cast<int>(activation.kind), activation.limit, activation.alpha,
            activation.beta, activation.gate_cap, activation.up_cap,
            parts.second.intermediate_size());
  for (const Weight& weight : {experts.first, experts.down})
    print.add(static_cast<int>(weight.format()), weight.group_size(),
              weight.layout().options().reordered);
  print.add_memory(router.logits.weight.dequantize());
  for (const std::optional<Array>& bias :
       {router.bias, router.selection_bias, router.expert_scales}) {
    if (bias) print.add_memory(*bias);
  }
  print.add(experts.first_bias.has_value(), experts.down_bias.has_value());
}

}  // namespace

Share::Share(const Tensor& router, const Weight& gate_up, const Weight& down,
             const MoEOptions& options, const MoEExtras& extras, Stream stream, u64 sample)
    : parts(without_shared(
          detail::layer_parts(router, gate_up, down, options, extras, stream, true))),
      options(options) {
  if (extras.shared) shared = shared_part(*extras.shared, options.activation, stream);
  Fingerprint print;
  print.mix(sample);
  add_layer(print, parts);
  if (shared) {
    add_layer(print, shared->parts());
    print.add_weight(extras.shared->gate_up).add_weight(extras.shared->down);
  }
  fingerprint = print.value();
}

void Share::require_experts(i64 count) const {
  if (experts().num_experts() == std::max<i64>(count, 1)) return;
  fail(ErrorCode::InvalidArgument, "gate_up and down hold ", experts().num_experts(),
       " experts, but the placement gives this rank ", count);
}

}  // namespace turnout::ops
