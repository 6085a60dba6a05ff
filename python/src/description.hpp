#pragma once

#include <dlpack/dlpack.h>

#include "errors.hpp"
#include "turnout/tensor.hpp"

namespace turnout::python {

/// Where a tensor's elements are. Unlike a Tensor, it may have any of DLPack's element types.
struct Description {
  void* data = nullptr;
  DLDataType dtype{};
  Device device;
  Dims shape;
  Dims strides;
  bool readonly = false;
};

/// A description, and what keeps its memory alive beside the object that it came from.
struct Imported {
  Description description;
  nb::object keeper;
};

[[nodiscard]] Description describe(const DLTensor& tensor, Name name);
[[nodiscard]] Description describe(const Tensor& tensor);

[[nodiscard]] Dims row_major_strides(const Dims& shape);

/// Raises TypeError for an element type that no operation takes.
[[nodiscard]] Tensor to_tensor(const Description& description, Name name);

[[nodiscard]] DLDevice to_dlpack(Device device);
/// The result points at the description's shape and strides.
[[nodiscard]] DLTensor to_dlpack(const Description& description);

[[nodiscard]] nb::tuple to_tuple(const Dims& dims);

}  // namespace turnout::python
