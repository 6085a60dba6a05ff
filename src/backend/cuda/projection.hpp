// Fused projections on the GPU.
#pragma once

#include "backend/common/backend.hpp"
#include "backend/cuda/kernel_store.hpp"

namespace turnout::gpu {

struct PostOpKernel {
  backend::PostOp post_op;
  DType dtype;
  bool float32_input;
  int columns;

  [[nodiscard]] cuda::KernelSource source() const;
  bool operator==(const PostOpKernel&) const = default;
};

void run_post_op(const KernelStore& store, backend::PostOp post_op, DType dtype,
                 const backend::PostOpParams& params, Stream stream, bool follows_product = false,
                 bool launches_early = false);

void project(const KernelStore& store, const Rows& x, const backend::Projection& projection,
             backend::Call call);

}  // namespace turnout::gpu
