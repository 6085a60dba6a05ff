// A router on the GPU: its GEMM, and the selection.
#pragma once

#include <cstddef>
#include <vector>

#include "backend/common/backend.hpp"
#include "backend/cuda/kernel_store.hpp"
#include "backend/cuda/kernels/moe/params.cuh"

namespace turnout::gpu {

[[nodiscard]] inline Rows floats_at(const float* data) {
  return {const_cast<float*>(data), DType::Float32};
}

[[nodiscard]] inline GemmKind logits_kind(DType dtype) {
  return {dtype, RowMap::Dense, Epilogue::StoreFloat32};
}
[[nodiscard]] Rows take_logits(Arena& arena, const backend::LogitWeights& weights, i64 tokens);
/// `slot_weights` has a column for a shared expert, if that is to have a slot. So has `ids`.
[[nodiscard]] kernels::SelectParams select_params(const backend::PackedRouter& router,
                                                  const Rows& logits, const Rows& ids,
                                                  const Rows& slot_weights);

/// For a kernel that gives a layer's slots their experts. Without a router, the only logit is that
/// of any gate of the shared expert.
[[nodiscard]] kernels::GivenSortParams routing_params(const backend::ExpertsOp& op,
                                                      const backend::ExpertsOperands& operands,
                                                      const kernels::SortParams& sort,
                                                      const Rows& logits, const Rows& slot_weights);

[[nodiscard]] std::vector<cuda::KernelSource> router_sources(const KernelStore& store,
                                                             const backend::PackedRouter& router,
                                                             DType dtype, i64 tokens);
void route(const KernelStore& store, const Rows& x, const backend::PackedRouter& router,
           const Rows& ids, const Rows& weights, backend::Call call);

}  // namespace turnout::gpu
