#pragma once

#include "base/integers.hpp"
#include "turnout/tensor.hpp"

namespace turnout {

/// A validated matrix as the back ends take it: each row is contiguous and element-aligned.
struct Rows {
  void* data = nullptr;
  DType dtype = DType::Float32;
  i64 count = 0;
  i64 width = 0;
  i64 stride = 0;  ///< In elements. It is not negative, and less than 2^32 bytes.
};

}  // namespace turnout
