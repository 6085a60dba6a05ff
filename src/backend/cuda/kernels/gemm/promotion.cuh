// Hopper's 8-bit wgmma accumulates in about 14 bits, and drops the rest of each product. Over a
// long K of products with one sign, that loss grows without bound. So the accumulators start again
// for each segment of K, and the segments' sums wait in the staging buffer, as bfloat16.
#pragma once

#include "backend/cuda/kernels/gemm/ring.cuh"
#include "backend/cuda/kernels/ptx/half.cuh"
#include "backend/cuda/kernels/ptx/shared.cuh"
#include "backend/cuda/kernels/tiling.hpp"
#include "base/integers.hpp"

namespace turnout::kernels {

/// On an H200, 2048 products of one sign lose up to 4% of their sum, and of random signs 0.1%.
inline constexpr int kSegmentChunks = 2048 / quant::kChunkColumns;

/// A thread's sums lie among the places of its own warp's results, so no other warp waits for it.
template <class Gemm, int kTokens>
class SegmentSums {
 public:
  __device__ SegmentSums(typename Gemm::Ring& ring, const WarpCoord& coord)
      : first_(ptx::shared_address(ring.staging(coord.row_group * kPanels)) +
               swizzled_offset(coord.lane % kPieceTokens,
                               2 * coord.tile + coord.lane / kPieceTokens)) {}

  __device__ void add(const typename Gemm::Accumulators& acc, bool first) const {
    for_each_piece(acc, [&](u32 place, const float* values) {
      u32 sums[4] = {};
      if (!first) ptx::load_shared<4>(sums, place);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        sums[i] = ptx::BFloat16::fma(ptx::BFloat16::pack(values[2 * i], values[2 * i + 1]),
                                     ptx::BFloat16::power_of_two(0), sums[i]);
      }
      ptx::store_shared(place, sums);
    });
  }

  /// Afterwards the warp may write its results.
  __device__ void add_to(typename Gemm::Accumulators& acc) const {
    for_each_piece(acc, [&](u32 place, float* values) {
      u32 sums[4];
      ptx::load_shared<4>(sums, place);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float2 pair = ptx::BFloat16::unpack(sums[i]);
        values[2 * i] += pair.x;
        values[2 * i + 1] += pair.y;
      }
    });
    __syncwarp();
  }

 private:
  static constexpr int kPanels = Gemm::kTiling.group_panels;
  /// The tokens whose accumulators make a 16-byte piece in each thread.
  static constexpr int kPieceTokens = 2 * kFragmentTokens;

  template <class Accumulators, class Visit>
  __device__ void for_each_piece(Accumulators& acc, const Visit& visit) const {
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
#pragma unroll
      for (int token = 0; token < kTokens; token += kPieceTokens) {
        visit(first_ + (panel * Gemm::kTiling.tokens + token) * kTokenChunkBytes,
              &acc[panel][token / 2]);
      }
    }
  }

  u32 first_;
};

}  // namespace turnout::kernels
