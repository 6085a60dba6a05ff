#include "backend/cuda/fused_experts.hpp"

#include <algorithm>

#include "backend/cuda/kernels/fused/params.cuh"
#include "backend/cuda/moe_kernels.hpp"
#include "backend/cuda/router.hpp"
#include "backend/cuda/source.hpp"

namespace turnout::gpu {
namespace {

/// What the blocks exchange, which is one range of memory to clear. The logits follow it.
struct FusedScratch {
  FusedScratch(Arena& arena, const backend::ExpertsOp& op, i64 tokens, int blocks)
      : group_tokens(std::min<i64>(tokens, kernels::kFragmentTokens)) {
    const std::size_t before = arena.used();
    claims = arena.take<kernels::Claims>(1);
    i64 floats = 0;
    const auto take = [&](i64 count) { return static_cast<u32>((floats += count) - count); };
    const auto product = [&](const quant::PackedWeight& weight) {
      return kernels::FusedProduct{
          .heads = take(tokens * op.token_slots() * weight.layout.padded_rows()),
          .tails = take(group_tokens * blocks * kernels::kWorkers * quant::kPanelRows)};
    };
    first = product(op.experts.first);
    down = product(op.experts.down);
    activated = take(tokens * op.token_slots() * op.experts.down.layout.chunks() *
                     quant::kChunkColumns / 2);
    parts = arena.take<float>(floats);
    exchanged_bytes = arena.used() - before;
    if (op.logits() != nullptr) logits = take_logits(arena, *op.logits(), tokens);
  }

  i64 group_tokens;
  kernels::Claims* claims;
  float* parts;
  u32 activated;
  kernels::FusedProduct first;
  kernels::FusedProduct down;
  std::size_t exchanged_bytes;
  Rows logits;
};

/// It allows for the largest grid at any token count, so that it grows no faster than the tokens.
std::size_t largest_scratch(const backend::ExpertsOp& op, i64 tokens, const Numerics& numerics) {
  for (i64 most = kernels::kMaxFusedTokens; most > 0; --most) {
    if (const int blocks = plan::most_fused_blocks(op, most, numerics); blocks > 0) {
      Arena counter;
      const FusedScratch scratch(counter, op, std::min(tokens, most), blocks);
      return counter.used();
    }
  }
  return 0;
}

kernels::Divisor divisor(i64 value) { return kernels::Divisor(static_cast<u32>(value)); }

kernels::FusedProduct with_weights(kernels::FusedProduct product, const quant::PackedWeight& routed,
                                   const quant::PackedWeight& shared, const float* bias) {
  return {divisor(routed.layout.chunks()),
          divisor(routed.layout.panels()),
          {routed.data, shared.data},
          {row_scales_of(routed), row_scales_of(shared)},
          bias,
          product.heads,
          product.tails};
}

cuda::KernelSource fused_layer_source(const backend::ExpertsOp& op, DType dtype, DType out_dtype,
                                      const plan::FusedPlan& plan) {
  const backend::PackedExperts& experts = op.experts;
  const auto product = [](DType type, const quant::PackedWeight& weight, const float* bias) {
    return concat(
        "{\n    using Half = ", half_name(type),
        ";\n    static constexpr auto kEncoding = ", encoding_name(weight.layout.encoding),
        ";\n    using Decoder = kernels::PackedDecoder<Half, kEncoding>;"
        "\n    static constexpr bool kBias = ",
        bias != nullptr, ";\n  }");
  };
  const std::string spec = concat(
      "struct Spec {\n  struct First ", product(dtype, experts.first, experts.first_bias),
      ";\n  struct Down ", product(kIntermediateType, experts.down, experts.down_bias),
      ";\n  using Routing = kernels::",
      op.router != nullptr ? fused_routing(select_kernel(op)) : fused_routing(sort_kernel(op)),
      ";\n  using Output = ", half_name(out_dtype),
      ";\n  static constexpr auto kActivation = backend::Epilogue(",
      static_cast<int>(experts.activation),
      ");\n  static constexpr bool kWeightsOnInput = ", experts.weights_on_input,
      ";\n  static constexpr bool kSharesActivation = ", plan.shares_activation,
      ";\n  static constexpr int kStageWeights = ", plan.stage_weights,
      ";\n  static constexpr int kPoolBytes = ", plan.pool_bytes, ";\n};\n");
  return kernel_source("turnout_layer", "fused/layer.cuh", kernels::kFusedBound, "FusedParams",
                       "FusedLayer<Spec>::run", plan.pool_bytes + kernels::kFusedTableBytes, 1,
                       spec);
}

}  // namespace

std::size_t fused_scratch_bytes(const backend::ExpertsOp& op, i64 tokens,
                                const Numerics& numerics) {
  if (!op.local()) return 0;
  // A layer's workspace also serves its routed experts alone, which may be fused where it is not.
  return std::max(largest_scratch(op, tokens, numerics),
                  largest_scratch({op.experts, op.top_k}, tokens, numerics));
}

FusedExperts::FusedExperts(const backend::ExpertsOp& op, DType out_dtype,
                           const plan::FusedPlan& plan, const LogitsKernel& logits,
                           const KernelOf& kernel_of)
    : plan_(plan),
      logits_config_(logits),
      logits_(kernel_of(logits.source())),
      layer_(kernel_of(fused_layer_source(op, logits.dtype, out_dtype, plan))) {}

void FusedExperts::run(const backend::ExpertsOp& op, const backend::ExpertsOperands& operands,
                       const Rows& shared_results, backend::Call call) const {
  const backend::PackedExperts& experts = op.experts;
  const Rows& x = operands.x;
  const FusedScratch scratch(call.scratch, op, x.count, plan_.blocks);
  const std::span cleared(reinterpret_cast<std::byte*>(scratch.claims), scratch.exchanged_bytes);
  launch(*logits_, logits_config_, {op.logits(), x, scratch.logits, cleared}, call.stream);

  const i64 fours = ceil_div(experts.hidden(), 4);
  const kernels::SortParams given = {.ids = operands.ids.data,
                                     .wide_ids = operands.ids.dtype == DType::Int64,
                                     .weights = any_floats(operands.weights)};
  const kernels::FusedParams params = {
      .first =
          with_weights(scratch.first, experts.first,
                       experts.shared ? experts.shared->first : experts.first, experts.first_bias),
      .down = with_weights(scratch.down, experts.down,
                           experts.shared ? experts.shared->down : experts.down, experts.down_bias),
      .workers = divisor(i64{plan_.blocks} * kernels::kWorkers),
      .claims = scratch.claims,
      .parts = scratch.parts,
      .group_tokens = static_cast<u32>(scratch.group_tokens),
      .activation_bytes = static_cast<u32>(plan_.activation_bytes),
      .stages = static_cast<u32>(plan_.stages),
      .stages_in_flight = static_cast<u32>(plan_.stages_in_flight),
      .activated = scratch.activated,
      .blocks = divisor(plan_.blocks),
      .experts = static_cast<u32>(experts.grouped()),
      .shared_results = static_cast<const u16*>(shared_results.data),
      .shared_stride = static_cast<u32>(shared_results.stride),
      .block_outputs = static_cast<u32>(ceil_div(x.count * fours, plan_.blocks)),
      .token_outputs = divisor(fours),
      .x = static_cast<const u8*>(x.data),
      .x_stride_bytes = static_cast<u32>(x.stride * 2),
      .hidden = static_cast<u32>(x.width),
      .out = static_cast<u16*>(operands.out.data),
      .out_stride = operands.out.stride,
      .clamp = experts.clamp,
      .routing = routing_params(op, operands, given, scratch.logits, {})};
  launch_with_pdl(*layer_, plan_.blocks, kernels::kFusedThreads, &params, call.stream);
}

}  // namespace turnout::gpu
