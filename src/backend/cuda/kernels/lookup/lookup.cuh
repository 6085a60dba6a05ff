// backend/common/lookup.hpp on the GPU. Any grid covers all the work.
#pragma once

#include "backend/cuda/kernels/lookup/params.cuh"
#include "backend/cuda/kernels/ptx/half.cuh"

namespace turnout::kernels {

/// One instruction for two values.
struct PairRounding {
  template <class Half>
  __device__ static quant::Step<u16> to(const quant::Step<float>& values) {
    quant::Step<u16> halves;
#pragma unroll
    for (int i = 0; i < quant::kStepColumns; i += 2) {
      const u32 pair = Half::pack(values.at[i], values.at[i + 1]);
      halves.at[i] = static_cast<u16>(pair);
      halves.at[i + 1] = static_cast<u16>(pair >> 16);
    }
    return halves;
  }
  __device__ static quant::Step<u16> to_bfloat16(const quant::Step<float>& values) {
    return to<ptx::BFloat16>(values);
  }
  __device__ static quant::Step<u16> to_float16(const quant::Step<float>& values) {
    return to<ptx::Float16>(values);
  }
};

template <quant::Encoding kEncoding>
__device__ __forceinline__ void look_up(const LookupParams& params) {
  const backend::Lookup& lookup = params.lookup;
  // As a constant, it folds the arithmetic on addresses, which would outweigh the decoding.
  quant::Layout layout = lookup.table.layout;
  layout.encoding = kEncoding;
  const int lanes = 1 << params.lane_bits;
  for (i64 index = i64{blockIdx.x} * blockDim.x + threadIdx.x; index < params.threads();
       index += i64{gridDim.x} * blockDim.x) {
    // Of eight rows the even ones come first, so that a warp's rows all take one branch.
    const i64 place = index >> params.lane_bits;
    const i64 token = (place & ~i64{7}) | (place & 3) << 1 | (place >> 2 & 1);
    if (token >= lookup.tokens) continue;
    backend::look_up_steps<kEncoding.element, PairRounding>(
        lookup, layout, token, static_cast<int>(index & (lanes - 1)), lanes);
  }
}

}  // namespace turnout::kernels
