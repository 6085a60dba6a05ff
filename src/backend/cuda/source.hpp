// What the host code of every kernel shares.
#pragma once

#include <limits>
#include <string>

#include "backend/cuda/kernels/sources.hpp"
#include "base/fail.hpp"
#include "quant/layout.hpp"
#include "runtime/kernel.hpp"
#include "turnout/tensor.hpp"

namespace turnout::gpu {

/// Many waves on any GPU. Beyond it, the blocks of a copy or a conversion take several turns.
inline constexpr i64 kMaxBlocks = i64{1} << 16;

inline const char* half_name(DType dtype) {
  return dtype == DType::BFloat16 ? "ptx::BFloat16" : "ptx::Float16";
}

inline std::string encoding_name(const quant::Encoding& encoding) {
  const auto number = [](auto value) { return std::to_string(static_cast<int>(value)); };
  return "quant::Encoding{quant::Element(" + number(encoding.element) + "), quant::ScaleType(" +
         number(encoding.scale) + "), " + number(encoding.chunk_scales) + ", quant::Offset(" +
         number(encoding.offset) + ")}";
}

inline const float* row_scales_of(const quant::PackedWeight& weight) {
  return reinterpret_cast<const float*>(weight.data + weight.layout.row_scale_offset(0, 0));
}

/// A kernel that passes its `params` to `function`. Both are in `turnout::kernels`. Without
/// `blocks_per_sm`, ptxas may spill a few registers to make room for another block.
inline cuda::KernelSource kernel_source(const std::string& name, const std::string& header,
                                        int threads, const std::string& params,
                                        const std::string& function, int shared_bytes = 0,
                                        int blocks_per_sm = 0,
                                        const std::string& declarations = "") {
  std::string bounds = std::to_string(threads);
  if (blocks_per_sm > 0) bounds.append(", ").append(std::to_string(blocks_per_sm));
  return {name,
          "#include \"backend/cuda/kernels/" + header + "\"\nusing namespace turnout;\n" +
              declarations + "extern \"C\" __global__ void __launch_bounds__(" + bounds + ")\n" +
              name + "(const __grid_constant__ kernels::" + params +
              " params) {\n  kernels::" + function + "(params);\n}\n",
          kernels::sources(), shared_bytes};
}

/// Kernels count rows, columns and work tiles in 32 bits; only addresses take 64.
inline int narrow(i64 value, const char* what) {
  constexpr i64 kLimit = std::numeric_limits<int>::max() - (1 << 16);
  if (value > kLimit) {
    fail(ErrorCode::InvalidArgument, "one call on the GPU takes at most ", kLimit, ' ', what,
         ", but this one has ", value, "; split it");
  }
  return static_cast<int>(value);
}

inline void launch_with_pdl(const cuda::Kernel& kernel, i64 blocks, unsigned threads,
                            const void* params, Stream stream) {
  cuda::launch(
      kernel,
      {.blocks = static_cast<unsigned>(narrow(blocks, "tiles")), .threads = threads, .pdl = true},
      params, stream);
}

}  // namespace turnout::gpu
