#include "turnout/projections.hpp"

#include <array>

#include "ops/projections.hpp"

namespace turnout {

void linear_add(const Tensor& x, const Weight& weight, const Tensor& residual,
                const Context& context) {
  ops::launch(ops::LinearAdd{x, weight, residual}, residual, context);
}

void linear_pair(const Tensor& x, const Weight& weight0, const Weight& weight1, const Tensor& out0,
                 const Tensor& out1, const Context& context) {
  ops::launch(ops::LinearPair{x, weight0, weight1}, std::array{out0, out1}, context);
}

void linear_swiglu(const Tensor& x, const Weight& weight, const Tensor& out,
                   const Context& context) {
  ops::launch(ops::LinearSwiglu{x, weight}, out, context);
}

void attn_input_proj(const Tensor& x, const Weight& weight, std::span<const Tensor> outs,
                     const Context& context) {
  ops::launch(ops::AttnInputProj{x, weight, {}}, outs, context);
}

void gdn_input_proj(const Tensor& x, const Weight& weight, const std::optional<CausalConv>& conv,
                    const Tensor& qkv, const Tensor& z, const Context& context) {
  const std::array outs{qkv, z};
  if (!conv) return ops::launch(ops::GdnInputProj{x, weight, {}, {}, {}, {}, {}}, outs, context);
  const auto& [taps, state, slots, offsets] = *conv;
  ops::launch(ops::GdnInputProj{x, weight, {}, taps, state, slots, offsets}, outs, context);
}

void dynamic_grouped_conv(const Tensor& u, const Tensor& base, const Tensor& delta,
                          const Tensor& out, const Context& context) {
  ops::launch(ops::DynamicGroupedConv{u, base, delta}, out, context);
}

void linear_dynamic_grouped_conv_add(const Tensor& x, const Weight& weight, const Tensor& base,
                                     const Tensor& delta, const Tensor& residual,
                                     const Context& context) {
  ops::launch(ops::LinearDynamicGroupedConvAdd{x, weight, base, delta, residual}, residual,
              context);
}

std::size_t projection_workspace_bytes(const Weight& weight, std::int64_t max_tokens,
                                       const Numerics& numerics) {
  const ops::Checks check{"projection_workspace_bytes", weight.device()};
  const quant::Layout layout = check.matrix(weight).layout;
  check.token_count(max_tokens);
  const backend::Backend& backend = check.backend(numerics);
  if (max_tokens == 0 || layout.rows == 0) return 0;
  Arena post_op_input;
  backend::take_post_op_input(post_op_input, DType::Float32, max_tokens, layout.rows);
  // Each output is staged by itself, and so is rounded up by itself.
  return ops::with_alignment_slack(
      ops::activation_staging_bytes(check.device, max_tokens, layout.columns, layout.rows) +
      backend::kMaxTargets * Arena::kAlignment +
      ops::coefficient_staging_bytes(max_tokens, layout.rows) + post_op_input.used() +
      backend.linear_scratch_bytes(layout, max_tokens));
}

std::size_t dynamic_grouped_conv_workspace_bytes(std::int64_t width, std::int64_t max_tokens) {
  const ops::Checks check{"dynamic_grouped_conv_workspace_bytes", {}};
  check.token_count(max_tokens);
  check.count("columns", width);
  return ops::with_alignment_slack(2 * ops::staging_bytes(max_tokens, width, DType::Float32) +
                                   ops::coefficient_staging_bytes(max_tokens, width));
}

}  // namespace turnout
