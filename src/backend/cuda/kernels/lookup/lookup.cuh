// backend/common/lookup.hpp on the GPU, with a thread for each step. Any grid covers all the work.
#pragma once

#include "backend/common/lookup.hpp"

namespace turnout::kernels {

using backend::Lookup;

template <quant::Element kElement>
__device__ __forceinline__ void look_up(const Lookup& lookup) {
  const i64 steps = lookup.row_steps();
  for (i64 index = i64{blockIdx.x} * blockDim.x + threadIdx.x; index < lookup.tokens * steps;
       index += i64{gridDim.x} * blockDim.x) {
    backend::look_up_step<kElement>(lookup, index / steps, index % steps);
  }
}

}  // namespace turnout::kernels
