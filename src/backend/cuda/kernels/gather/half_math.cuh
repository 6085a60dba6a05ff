// A tile's product of 16-bit operands, on mma.sync. Each operand reaches shared memory in its own
// order, so that neighbours in memory are one copy, and ldmatrix transposes it if need be.
#pragma once

#include "backend/cuda/kernels/gather/operand.cuh"
#include "backend/cuda/kernels/gather/params.cuh"
#include "backend/cuda/kernels/ptx/copy.cuh"
#include "backend/cuda/kernels/ptx/half.cuh"
#include "backend/cuda/kernels/ptx/mma.cuh"
#include "backend/cuda/kernels/tiling.hpp"
#include "base/integers.hpp"

namespace turnout::kernels {

/// 64 lines by 64 of K. `kAcross` says that neighbouring lines are neighbours in memory.
template <bool kAcross>
struct Square {
  static constexpr int kSide = 64;

  __device__ static void fill(u32 square, const StridedOperand<u16>& operand, int first_line,
                              int first_k) {
#pragma unroll 1
    for (int piece = threadIdx.x; piece < kSide * 8; piece += kProductThreads) {
      const int line = first_line + (kAcross ? piece % 8 * 8 : piece / 8);
      const int k = first_k + (kAcross ? piece / 8 : piece % 8 * 8);
      // These lines are left uninitialized: they affect only results that are never stored.
      if (line >= operand.lines) continue;
      const u32 place = square + swizzled_offset(piece / 8, piece % 8);
      const auto element = [&](int i) -> u32 {
        return operand.at(line + kAcross * i, k + !kAcross * i);
      };
      const bool whole = operand.holds(line, k) &&
                         operand.holds(line + kAcross * 7, k + !kAcross * 7) &&
                         (kAcross || operand.depth_stride == 1);
      if (whole && reinterpret_cast<u64>(operand.address(line, k)) % 16 == 0) {
        ptx::copy_async(place, operand.address(line, k));
        continue;
      }
      u32 pairs[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) pairs[i] = element(2 * i) | element(2 * i + 1) << 16;
#pragma unroll
      for (int i = 0; i < 4; ++i) ptx::store_shared(place + 4 * i, pairs[i]);
    }
  }

  /// 16 lines by one step of K, in the order of the A operand.
  __device__ static void load(u32 (&fragment)[4], u32 square, int line, int step) {
    const int lane = threadIdx.x % 32;
    ptx::load_matrices<kAcross>(
        fragment, square + (kAcross ? swizzled_offset(step * 16 + lane / 16 * 8 + lane % 8,
                                                      line / 8 + lane / 8 % 2)
                                    : swizzled_offset(line + lane % 16, step * 2 + lane / 16)));
  }
};

/// Each warp takes all the rows, and 32 columns.
template <class Half, bool kAcrossA, bool kAcrossB>
struct HalfMath {
  using Element = u16;

  /// Calls `put(row, column, element)` for the whole tile.
  template <class Put>
  __device__ static void run(ProductShared& shared, const StridedOperand<u16>& a,
                             const StridedOperand<u16>& b, const Put& put) {
    const auto square = [&](int stage, int index) {
      return ptx::shared_address(shared.squares[stage][index]);
    };
    const auto fill = [&](int stage, int k) {
      Square<kAcrossA>::fill(square(stage, 0), a, 0, k);
      for (int half = 0; half < 2; ++half)
        Square<kAcrossB>::fill(square(stage, 1 + half), b, half * kSide, k);
    };
    const int first_column = threadIdx.x / 32 * 32;
    float acc[4][4][4] = {};
    // Copies stay aligned if they start at a multiple of eight.
    int k = a.range.begin / 8 * 8;
    if (k < a.range.end) fill(0, k);
    for (int stage = 0; k < a.range.end; k += kSide, stage ^= 1) {
      ptx::finish_copies();
      __syncthreads();
      if (k + kSide < a.range.end) fill(stage ^ 1, k + kSide);
      __syncwarp();
      multiply(square(stage, 0), square(stage, 1 + first_column / kSide), first_column % kSide,
               a.lines, acc);
    }

    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int i = 0; i < 64; ++i) {
      put(i / 16 * 16 + i / 2 % 2 * 8 + lane / 4,
          first_column + i / 4 % 4 * 8 + lane % 4 * 2 + i % 2,
          static_cast<u16>(Half::pack(acc[i / 16][i / 4 % 4][i % 4], 0)));
    }
  }

 private:
  static constexpr int kSide = Square<false>::kSide;

  __device__ static void multiply(u32 a_square, u32 b_square, int first_line, int rows,
                                  float (&acc)[4][4][4]) {
#pragma unroll
    for (int step = 0; step < kSide / 16; ++step) {
      u32 b[2][4];
#pragma unroll
      for (int half = 0; half < 2; ++half)
        Square<kAcrossB>::load(b[half], b_square, first_line + half * 16, step);
#pragma unroll
      for (int down = 0; down < 4; ++down) {
        if (down * 16 >= rows) break;
        u32 a[4];
        Square<kAcrossA>::load(a, a_square, down * 16, step);
#pragma unroll
        for (int across = 0; across < 4; ++across) {
          const u32 operand[] = {b[across / 2][across % 2], b[across / 2][2 + across % 2]};
          ptx::mma<Half>(acc[down][across], a, operand);
        }
      }
    }
  }
};

}  // namespace turnout::kernels
