#pragma once

#include "backend/common/gather.hpp"
#include "base/integers.hpp"

namespace turnout::kernels {

/// A tile's share of one operand. Element (line, k) is at `data[offsets[line] + k * depth_stride]`,
/// where a line is a row of a or a column of b.
template <class Element>
struct StridedOperand {
  const Element* data;
  const i64* offsets;
  int lines;
  i64 depth_stride;
  backend::StridedProduct::Range range;

  __device__ bool holds(int line, int k) const {
    return line < lines && k >= range.begin && k < range.end;
  }
  __device__ const Element* address(int line, int k) const {
    return data + offsets[line] + k * depth_stride;
  }
  /// Zero outside the tile and the range.
  __device__ Element at(int line, int k) const {
    return holds(line, k) ? *address(line, k) : Element{};
  }
};

}  // namespace turnout::kernels
