// A tile's product of float32 operands, on CUDA cores: tensor cores would round them to TF32.
#pragma once

#include "backend/cuda/kernels/gather/operand.cuh"
#include "backend/cuda/kernels/gather/params.cuh"
#include "base/integers.hpp"

namespace turnout::kernels {

/// Each thread takes 8 rows by 8 columns. `kAcross` says that neighbouring lines are neighbours in
/// memory.
template <bool kAcrossA, bool kAcrossB>
struct FloatMath {
  using Element = float;

  /// Calls `put(row, column, element)` for the whole tile.
  template <class Put>
  __device__ static void run(ProductShared& shared, const StridedOperand<float>& a,
                             const StridedOperand<float>& b, const Put& put) {
    auto& stage = *reinterpret_cast<Stage*>(shared.squares);
    static_assert(sizeof(Stage) <= sizeof(shared.squares));
    const int first_row = threadIdx.x / 16 * 8;
    const int first_column = threadIdx.x % 16;
    float acc[8][8] = {};
    for (int first_k = a.range.begin; first_k < a.range.end; first_k += kDepth) {
      fill<kAcrossA, kProductRows>(stage, 0, a, first_k);
      fill<kAcrossB, kProductColumns>(stage, kProductRows, b, first_k);
      __syncthreads();
#pragma unroll 4
      for (int k = 0; k < kDepth && first_row < a.lines; ++k) {
#pragma unroll
        for (int i = 0; i < 64; ++i) {
          float& sum = acc[i / 8][i % 8];
          sum = fmaf(stage[k][first_row + i / 8],
                     stage[k][kProductRows + first_column + i % 8 * 16], sum);
        }
      }
      __syncthreads();
    }
#pragma unroll
    for (int i = 0; i < 64; ++i)
      put(first_row + i / 8, first_column + i % 8 * 16, acc[i / 8][i % 8]);
  }

 private:
  static constexpr int kDepth = 32;
  /// An odd width keeps stores along K free of bank conflicts.
  using Stage = float[kDepth][kProductRows + kProductColumns + 1];

  template <bool kAcross, int kLines>
  __device__ static void fill(Stage& stage, int first, const StridedOperand<float>& operand,
                              int first_k) {
#pragma unroll 8
    for (int i = threadIdx.x; i < kLines * kDepth; i += kProductThreads) {
      const int line = kAcross ? i % kLines : i / kDepth;
      const int k = kAcross ? i / kLines : i % kDepth;
      stage[k][first + line] = operand.at(line, first_k + k);
    }
  }
};

}  // namespace turnout::kernels
