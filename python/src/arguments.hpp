// Arguments that are not tensors.
#pragma once

#include <cstdint>
#include <optional>

#include "errors.hpp"
#include "turnout/tensor.hpp"

namespace turnout::python {

/// "cpu", "cuda" or "cuda:N", or anything that prints so, such as a torch.device.
[[nodiscard]] Device parse_device(nb::handle device);

/// A name such as "bfloat16", a torch.dtype, or a NumPy dtype or scalar type.
[[nodiscard]] DType parse_dtype(nb::handle dtype, Name name);

/// An int or an object with `__cuda_stream__`. Empty for None.
[[nodiscard]] std::optional<Stream> parse_stream(nb::handle stream, Name name);

/// The default stream has two handles, 0 and 1. Both give null, so that streams can be compared.
[[nodiscard]] Stream stream_from_handle(std::intptr_t handle);

[[nodiscard]] void* to_pointer(nb::handle address);
[[nodiscard]] Dims to_dims(nb::handle sequence, Name name);

/// The C++ object inside an instance of one of this module's classes.
template <class Class>
[[nodiscard]] const Class& instance(nb::handle object, Name name, const char* class_name) {
  if (!nb::isinstance<Class>(object)) {
    raise(PyExc_TypeError, name, " is a ", name_of_type(object), ", but must be a turnout.",
          class_name);
  }
  if (!nb::inst_ready(object)) raise(PyExc_TypeError, name, " has not been initialized");
  return *nb::inst_ptr<Class>(object);
}

}  // namespace turnout::python
