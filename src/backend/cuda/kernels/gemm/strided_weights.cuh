// Weights that are a plain 16-bit tensor, whose lines are contiguous and aligned to 16 bytes. A
// chunk in the ring is 64 swizzled lines: rows of the weight if `kAlongK`, and else its columns.
#pragma once

#include "backend/cuda/kernels/gemm/panel_map.cuh"
#include "backend/cuda/kernels/gemm/ring.cuh"
#include "backend/cuda/kernels/ptx/copy.cuh"
#include "backend/cuda/kernels/ptx/mma.cuh"
#include "backend/cuda/kernels/tiling.hpp"
#include "base/integers.hpp"

namespace turnout::kernels {

template <bool kLinesAlongK>
class StridedDecoder {
 public:
  static constexpr bool kPacked = false;
  static constexpr bool kAlongK = kLinesAlongK;
  static constexpr float kAccumulatorScale = 1;

  __device__ static int lane_offset(int tile, int lane) {
    if (kAlongK) {
      // Eight even rows would conflict in their banks, so the upper lanes get their odd row first.
      const int row = lane % 8 * 2 + (lane / 4 + lane / 8) % 2;
      return swizzled_offset(tile * quant::kTileRows + row, lane / 16);
    }
    return swizzled_offset(lane % 4 * 2, tile * 2 + lane / 16) + lane / 4 % 4 * 4;
  }

  /// A step is loaded only as it is needed, as in UnquantizedDecoder.
  __device__ void load(u32 first, u32 /*scales*/, u32 /*zeros*/) { first_ = first; }

  __device__ void decode(int step, u32 (&a)[4]) const {
    if constexpr (kAlongK) {
      u32 words[4];
      ptx::load_matrices(words, first_ ^ step * 32);
#pragma unroll
      for (int reg = 0; reg < 4; ++reg)
        a[reg] = threadIdx.x % 32 < 16 ? words[reg] : words[reg ^ 1];
    } else {
      // A transposing ldmatrix cannot give a lane two neighbouring rows, but a word holds them.
      const u32 lines[] = {first_, (first_ + kTokenChunkBytes) ^ 16};
      u32 words[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        ptx::load_shared<1>(&words[i], lines[i % 2] + (step * 2 + i / 2) * kSwizzleAlignment);
      }
#pragma unroll
      for (int reg = 0; reg < 4; ++reg) {
        a[reg] =
            __byte_perm(words[reg / 2 * 2], words[reg / 2 * 2 + 1], reg % 2 == 0 ? 0x5410 : 0x7632);
      }
    }
  }

 private:
  u32 first_;
};

/// One thread loads each chunk with TMA. Without TMA a warp copies it, eight lanes to a line. These
/// weights may be the output of the caller's last kernel, so the GEMM must not follow that.
template <class Gemm>
class StridedProducer {
 public:
  static constexpr int kArrivals = ptx::kHasTma ? 1 : kWarpThreads;

  __device__ StridedProducer(typename Gemm::Ring& ring, int lane)
      : ring_(ring), first_line_(lane / 8), piece_(lane % 8) {
    static_assert(!Gemm::RowMap::kMayBeFirst);
  }

  __device__ void run(const GemmParams& params, const WorkTile& work, ChunkRange range) {
    const PanelMap<Gemm> map(params, work);
    const u8* matrix = map.target(0).weight + work.tile.expert * params.matrix_stride_bytes;
    int slots = 0;
#pragma unroll
    for (int slot = 0; slot < Gemm::kTiling.panels(); ++slot) slots += map.holds(slot);
    for (int done = 0; done < range.count; done += kStageChunks, cursor_.advance()) {
      ring_.barriers[cursor_.stage].empty.wait(cursor_.lap_parity ^ 1);
      const int chunks = min(kStageChunks, range.count - done);
      ptx::Barrier& full = ring_.barriers[cursor_.stage].full;
      if constexpr (ptx::kHasTma) {
        full.arrive_expecting(slots * chunks * Gemm::kEncoding.chunk_bytes());
      }
#pragma unroll 1
      for (int slot = 0; slot < slots; ++slot) {
#pragma unroll 1
        for (int chunk = 0; chunk < chunks; ++chunk) {
          const int row = map.first_column(slot);
          const int column = (range.first + done + chunk) * quant::kChunkColumns;
          const u32 place = ptx::shared_address(ring_.weights[cursor_.stage][slot][chunk]);
          if constexpr (ptx::kHasTma) {
            ptx::copy_box(place, params.weight_map, Decoder::kAlongK ? column : row,
                          Decoder::kAlongK ? row : column, work.tile.expert, full);
          } else {
            copy(params, matrix, row, column, place);
          }
        }
      }
      if constexpr (!ptx::kHasTma) full.arrive_after_copies();
    }
  }

 private:
  using Decoder = typename Gemm::Decoder;
  static constexpr int kStageChunks = Gemm::kTiling.stage_chunks();
  static constexpr int kLines = 64;
  static constexpr int kPassLines = kWarpThreads / 8;

  __device__ int offset(int line) const { return swizzled_offset(line, piece_); }

  /// Whatever lies outside the matrix is zero.
  __device__ void copy(const GemmParams& params, const u8* matrix, int row, int column,
                       u32 destination) const {
    const int line = (Decoder::kAlongK ? row : column) + first_line_;
    const int along = (Decoder::kAlongK ? column : row) + piece_ * 8;
    const int rows = params.targets[0].out_width;
    const int lines_left = (Decoder::kAlongK ? rows : params.columns) - line;
    const int room = (Decoder::kAlongK ? params.columns : rows) - along;
    const u8* source = ptx::strided(matrix + 2 * i64{along}, line, params.line_stride_bytes);
    // `room` is not clamped to [0, 8] first: ptxas 13.0 then takes this branch for short pieces
    // too.
    if (room >= 8 && lines_left > kLines - kPassLines) {
      // The swizzled offsets repeat every 16 lines.
#pragma unroll
      for (int next = 0; next < kLines; next += kPassLines) {
        ptx::copy_async(
            destination + offset(first_line_ + next % 16) + next / 16 * 16 * kTokenChunkBytes,
            ptx::strided(source, next, params.line_stride_bytes));
      }
      return;
    }
#pragma unroll 1
    for (int next = 0; next < kLines; next += kPassLines) {
      const bool inside = next < lines_left && room > 0;
      ptx::copy_async_padded(destination + offset(first_line_ + next),
                             inside ? ptx::strided(source, next, params.line_stride_bytes) : matrix,
                             inside ? 2 * min(8, room) : 0);
    }
  }

  typename Gemm::Ring& ring_;
  int first_line_;
  int piece_;
  Cursor<Gemm::kTiling.stages> cursor_;
};

}  // namespace turnout::kernels
