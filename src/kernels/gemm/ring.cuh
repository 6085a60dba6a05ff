// The ring of stages in shared memory, which loaders fill and math warps drain.
#pragma once

#include "base/integers.hpp"
#include "format/tiling.hpp"
#include "kernels/ptx/barrier.cuh"

namespace turnout::kernels {

template <format::Tiling kTiling, format::Encoding kEncoding>
struct alignas(format::kSwizzleAlignment) Ring {
  static constexpr int kStages = kTiling.stages;
  static constexpr int kChunks = kTiling.stage_chunks();

  u8 activations[kStages][kChunks][kTiling.tokens * format::kTokenChunkBytes];
  u8 weights[kStages][kTiling.panels()][kChunks][kEncoding.chunk_bytes()];
  ptx::Barrier full[kStages];
  ptx::Barrier empty[kStages];

  /// The stages' memory, once they are all drained.
  __device__ float4* partial_sums() { return reinterpret_cast<float4*>(this); }
};

/// One role's place in the ring.
template <int kStages>
struct Cursor {
  int stage = 0;
  u32 lap_parity = 0;

  __device__ void advance() {
    if (++stage == kStages) {
      stage = 0;
      lap_parity ^= 1;
    }
  }
};

/// The chunks of K that this block multiplies.
struct ChunkRange {
  int first;
  int count;
};

}  // namespace turnout::kernels
