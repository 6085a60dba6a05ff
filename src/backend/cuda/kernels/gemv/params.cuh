// The shared memory that the GEMV takes.
#pragma once

#include "backend/cuda/kernels/gemm/params.cuh"
#include "backend/cuda/kernels/tiling.hpp"
#include "base/integers.hpp"

namespace turnout::kernels {

/// One tile's share of a chunk: its codes, its scales, and room for its 8 or 16 zero points.
struct TilePiece {
  explicit constexpr TilePiece(const quant::Encoding& encoding)
      : codes(encoding.tile_code_bytes()),
        scales(encoding.scale == quant::ScaleType::BlockFloat32
                   ? 16
                   : quant::kTileRows / 2 * encoding.row_pair_scale_bytes()),
        zeros(encoding.chunk_zeros() > 0 ? 16 : 0) {}

  int codes;
  int scales;
  int zeros;

  [[nodiscard]] constexpr int bytes() const { return codes + scales + zeros; }
};

constexpr int gemv_warps(const Tiling& tiling) { return tiling.consumer_threads() / kWarpThreads; }

constexpr int gemv_stage_bytes(const Tiling& tiling, const quant::Encoding& encoding) {
  return tiling.group_chunks *
         (tiling.tokens * kTokenChunkBytes + tiling.panels() * TilePiece(encoding).bytes());
}

constexpr int gemv_shared_bytes(const Tiling& tiling, const quant::Encoding& encoding) {
  const int tile_floats = tiling.panels() * quant::kTileRows;
  const int warps = gemv_warps(tiling);
  return warps * tiling.stages * gemv_stage_bytes(tiling, encoding) +
         ((tiling.items + warps) * tiling.tokens + tiling.items) * tile_floats * 4 +
         tiling.items * 16 + 16;
}

}  // namespace turnout::kernels
