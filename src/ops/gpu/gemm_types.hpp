// The kernels' names for the host's types.
#pragma once

#include "base/rows.hpp"
#include "kernels/any_float.cuh"

namespace turnout::gpu {

inline const char* half_name(DType dtype) {
  return dtype == DType::BFloat16 ? "ptx::BFloat16" : "ptx::Float16";
}

inline kernels::AnyFloats any_floats(const Rows& rows) {
  if (rows.dtype == DType::Float32) return {rows.data, kernels::FloatType::Float32};
  return {rows.data, rows.dtype == DType::Float16 ? kernels::FloatType::Float16
                                                  : kernels::FloatType::BFloat16};
}

}  // namespace turnout::gpu
