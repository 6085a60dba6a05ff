// A consumer thread's position in the ring of stages.
#pragma once

#include "backend/cuda/kernels/gemm/ring.cuh"
#include "backend/cuda/kernels/ptx/barrier.cuh"
#include "backend/cuda/kernels/tiling.hpp"
#include "base/integers.hpp"

namespace turnout::kernels {

/// It advances addresses from stage to stage. Given a stage index instead, ptxas recomputes them
/// each time, in a dependency chain long enough to stall the tensor cores.
template <class Gemm>
class Reader {
 public:
  __device__ Reader(typename Gemm::Ring& ring, const WarpCoord& coord) {
    constexpr quant::Encoding kEncoding = Gemm::kEncoding;
    const int chunk = coord.k_group * kGroupChunks;
    const u32 weights = ptx::shared_address(ring.weights[0][coord.row_group * kPanels][chunk]);
    codes_ = weights + Gemm::Decoder::lane_offset(coord.tile, coord.lane);
    const int row = coord.tile * quant::kTileRows + coord.lane / 4 * 2;
    scales_ = weights + kEncoding.scale_offset(row, 0);
    zeros_ = weights + kEncoding.zero_offset(row, 0);
    activations_ = ptx::shared_address(ring.activations(0, chunk));
    gate_ = ptx::shared_address(&ring.barriers[0]);
  }

  __device__ void wait() const { ptx::Barrier::wait_at(gate_, lap_parity_); }

  __device__ int stage() const { return stage_; }

  /// `chunk` counts within this warpgroup's share of the stage.
  __device__ void load(typename Gemm::Decoder (&decoders)[Gemm::kTiling.group_panels],
                       int chunk) const {
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      const int offset = (panel * kStageChunks + chunk) * kChunkBytes;
      decoders[panel].load(codes_ + offset, scales_ + offset, zeros_ + offset);
    }
  }

  __device__ u32 activations(int tile) const { return activations_ + tile * kTileBytes; }

  /// Moves to the next stage, and returns the empty barrier of the one that it leaves, for
  /// `release`.
  __device__ u32 advance() {
    const u32 empty = gate_ + sizeof(ptx::Barrier);
    const bool wraps = ++stage_ == kStages;
    const int step = wraps ? 1 - kStages : 1;
    if (wraps) stage_ = 0;
    lap_parity_ ^= wraps;
    codes_ += step * kWeightStride;
    scales_ += step * kWeightStride;
    zeros_ += step * kWeightStride;
    activations_ += step * Gemm::Ring::kTiles * kTileBytes;
    gate_ += step * sizeof(StageBarriers);
    return empty;
  }

  /// Every lane arrives. One lane for each warp would do, but racecheck cannot follow that
  /// ordering.
  __device__ static void release(u32 stage) { ptx::Barrier::arrive_at(stage); }

 private:
  static constexpr int kStages = Gemm::kTiling.stages;
  static constexpr int kPanels = Gemm::kTiling.group_panels;
  static constexpr int kGroupChunks = Gemm::kTiling.group_chunks;
  static constexpr int kStageChunks = Gemm::kTiling.stage_chunks();
  static constexpr int kChunkBytes = Gemm::kEncoding.chunk_bytes();
  static constexpr int kTileBytes = Gemm::kTiling.tokens * kTokenChunkBytes;
  static constexpr int kWeightStride = Gemm::kTiling.panels() * kStageChunks * kChunkBytes;

  int stage_ = 0;
  u32 lap_parity_ = 0;
  u32 codes_;
  u32 scales_;
  u32 zeros_;
  u32 activations_;
  u32 gate_;
};

}  // namespace turnout::kernels
