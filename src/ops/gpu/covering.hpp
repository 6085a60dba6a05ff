#pragma once

#include <vector>

#include "cuda/capabilities.hpp"
#include "cuda/kernel.hpp"
#include "ops/gpu/gemm.hpp"

namespace turnout::gpu {

struct GemmVariant {
  GemmKind kind;
  format::Encoding encoding;
  format::Tiling tiling;
};

/// GEMMs that between them use every main loop, decoder, row map and epilogue, spread over the
/// tilings that the planner may choose on such hardware.
[[nodiscard]] std::vector<GemmVariant> covering_gemms(const plan::Hardware& hardware);

/// Those, and the largest of the other kernels.
[[nodiscard]] std::vector<cuda::KernelSource> covering_kernels(const cuda::Capabilities& device);

}  // namespace turnout::gpu
