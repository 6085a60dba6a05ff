#pragma once

#include "backend/common/post_ops.hpp"
#include "backend/cuda/kernels/gemm/params.cuh"

namespace turnout::kernels {

inline constexpr int kPostOpThreads = 128;
/// The columns for each thread if every row consists of aligned 16-byte pieces. Otherwise a thread
/// has one column.
inline constexpr int kPostOpPiece = 8;

struct PostOpKernelParams {
  backend::PostOpParams step;
  int run_tokens = 1;  ///< The tokens of one thread.
  /// Whether the previous kernel is the GEMM, which writes only this kernel's input.
  bool follows_product = false;
  /// Whether the next kernel may then start, and load its weights, while that GEMM still runs.
  bool launches_early = false;
};

/// The GEMM's first target has no columns of its own: they are the step's input.
struct GemvConvParams {
  GemmParams gemm;
  backend::PostOpParams step;
};

}  // namespace turnout::kernels
