// The ring of pipeline stages in shared memory, which producers fill and consumers read.
#pragma once

#include "backend/cuda/kernels/gemm/row_maps.cuh"
#include "backend/cuda/kernels/ptx/barrier.cuh"
#include "backend/cuda/kernels/tiling.hpp"
#include "base/integers.hpp"

namespace turnout::kernels {

struct StageBarriers {
  ptx::Barrier full;
  ptx::Barrier empty;
};

template <Tiling kTiling, quant::Encoding kEncoding>
struct alignas(kSwizzleAlignment) Ring {
  static constexpr int kStages = kTiling.stages;
  static constexpr int kChunks = kTiling.stage_chunks();
  static constexpr int kTiles = kTiling.stage_tiles();

  /// The store warps' staging buffer follows the stages. A panel of results is laid out like a
  /// chunk.
  u8 tiles[kStages * kTiles + kTiling.staged_panels()][kTiling.tokens * kTokenChunkBytes];
  u8 weights[kStages][kTiling.panels()][kChunks][kEncoding.chunk_bytes()];
  int4 work_tiles[kTiling.passed_tiles()];  ///< For each stage, any that starts there.
  StageBarriers barriers[kStages];
  StageBarriers staging_barriers;
  ptx::Barrier partials_arrived;
  u16 token_scales[kTiling.staged_scales()];  ///< For the store warps, as bfloat16.

  __device__ u8* activations(int stage, int tile = 0) { return tiles[stage * kTiles + tile]; }
  __device__ u8* staging(int output) { return activations(kStages, output); }

  __device__ void pass_work(int stage, const WorkTile& work) {
    work_tiles[stage] = {work.tile.expert, work.tile.first, work.tile.tokens, work.row_block};
  }
  __device__ WorkTile work(int stage) const {
    const int4 fields = work_tiles[stage];
    return {{fields.x, fields.y, fields.z}, fields.w};
  }

  /// The stages' memory, once consumers have finished with all of them.
  __device__ float4* partial_sums() { return reinterpret_cast<float4*>(this); }
};

/// A producer's position in the ring.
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

/// A consumer thread's coordinates in its block.
struct WarpCoord {
  int k_group;
  int row_group;
  int tile;
  int lane;
};

/// The chunks of K that this block multiplies.
struct ChunkRange {
  int first;
  int count;
};

}  // namespace turnout::kernels
