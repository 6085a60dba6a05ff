// Runs a post-op. After a GEMM, PDL lets it load all but its input while the GEMM still runs.
#pragma once

#include "backend/common/post_ops.hpp"
#include "backend/cuda/kernels/gemm/epilogues.cuh"
#include "backend/cuda/kernels/post_op/params.cuh"
#include "backend/cuda/kernels/ptx/barrier.cuh"
#include "backend/cuda/kernels/ptx/half.cuh"
#include "base/integers.hpp"

namespace turnout::kernels {

/// A thread's columns are either all in range or all out. No load has a branch of its own, which
/// would serialize the loads.
template <class Half, class InputElement, int kColumns>
struct PostOpIo {
  using Element = u16;
  using Input = InputElement;
  using Row = backend::Values<kColumns>;
  static constexpr int kWidth = kColumns;
  static constexpr int kBatch = 4;

  __device__ static void await_input() { ptx::wait_for_predecessor(); }

  __device__ static Row load(const u16* place, i64 /*step*/, int /*room*/) {
    return load_halves<Half>(place);
  }

  __device__ static Row load(const float* place, i64 /*step*/, int /*room*/) {
    if constexpr (kColumns == 1) {
      return {{*place}};
    } else {
      const float4 a = reinterpret_cast<const float4*>(place)[0];
      const float4 b = reinterpret_cast<const float4*>(place)[1];
      return {{a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w}};
    }
  }

  __device__ static float load(const AnyFloats& floats, i64 index) {
    const int wide = floats.type == FloatType::Float32 ? 1 : 0;
    const auto* place = static_cast<const u16*>(floats.place(index));
    const u32 high = place[wide];
    const u32 low = place[0] * wide;
    return floats.type == FloatType::Float16 ? ptx::widen_fp16(high)
                                             : __uint_as_float(high << 16 | low);
  }

  __device__ static Row load(const AnyFloats& floats, i64 first, int /*room*/) {
    if constexpr (kColumns == 1) {
      return {{load(floats, first)}};
    } else if (floats.type == FloatType::Float32) {
      return load(static_cast<const float*>(floats.data) + first, 1, kColumns);
    } else {
      const u16* place = static_cast<const u16*>(floats.data) + first;
      return floats.type == FloatType::Float16 ? load_halves<ptx::Float16>(place)
                                               : load_halves<ptx::BFloat16>(place);
    }
  }

  __device__ static void store(u16* place, i64 /*step*/, int /*room*/, const Row& row) {
    if constexpr (kColumns == 1) {
      *place = static_cast<u16>(Half::pack(row.at[0], 0));
    } else {
      const auto pair = [&](int i) { return Half::pack(row.at[i], row.at[i + 1]); };
      *reinterpret_cast<uint4*>(place) = {pair(0), pair(2), pair(4), pair(6)};
    }
  }

  __device__ static float round(float value) { return Half::unpack(Half::pack(value, 0)).x; }
  __device__ static float silu(float value) { return kernels::silu(value); }
  __device__ static float multiply_add(float a, float b, float c) { return fmaf(a, b, c); }

 private:
  template <class Type>
  __device__ static Row load_halves(const u16* place) {
    if constexpr (kColumns == 1) {
      return {{Type::unpack(*place).x}};
    } else {
      const uint4 piece = *reinterpret_cast<const uint4*>(place);
      const float2 a = Type::unpack(piece.x);
      const float2 b = Type::unpack(piece.y);
      const float2 c = Type::unpack(piece.z);
      const float2 d = Type::unpack(piece.w);
      return {{a.x, a.y, b.x, b.y, c.x, c.y, d.x, d.y}};
    }
  }
};

template <template <class> class PostOp, class Half, class Input, int kColumns>
__device__ __forceinline__ void run_post_op(const PostOpKernelParams& params) {
  const int run_blocks = ceil_div(params.step.width, kPostOpThreads * kColumns);
  const int begin = blockIdx.x / run_blocks * params.run_tokens;
  const int column = (blockIdx.x % run_blocks * kPostOpThreads + threadIdx.x) * kColumns;
  if (params.follows_product) {
    if (params.launches_early) ptx::launch_dependents();
    __threadfence();  // Earlier kernels have finished, but L1 may hold what they overwrote.
  } else {
    ptx::wait_for_predecessor();
  }
  if (column < params.step.width) {
    PostOp<PostOpIo<Half, Input, kColumns>>::apply(
        params.step, begin, begin + min(params.run_tokens, params.step.tokens - begin), column);
  }
  // It waits even if it reads no input: the next kernel relies on this one ending after the
  // previous.
  ptx::wait_for_predecessor();
}

}  // namespace turnout::kernels
