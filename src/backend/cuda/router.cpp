#include "backend/cuda/router.hpp"

#include "backend/cuda/logits.hpp"
#include "backend/cuda/moe_kernels.hpp"

namespace turnout::gpu {

Rows take_logits(Arena& arena, const backend::LogitWeights& weights, i64 tokens) {
  const i64 width = round_up(weights.weight.layout.rows, 2);  // The GEMM stores pairs.
  return take_rows(arena, DType::Float32, tokens, width);
}

kernels::SelectParams select_params(const backend::PackedRouter& router, const Rows& logits,
                                    const Rows& ids, const Rows& slot_weights) {
  return {.logits = static_cast<const float*>(logits.data),
          .logits_stride = logits.stride,
          .parts = router.logits.parts(),
          .part_logits = static_cast<int>(router.logits.count),
          .experts = static_cast<int>(router.experts),
          .tokens = static_cast<int>(logits.count),
          .top_k = router.top_k,
          .token_slots = static_cast<int>(slot_weights.width),
          .gating = router.gating,
          .ids = static_cast<int*>(ids.data),
          .weights = static_cast<float*>(slot_weights.data)};
}

kernels::GivenSortParams routing_params(const backend::ExpertsOp& op,
                                        const backend::ExpertsOperands& operands,
                                        const kernels::SortParams& sort, const Rows& logits,
                                        const Rows& slot_weights) {
  const backend::PackedRouter gate = {
      op.logits() != nullptr ? *op.logits() : backend::LogitWeights{}, op.experts.count(),
      op.top_k};
  kernels::SelectParams select =
      select_params(op.router != nullptr ? *op.router : gate, logits, {}, slot_weights);
  select.tokens = static_cast<int>(operands.x.count);
  select.token_slots = op.token_slots();
  return {sort, select, operands.expert_map, static_cast<u32>(op.global_experts)};
}

std::vector<cuda::KernelSource> router_sources(const KernelStore& store,
                                               const backend::PackedRouter& router, DType dtype,
                                               i64 tokens) {
  const cuda::KernelSource select = SelectKernel{router.experts, router.gating.scoring}.source();
  if (const auto few = logits_kernel(store, router.logits, dtype, tokens))
    return {select, few->source()};
  const quant::Layout& weight = router.logits.weight.layout;
  const GemmKind kind = logits_kind(dtype);
  return {select, gemm_source(kind, weight.encoding, store.plan_for(kind, weight, tokens).tiling)};
}

void route(const KernelStore& store, const Rows& x, const backend::PackedRouter& router,
           const Rows& ids, const Rows& weights, backend::Call call) {
  const Rows logits = take_logits(call.scratch, router.logits, x.count);
  if (const auto few = logits_kernel(store, router.logits, x.dtype, x.count)) {
    launch(store.kernel(*few), *few, {&router.logits, x, logits}, call.stream);
  } else {
    launch(store.gemm(logits_kind(x.dtype), router.logits.weight.layout, x.count),
           {x, router.logits.weight, logits, floats_at(router.logits.bias)}, store.hardware(),
           call);
  }
  launch(store.kernel(SelectKernel{router.experts, router.gating.scoring}),
         select_params(router, logits, ids, weights), call.stream);
}

}  // namespace turnout::gpu
