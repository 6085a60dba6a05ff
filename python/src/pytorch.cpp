#include "pytorch.hpp"

#include <array>
#include <cstdint>
#include <string>
#include <unordered_map>

#include "description.hpp"

namespace turnout::python::pytorch {
namespace {

/// What calls need of the `torch` module, looked up once and never released.
struct Torch {
  nb::object module = nb::module_::import_("torch");
  nb::object tensor_type = module.attr("Tensor");
  nb::object requires_grad = tensor_type.attr("requires_grad");
  nb::object is_neg = tensor_type.attr("is_neg");
  nb::object new_empty = tensor_type.attr("new_empty");
  nb::object empty_like = module.attr("empty_like");
  nb::object is_grad_enabled = module.attr("is_grad_enabled");
  nb::object dtype_keyword = nb::make_tuple(checked(PyUnicode_InternFromString("dtype")));
  std::unordered_map<DType, nb::object> dtypes;

  nb::handle dtype(DType dtype) {
    nb::object& object = dtypes[dtype];
    if (!object.is_valid()) object = module.attr(std::string(to_string(dtype)).c_str());
    return object;
  }
};

// An import may release the GIL, so a guarded static's lock could deadlock against it.
Torch& torch() {
  static Torch* instance = nullptr;
  if (instance == nullptr) instance = new Torch;
  return *instance;
}

bool is_true(const nb::object& result) { return result.ptr() == Py_True; }

}  // namespace

void check_type(nb::handle type, Name name) {
  constexpr const char* kHook = "__torch_dispatch__";
  if (nb::getattr(type, kHook).is(nb::getattr(torch().tensor_type, kHook))) return;
  raise(PyExc_BufferError, name, " is a ", nb::type_name(type).c_str(), ", whose values ", kHook,
        " defines; pass a plain torch.Tensor");
}

void check_not_negated(nb::handle tensor, Name name) {
  if (!is_true(checked(PyObject_CallOneArg(torch().is_neg.ptr(), tensor.ptr())))) return;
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

nb::object empty(nb::handle like, DType dtype, const Dims& shape) {
  Torch& api = torch();
  const nb::tuple size = to_tuple(shape);
  const std::array arguments{like.ptr(), size.ptr(), api.dtype(dtype).ptr()};
  return checked(
      PyObject_Vectorcall(api.new_empty.ptr(), arguments.data(), 2, api.dtype_keyword.ptr()));
}

nb::object empty_like(nb::handle like) {
  return checked(PyObject_CallOneArg(torch().empty_like.ptr(), like.ptr()));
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

}  // namespace turnout::python::pytorch
