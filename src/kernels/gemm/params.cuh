// What the host passes to a GEMM kernel.
#pragma once

#include "base/integers.hpp"
#include "kernels/any_float.cuh"

namespace turnout::kernels {

/// Consecutive output rows that one expert computes in one pass over its weights.
struct alignas(16) TokenTile {
  int expert;
  int first;
  int tokens;
};

/// The slots of an MoE batch in order of expert, as the sort leaves them.
struct SortedSlots {
  int* tile_count = nullptr;
  TokenTile* tiles = nullptr;
  int* sources = nullptr;  ///< The token that each sorted row reads.
};

struct GemmParams {
  /// For a tensor feed: x as [chunk][token][64 columns].
  alignas(128) u8 x_map[128];

  const u8* weight = nullptr;
  const float* row_scales = nullptr;
  int panels = 0;  ///< Of one expert.
  int chunks = 0;

  const u8* x = nullptr;
  u32 x_stride_bytes = 0;
  int columns = 0;
  int tokens = 0;      ///< Dense rows only.
  SortedSlots sorted;  ///< Grouped rows only.

  AnyFloats bias;
  void* out = nullptr;
  i64 out_stride = 0;
  int out_width = 0;

  int row_blocks = 0;   ///< Blocks of panels that cover the output's width.
  int rank_chunks = 0;  ///< The share of K for each block of a cluster.
};

}  // namespace turnout::kernels
