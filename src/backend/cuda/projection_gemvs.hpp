// Projections of very few tokens whose step runs in the GEMV's own launch.
#pragma once

#include "backend/common/projection.hpp"
#include "backend/cuda/kernel_store.hpp"

namespace turnout::gpu {

struct ProjectionGemv {
  backend::PostOp step;
  DType dtype;
  quant::Encoding encoding;
  kernels::Tiling tiling;

  /// Those that convolve, beside the GEMV's own.
  [[nodiscard]] int conv_threads() const;
  [[nodiscard]] cuda::KernelSource source() const;
  bool operator==(const ProjectionGemv&) const = default;
};

/// False if the projection is not for such a kernel, and nothing has been launched.
[[nodiscard]] bool try_projection_gemv(const KernelStore& store, const Rows& x,
                                       const backend::Projection& projection, Stream stream);

}  // namespace turnout::gpu
