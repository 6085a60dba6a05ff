// What PyTorch's C exchange API leaves out. It is reached through Python: libtorch is not linked.
#pragma once

#include <cstddef>

#include "description.hpp"
#include "errors.hpp"
#include "turnout/tensor.hpp"

namespace turnout::python::pytorch {

/// Refuses subclasses such as FakeTensor and DTensor, whose pointer does not lead to their values.
void check_type(nb::handle type, Name name);

/// Refuses a view whose memory holds the negatives of its values.
void check_not_negated(nb::handle tensor, Name name);
/// Refuses a view whose memory holds the conjugates of its values.
void check_not_conjugated(nb::handle tensor, Name name);
/// Refuses a tensor for which PyTorch would record a gradient.
void check_no_gradient(nb::handle tensor, Name name);
/// Refuses a dual tensor of forward-mode differentiation, whose tangent would be lost.
void check_no_tangent(nb::handle tensor, Name name);
/// Refuses the wrapper, without memory, that a torch.func transform puts round a tensor.
void check_not_transformed(nb::handle tensor, Name name);
/// Refuses a tensor that has no memory, because it is on the meta device.
void check_not_meta(nb::handle tensor, Name name);
/// Refuses a tensor whose storage was shrunk under it, which is how some offloading frees memory.
void check_storage(nb::handle tensor, const Description& description, Name name);

/// Bumps the version counter, by which autograd notices that a tensor it saved has changed.
void mark_written(nb::handle tensor);

/// An ordinary tensor on the device of `like`. One from the exchange API's allocator would wrap
/// foreign memory, which cannot be resized and on which `record_stream` silently does nothing.
[[nodiscard]] nb::object empty(nb::handle like, DType dtype, const Dims& shape);
/// With the dtype and the shape of `like`, which is contiguous. It takes half the time of `empty`.
[[nodiscard]] nb::object empty_like(nb::handle like);
/// `empty`, as if `stream` were current: the allocator reuses memory within a stream.
[[nodiscard]] nb::object empty_on_stream(nb::handle like, DType dtype, const Dims& shape,
                                         Device device, Stream stream);

/// Bare memory from PyTorch's allocator, which takes a third of the time of a tensor.
class GpuScratch {
 public:
  /// It works only on PyTorch's current device.
  [[nodiscard]] static bool serves(Device device);

  GpuScratch(std::size_t bytes, Stream stream);
  ~GpuScratch();
  GpuScratch(const GpuScratch&) = delete;
  GpuScratch& operator=(const GpuScratch&) = delete;

  [[nodiscard]] void* data() const { return PyLong_AsVoidPtr(address_.ptr()); }

 private:
  nb::object address_;
};

}  // namespace turnout::python::pytorch
