// The two producer roles. They fill the same stages but never wait for each other, so weights can
// stream in while the activations are still being computed by the previous kernel.
#pragma once

#include "backend/cuda/kernels/gemm/panel_map.cuh"
#include "backend/cuda/kernels/gemm/ring.cuh"
#include "backend/cuda/kernels/gemm/row_maps.cuh"
#include "backend/cuda/kernels/ptx/copy.cuh"
#include "backend/cuda/kernels/ptx/pin.cuh"
#include "backend/cuda/kernels/tiling.hpp"
#include "base/integers.hpp"

namespace turnout::kernels {

/// One warp. A panel's chunks are contiguous, so each panel takes one TMA copy a stage.
template <class Gemm>
class PackedProducer {
 public:
  static constexpr int kArrivals = ptx::kHasTma ? 1 : kWarpThreads;

  __device__ PackedProducer(typename Gemm::Ring& ring, int lane) : ring_(ring), lane_(lane) {}

  __device__ void run(const GemmParams& params, const WorkTile& work, ChunkRange range) {
    const PanelMap<Gemm> map(params, work);
    const u8* sources[kPanels];
    u32 held = 0;  // A bit for each slot.
#pragma unroll
    for (int slot = 0; slot < kPanels; ++slot) {
      sources[slot] = source(params, map, slot, range);
      held |= u32{map.holds(slot)} << slot;
    }
    if (Gemm::RowMap::kMayBeFirst && params.borrowed_weights && !awaited_) {
      // L2 is coherent, so prefetching is safe even while the previous kernel writes the weights.
      const u32 bytes = min(Gemm::Ring::kStages * kStageChunks, range.count) * kChunkBytes;
#pragma unroll
      for (int slot = 0; slot < kPanels; ++slot) {
        if ((held >> slot & 1) != 0 && bytes > 0) ptx::prefetch_to_l2(sources[slot], bytes);
      }
      ptx::wait_for_predecessor();
      awaited_ = true;
    }

    for (int done = 0; done < range.count; done += kStageChunks, cursor_.advance()) {
      const u32 bytes = min(kStageChunks, range.count - done) * kChunkBytes;
      ptx::Barrier& full = ring_.barriers[cursor_.stage].full;
      ring_.barriers[cursor_.stage].empty.wait(cursor_.lap_parity ^ 1);
      if constexpr (ptx::kHasTma) full.arrive_expecting(bytes * __popc(held));
#pragma unroll
      for (int slot = 0; slot < kPanels; ++slot) {
        if ((held >> slot & 1) != 0) copy(params, slot, sources[slot], bytes, full);
        sources[slot] += bytes;
      }
      if constexpr (!ptx::kHasTma) full.arrive_after_copies();
    }
  }

 private:
  static constexpr int kPanels = Gemm::kTiling.panels();
  static constexpr int kStageChunks = Gemm::kTiling.stage_chunks();
  static constexpr int kChunkBytes = Gemm::kEncoding.chunk_bytes();

  __device__ static const u8* source(const GemmParams& params, const PanelMap<Gemm>& map, int slot,
                                     ChunkRange range) {
    return map.target(slot).weight +
           u64{map.weight_panel(slot) * params.chunks + range.first} * kChunkBytes;
  }

  __device__ void copy(const GemmParams& params, int slot, const u8* source, u32 bytes,
                       ptx::Barrier& full) {
    const u32 destination = ptx::shared_address(ring_.weights[cursor_.stage][slot]);
    if constexpr (ptx::kHasTma) {
      // Small tiles are for so few tokens that those of one matrix run together.
      if (Gemm::kTiling.tokens <= 64 || params.one_tile_a_matrix) {
        ptx::copy_bulk<true>(destination, source, bytes, full);
      } else {
        ptx::copy_bulk<false>(destination, source, bytes, full);
      }
    } else {
      for (u32 offset = lane_ * 16; offset < bytes; offset += quant::kVectorBytes) {
        ptx::copy_async(destination + offset, source + offset);
      }
    }
  }

  typename Gemm::Ring& ring_;
  int lane_;
  bool awaited_ = false;
  Cursor<Gemm::kTiling.stages> cursor_;
};

/// One thread loads each stage's activations with TMA. A box may reach past the tile or
/// this block's chunks: those places in the stage are never used.
template <class Gemm>
class TmaProducer {
 public:
  static constexpr int kArrivals = 1;

  __device__ explicit TmaProducer(typename Gemm::Ring& ring) : ring_(ring) {}

  __device__ void run(const GemmParams& params, const WorkTile& work, ChunkRange range) {
    constexpr int kStageChunks = Gemm::Ring::kChunks;
    ptx::wait_for_predecessor();
    for (int done = 0; done < range.count; done += kStageChunks, cursor_.advance()) {
      ptx::Barrier& full = ring_.barriers[cursor_.stage].full;
      ring_.barriers[cursor_.stage].empty.wait(cursor_.lap_parity ^ 1);
      if (Gemm::kTiling.staged && done == 0) ring_.pass_work(cursor_.stage, work);
      full.arrive_expecting(Gemm::Ring::kTiles * sizeof(ring_.tiles[0]));
      ptx::copy_box(ptx::shared_address(ring_.activations(cursor_.stage)), params.x_map, 0,
                    work.tile.first, (range.first + done) / Gemm::kTiling.operand_steps(), full);
    }
  }

 private:
  typename Gemm::Ring& ring_;
  Cursor<Gemm::kTiling.stages> cursor_;
};

/// Eight threads copy each token's chunk. Rows past the tile's end are left as they are: whatever
/// they hold reaches only their own accumulators, which are never stored.
template <class Gemm>
class ThreadProducer {
 public:
  static constexpr int kArrivals = Gemm::kTiling.producer_threads() - kWarpThreads;

  __device__ ThreadProducer(typename Gemm::Ring& ring, int thread)
      : ring_(ring), first_token_(thread / 8), piece_(thread % 8) {}

  __device__ void run(const GemmParams& params, const WorkTile& work, ChunkRange range) {
    const int first_row = work.tile.first + first_token_;
    const int tokens = work.tile.tokens - first_token_;
    int gathered[kPasses];
    if constexpr (kGathered) {
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) {
        const int token = pass * kPassTokens;
        gathered[pass] = token < tokens ? params.sorted.sources[first_row + token] : 0;
      }
    }

    ptx::wait_for_predecessor();
    for (int done = 0; done < range.count; done += kStageChunks, cursor_.advance()) {
      ring_.barriers[cursor_.stage].empty.wait(cursor_.lap_parity ^ 1);
      const int chunks = min(kStageChunks, range.count - done);
#pragma unroll 1
      for (int chunk = 0; chunk < chunks; ++chunk) {
        const int column = (range.first + done + chunk) * quant::kChunkColumns + piece_ * 8;
        const u32 destination = ptx::shared_address(ring_.activations(cursor_.stage, chunk));
        if (column + 8 > params.columns) {
          copy_ragged(params, work.tile, column, destination);
          continue;
        }
        const u8* source = params.x + 2 * i64{column};
        if constexpr (!kGathered) source = ptx::strided(source, first_row, params.x_stride_bytes);
        // The swizzle repeats every second pass. So two pinned addresses cover all passes.
        u32 places[] = {destination + swizzled_offset(first_token_, piece_),
                        destination + swizzled_offset(first_token_ + kPassTokens, piece_)};
        for (u32& place : places) ptx::pin(place);
#pragma unroll
        for (int pass = 0; pass < kPasses; ++pass) {
          const int token = pass * kPassTokens;
          ptx::copy_async(
              places[pass % 2] + pass / 2 * 2 * kPassTokens * kTokenChunkBytes,
              ptx::strided(source, kGathered ? gathered[pass] : token, params.x_stride_bytes),
              token < tokens);
        }
      }
      ring_.barriers[cursor_.stage].full.arrive_after_copies();
    }
  }

 private:
  static constexpr int kStageChunks = Gemm::kTiling.stage_chunks();
  static constexpr int kPassTokens = kArrivals / 8;
  static constexpr int kPasses = ceil_div(Gemm::kTiling.tokens, kPassTokens);
  static constexpr bool kGathered = Gemm::RowMap::kGathered;
  static_assert(2 * kPassTokens % 8 == 0);

  /// Puts zeros past K, since garbage times the weights' zero padding could be NaN.
  __device__ void copy_ragged(const GemmParams& params, const TokenTile& tile, int column,
                              u32 destination) const {
    const u8* source = params.x + (column < params.columns ? 2 * i64{column} : 0);
#pragma unroll 1
    for (int token = first_token_; token < tile.tokens; token += kPassTokens) {
      const int row = kGathered ? params.sorted.sources[tile.first + token] : tile.first + token;
      ptx::copy_async_padded(destination + swizzled_offset(token, piece_),
                             ptx::strided(source, row, params.x_stride_bytes),
                             2 * max(0, params.columns - column));
    }
  }

  typename Gemm::Ring& ring_;
  int first_token_;
  int piece_;
  Cursor<Gemm::kTiling.stages> cursor_;
};

}  // namespace turnout::kernels
