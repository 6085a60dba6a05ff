#include "pytorch.hpp"

#include <array>
#include <cstdint>
#include <string>
#include <unordered_map>

namespace turnout::python::pytorch {
namespace {

nb::object interned(const char* text) { return checked(PyUnicode_InternFromString(text)); }

/// What calls need of the `torch` module, looked up once and never released.
struct Torch {
  nb::object module = nb::module_::import_("torch");
  nb::object tensor_type = module.attr("Tensor");
  nb::object requires_grad = tensor_type.attr("requires_grad");
  nb::object is_neg = tensor_type.attr("is_neg");
  nb::object new_empty = tensor_type.attr("new_empty");
  nb::object empty_like = module.attr("empty_like");
  nb::object is_grad_enabled = module.attr("is_grad_enabled");
  nb::object untyped_storage = tensor_type.attr("untyped_storage");
  nb::object storage_offset = tensor_type.attr("storage_offset");
  nb::object storage_bytes = module.attr("UntypedStorage").attr("nbytes");
  nb::object increment_version = module.attr("_C").attr("_increment_version");
  nb::object forward_ad = nb::module_::import_("torch.autograd.forward_ad");
  nb::object current_level = interned("_current_level");
  nb::object dtype_keyword = nb::make_tuple(interned("dtype"));
  std::unordered_map<DType, nb::object> dtypes;

  nb::handle dtype(DType dtype) {
    nb::object& object = dtypes[dtype];
    if (!object.is_valid()) object = module.attr(std::string(to_string(dtype)).c_str());
    return object;
  }
};

/// The same for what only a build with CUDA has.
struct TorchCuda {
  nb::object module = nb::module_::import_("torch._C");
  nb::object current_device = module.attr("_cuda_getDevice");
  nb::object allocate = module.attr("_cuda_cudaCachingAllocator_raw_alloc");
  nb::object release = module.attr("_cuda_cudaCachingAllocator_raw_delete");
};

// An import may release the GIL, so a guarded static's lock could deadlock against it.
template <class Api = Torch>
Api& torch() {
  static Api* instance = nullptr;
  if (instance == nullptr) instance = new Api;
  return *instance;
}

bool is_true(const nb::object& result) { return result.ptr() == Py_True; }

nb::object call_on(nb::handle function, nb::handle argument) {
  return checked(PyObject_CallOneArg(function.ptr(), argument.ptr()));
}

/// Takes the result of a call that allocates. On the CPU, PyTorch reports a lack of memory as a
/// plain RuntimeError.
nb::object allocated(PyObject* tensor) {
  if (tensor != nullptr) return nb::steal(tensor);
  nb::python_error error;
  const std::string message = nb::str(error.value()).c_str();
  if (error.matches(torch().module.attr("OutOfMemoryError")) ||
      message.find("DefaultCPUAllocator") != std::string::npos) {
    raise_message(PyExc_MemoryError, message);
  }
  error.restore();
  throw nb::python_error();
}

}  // namespace

void check_type(nb::handle type, Name name) {
  constexpr const char* kHook = "__torch_dispatch__";
  if (nb::getattr(type, kHook).is(nb::getattr(torch().tensor_type, kHook))) return;
  raise(PyExc_BufferError, name, " is a ", nb::type_name(type).c_str(), ", whose values ", kHook,
        " defines; pass a plain torch.Tensor");
}

void check_not_negated(nb::handle tensor, Name name) {
  if (!is_true(call_on(torch().is_neg, tensor))) return;
  raise(PyExc_BufferError, name, " is a lazily negated view; call resolve_neg() on it");
}

void check_not_conjugated(nb::handle tensor, Name name) {
  if (!is_true(tensor.attr("is_conj")())) return;
  raise(PyExc_BufferError, name, " is a lazily conjugated view; call resolve_conj() on it");
}

void check_no_gradient(nb::handle tensor, Name name) {
  PyObject* property = torch().requires_grad.ptr();
  if (!is_true(checked(Py_TYPE(property)->tp_descr_get(property, tensor.ptr(), nullptr)))) return;
  if (!is_true(torch().is_grad_enabled())) return;
  raise(PyExc_BufferError, name,
        " requires grad, but Turnout computes no gradients; detach it, or use torch.no_grad()");
}

void check_no_tangent(nb::handle tensor, Name name) {
  const Torch& api = torch();
  // Unpacking takes microseconds, and only within a dual level can there be a tangent.
  if (nb::cast<int>(nb::getattr(api.forward_ad, api.current_level)) < 0) return;
  const nb::object tangent = api.forward_ad.attr("unpack_dual")(tensor).attr("tangent");
  if (tangent.is_none()) return;
  raise(PyExc_NotImplementedError, name,
        " has a forward-mode tangent, but Turnout computes no derivatives; detach it");
}

void check_not_transformed(nb::handle tensor, Name name) {
  const nb::object functorch = torch().module.attr("_C").attr("_functorch");
  if (!is_true(functorch.attr("is_functorch_wrapped_tensor")(tensor))) return;
  raise(PyExc_NotImplementedError, name,
        " belongs to a torch.func transform, but Turnout has no batching rule, gradient or "
        "forward-mode tangent");
}

void check_not_meta(nb::handle tensor, Name name) {
  if (!is_true(tensor.attr("is_meta"))) return;
  raise(PyExc_ValueError, name, " is on the meta device, so it has no values; load it first");
}

void check_storage(nb::handle tensor, const Description& description, Name name) {
  const Torch& api = torch();
  auto last = nb::cast<std::int64_t>(call_on(api.storage_offset, tensor));
  for (int axis = 0; axis < description.shape.size(); ++axis) {
    if (description.shape[axis] == 0) return;
    last += (description.shape[axis] - 1) * description.strides[axis];
  }
  const std::int64_t needed = (last + 1) * (description.dtype.bits * description.dtype.lanes / 8);
  const auto held =
      nb::cast<std::int64_t>(call_on(api.storage_bytes, call_on(api.untyped_storage, tensor)));
  if (held >= needed) return;
  raise(PyExc_ValueError, name, " needs ", needed, " bytes of storage, which was resized to ", held,
        "; restore it first");
}

void mark_written(nb::handle tensor) { call_on(torch().increment_version, nb::make_tuple(tensor)); }

nb::object empty(nb::handle like, DType dtype, const Dims& shape) {
  Torch& api = torch();
  const nb::tuple size = to_tuple(shape);
  const std::array arguments{like.ptr(), size.ptr(), api.dtype(dtype).ptr()};
  return allocated(
      PyObject_Vectorcall(api.new_empty.ptr(), arguments.data(), 2, api.dtype_keyword.ptr()));
}

nb::object empty_like(nb::handle like) {
  return allocated(PyObject_CallOneArg(torch().empty_like.ptr(), like.ptr()));
}

nb::object empty_on_stream(nb::handle like, DType dtype, const Dims& shape, Device device,
                           Stream stream) {
  const nb::object cuda = torch().module.attr("cuda");
  const auto address = reinterpret_cast<std::uintptr_t>(stream);
  const nb::object scope =
      cuda.attr("stream")(stream == nullptr ? cuda.attr("default_stream")(device.index)
                                            : cuda.attr("ExternalStream")(address, device.index));
  return within(scope, [&] { return empty(like, dtype, shape); });
}

bool GpuScratch::serves(Device device) {
  return device.is_cuda() && nb::cast<int>(torch<TorchCuda>().current_device()) == device.index;
}

GpuScratch::GpuScratch(std::size_t bytes, Stream stream) {
  const nb::int_ size(bytes);
  const nb::int_ handle(reinterpret_cast<std::uintptr_t>(stream));
  const std::array arguments{size.ptr(), handle.ptr()};
  address_ = allocated(
      PyObject_Vectorcall(torch<TorchCuda>().allocate.ptr(), arguments.data(), 2, nullptr));
}

GpuScratch::~GpuScratch() {
  const nb::error_scope pending_exception;
  PyObject* const release = torch<TorchCuda>().release.ptr();
  if (!nb::steal(PyObject_CallOneArg(release, address_.ptr())).is_valid())
    PyErr_WriteUnraisable(release);
}

}  // namespace turnout::python::pytorch
