// CuPy has a current stream and a memory pool, but no C exchange API through which to reach them.
#pragma once

#include "errors.hpp"
#include "turnout/tensor.hpp"

namespace turnout::python::cupy {

[[nodiscard]] Stream current_stream(Device device);

/// From the pool of the current stream. Its dtype is that of `like` if `dtype` is empty.
[[nodiscard]] nb::object empty(nb::handle like, std::string_view dtype, const Dims& shape);

}  // namespace turnout::python::cupy
