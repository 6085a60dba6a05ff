// Tensors as plain doubles. Decoding shares no code with the library.
#pragma once

#include <cstdint>
#include <vector>

#include "turnout/array.hpp"
#include "turnout/tensor.hpp"

namespace turnout::test {

using Values = std::vector<double>;

double decode_e2m1(unsigned code);
double decode_e4m3(unsigned byte);

/// The element that is `offset` elements after a CPU tensor's first.
double element_at(const Tensor& tensor, std::int64_t offset);

/// Every element in row-major order, for any strides and device.
Values read(const Tensor& tensor);

/// A contiguous array of `values`, rounded to `dtype`. E4M3 values are given as their bytes.
Array make_array(DType dtype, const Dims& shape, const Values& values, Device device = {});

/// A contiguous copy on `device`, finished on return.
Array copy_to(Device device, const Tensor& tensor);

/// The indices [begin, end) of one axis, as a view.
Tensor slice(const Tensor& tensor, int axis, std::int64_t begin, std::int64_t end);

}  // namespace turnout::test
