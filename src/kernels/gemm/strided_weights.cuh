// Weights that are a plain 16-bit tensor, whose lines are contiguous and aligned to 16 bytes. A
// chunk in the ring is 64 swizzled lines: rows of the weight if `kAlongK`, and else its columns.
#pragma once

#include "base/integers.hpp"
#include "format/tiling.hpp"
#include "kernels/gemm/panel_map.cuh"
#include "kernels/gemm/ring.cuh"
#include "kernels/ptx/copy.cuh"
#include "kernels/ptx/mma.cuh"

namespace turnout::kernels {

template <bool kLinesAlongK>
class StridedDecoder {
 public:
  static constexpr bool kPacked = false;
  static constexpr bool kAlongK = kLinesAlongK;
  static constexpr float kSumScale = 1;

  /// Where a line goes. A tile's even rows come first, as in the operand.
  __device__ static int place_of(int line) {
    return kAlongK ? line / 16 * 16 + line % 2 * 8 + line % 16 / 2 : line;
  }

  __device__ static int lane_offset(int tile, int lane) {
    if (kAlongK) return format::swizzled_offset(tile * format::kTileRows + lane % 16, lane / 16);
    return format::swizzled_offset(lane % 4 * 2, tile * 2 + lane / 16) + lane / 4 % 4 * 4;
  }

  __device__ void load(u32 first, u32 /*scales*/, u32 /*zeros*/) {
#pragma unroll
    for (int step = 0; step < format::kChunkSteps; ++step) {
      if constexpr (kAlongK) {
        ptx::load_matrices(words_[step], first ^ step * 32);
      } else {
        // A transposing ldmatrix cannot give a lane two neighbouring rows, but a word holds them.
        const u32 lines[] = {first, (first + format::kTokenChunkBytes) ^ 16};
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          ptx::load_shared<1>(&words_[step][i],
                              lines[i % 2] + (step * 2 + i / 2) * format::kSwizzleAlignment);
        }
      }
    }
  }

  __device__ void decode(int step, u32 (&a)[4]) const {
    const u32* words = words_[step];
#pragma unroll
    for (int reg = 0; reg < 4; ++reg) {
      a[reg] = kAlongK ? words[reg]
                       : __byte_perm(words[reg / 2 * 2], words[reg / 2 * 2 + 1],
                                     reg % 2 == 0 ? 0x5410 : 0x7632);
    }
  }

 private:
  u32 words_[format::kChunkSteps][4];
};

/// One warp, eight lanes to a line. Such weights may be the previous kernel's result, so the row
/// map must be one that waits for it.
template <class Gemm>
class StridedLoader {
 public:
  static constexpr int kArrivals = format::kWarpThreads;

  __device__ StridedLoader(typename Gemm::Ring& ring, int lane)
      : ring_(ring), first_line_(lane / 8), piece_(lane % 8) {
    static_assert(!Gemm::RowMap::kKnownEarly);
  }

  __device__ void serve(const GemmParams& params, const Work& work, ChunkRange range) {
    const PanelMap<Gemm> map(params, work);
    const u8* matrix = map.target().weight + work.tile.expert * params.matrix_stride_bytes;
    for (int done = 0; done < range.count; done += kStageChunks, cursor_.advance()) {
      ring_.gates[cursor_.stage].empty.wait(cursor_.lap_parity ^ 1);
      const int chunks = min(kStageChunks, range.count - done);
#pragma unroll 1
      for (int slot = 0; slot < map.used_slots(); ++slot) {
#pragma unroll 1
        for (int chunk = 0; chunk < chunks; ++chunk) {
          copy(params, matrix, map.first_column(slot),
               (range.first + done + chunk) * format::kChunkColumns,
               ptx::shared_address(ring_.weights[cursor_.stage][slot][chunk]));
        }
      }
      ring_.gates[cursor_.stage].full.arrive_after_copies();
    }
  }

 private:
  using Decoder = typename Gemm::Decoder;
  static constexpr int kStageChunks = Gemm::kTiling.stage_chunks();
  static constexpr int kLines = 64;
  static constexpr int kPassLines = format::kWarpThreads / 8;

  __device__ int offset(int line) const {
    return format::swizzled_offset(Decoder::place_of(line), piece_);
  }

  /// Whatever lies outside the matrix is zero.
  __device__ void copy(const GemmParams& params, const u8* matrix, int row, int column,
                       u32 destination) const {
    const int line = (Decoder::kAlongK ? row : column) + first_line_;
    const int along = (Decoder::kAlongK ? column : row) + piece_ * 8;
    const int rows = params.targets[0].out_width;
    const int lines_left = (Decoder::kAlongK ? rows : params.columns) - line;
    const int bytes = 2 * max(0, min(8, (Decoder::kAlongK ? params.columns : rows) - along));
    const u8* source = ptx::strided(matrix + 2 * i64{along}, line, params.line_stride_bytes);
    if (bytes == 16 && lines_left > kLines - kPassLines) {
      // The places repeat every 16 lines.
#pragma unroll
      for (int next = 0; next < kLines; next += kPassLines) {
        ptx::copy_async(destination + offset(first_line_ + next % 16) +
                            next / 16 * 16 * format::kTokenChunkBytes,
                        ptx::strided(source, next, params.line_stride_bytes));
      }
      return;
    }
#pragma unroll 1
    for (int next = 0; next < kLines; next += kPassLines) {
      const bool inside = next < lines_left && bytes > 0;
      ptx::copy_async_padded(destination + offset(first_line_ + next),
                             inside ? ptx::strided(source, next, params.line_stride_bytes) : matrix,
                             inside ? bytes : 0);
    }
  }

  typename Gemm::Ring& ring_;
  int first_line_;
  int piece_;
  Cursor<Gemm::kTiling.stages> cursor_;
};

}  // namespace turnout::kernels
