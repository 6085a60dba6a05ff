#include "call.hpp"

#include <string>

#include "allocation.hpp"
#include "cupy.hpp"
#include "gil.hpp"
#include "ops/shapes.hpp"
#include "runtime/memory.hpp"

namespace turnout::python {

Call::~Call() {
  if (stream_workspace_ == nullptr) return;
  cuda::free_on_stream(x().device().index, stream_workspace_, operands_.stream());
}

Result Call::output(nb::handle out, DType dtype, const Dims& shape) {
  if (!out.is_none()) return {operands_.add("out", out, Use::Write), nb::borrow(out)};
  return allocate_result(dtype, shape);
}

Result Call::output(nb::handle out, DType dtype, std::int64_t width) {
  return output(out, dtype, ops::with_last(x().shape(), width));
}

nb::handle Call::part_of(nb::handle out, int index, int count) const {
  if (out.is_none()) return out;
  if (!nb::isinstance<nb::tuple>(out) || PyTuple_GET_SIZE(out.ptr()) != count) {
    raise(PyExc_TypeError, operands_.name("out"), " is a ", name_of_type(out),
          ", but must be a tuple of ", count, " tensors");
  }
  return PyTuple_GET_ITEM(out.ptr(), index);
}

std::vector<Result> Call::outputs(nb::handle out, const Dims& widths) {
  std::vector<Result> results;
  results.reserve(static_cast<std::size_t>(widths.size()));
  for (int i = 0; i < widths.size(); ++i) {
    results.push_back(output(part_of(out, i, widths.size()), x().dtype(), widths[i]));
    if (const Tensor& given = results.back().tensor;
        given.rank() == 0 || given.shape()[-1] != widths[i]) {
      raise(PyExc_ValueError, operands_.name("out"), '[', i, "] has shape ",
            to_string(given.shape()), ", but must be [..., ", widths[i], ']');
    }
  }
  return results;
}

Result Call::allocate_result(DType dtype, const Dims& shape) {
  const Name name = operands_.name("the result");
  const Library library = operands_.library();
  const Device device = x().device();
  const std::string_view other_dtype = dtype == x().dtype() ? "" : to_string(dtype);
  if (library.kind == Library::Kind::NumPy) {
    const nb::object array = nb::module_::import_("numpy").attr("empty")(
        to_tuple(shape), other_dtype.empty() ? nb::object(x_object_.attr("dtype"))
                                             : nb::str(other_dtype.data(), other_dtype.size()));
    return {operands_.add(name.argument, array, Use::Write), array};
  }
  if (library.kind == Library::Kind::CuPy && operands_.on_current_stream()) {
    const nb::object array = cupy::empty(x_object_, other_dtype, shape);
    return {operands_.add(name.argument, array, Use::Write), array};
  }
  const auto own_array = [&] { return without_gil([&] { return Array(dtype, shape, device); }); };
  if (library.table == nullptr) {
    const Array array = own_array();
    return {array, nb::cast(view_of(array, operands_.origin())),
            library.kind != Library::Kind::View};
  }
  nb::object object;
  if (library.kind != Library::Kind::PyTorch) {
    ManagedTensor managed = allocate_with(*library.table, dtype, shape, device, name);
    object = to_object(*library.table,
                       managed ? std::move(managed) : export_tensor(view_of(own_array())), name);
  } else if (operands_.on_current_stream()) {
    const bool alike = dtype == x().dtype() && shape == x().shape() && x().is_contiguous();
    object = alike ? pytorch::empty_like(x_object_) : pytorch::empty(x_object_, dtype, shape);
  } else {
    object = pytorch::empty_on_stream(x_object_, dtype, shape, device, operands_.stream());
  }
  return {operands_.keep(borrow_tensor(object, *library.table, name), name), object};
}

Context Call::use_workspace(nb::handle workspace) {
  const Tensor tensor = operands_.add("workspace", workspace, Use::Write);
  const Name name = operands_.name("workspace");
  if (tensor.device() != x().device()) {
    raise(PyExc_ValueError, name, " is on ", to_string(tensor.device()), ", but must be on ",
          to_string(x().device()), ", as the operands are");
  }
  if (!tensor.is_contiguous()) {
    raise(PyExc_ValueError, name, " has shape ", to_string(tensor.shape()), " and strides ",
          to_string(tensor.strides()), ", but must be contiguous");
  }
  const auto bytes = static_cast<std::size_t>(tensor.element_count()) * size_of(tensor.dtype());
  return {operands_.stream(), tensor.data(), bytes};
}

Context Call::allocate_workspace(std::size_t bytes) {
  Context context{operands_.stream(), nullptr, bytes};
  if (bytes == 0) return context;
  const Device device = x().device();
  const Dims shape{static_cast<std::int64_t>(bytes)};
  // A library takes the memory back on return, while the GPU still uses it. That is safe only if
  // whatever reuses it is queued on the same stream.
  if (const Library origin = operands_.origin();
      origin.table != nullptr && operands_.on_current_stream()) {
    if (origin.kind == Library::Kind::PyTorch && pytorch::GpuScratch::serves(device)) {
      context.workspace = pytorch_workspace_.emplace(bytes, context.stream).data();
      return context;
    }
    library_workspace_ =
        allocate_with(*origin.table, DType::UInt8, shape, device, operands_.name("the workspace"));
  }
  if (library_workspace_) {
    const DLTensor& tensor = library_workspace_->dl_tensor;
    context.workspace = static_cast<std::byte*>(tensor.data) + tensor.byte_offset;
  } else if (device.is_cuda()) {
    stream_workspace_ = cuda::allocate_on_stream(device.index, bytes, context.stream);
    context.workspace = stream_workspace_;
  } else {
    context.workspace = host_workspace_.emplace(DType::UInt8, shape).data();
  }
  return context;
}

nb::object Call::finish(const Result& result) const {
  return result.needs_conversion ? convert_like(x_object_, result.object) : result.object;
}

nb::tuple Call::finish(const std::vector<Result>& results) const {
  nb::list objects;
  for (const Result& result : results) objects.append(finish(result));
  return nb::tuple(objects);
}

}  // namespace turnout::python
