#include "importer.hpp"

#include <cstdint>
#include <memory>
#include <optional>
#include <tuple>

#include "array_interface.hpp"
#include "dtypes.hpp"
#include "exporter.hpp"
#include "pytorch.hpp"
#include "view.hpp"

namespace turnout::python {
namespace {

using namespace nb::literals;

/// The `stream` of `__dlpack__` that asks the producer to wait for nothing.
constexpr int kNoOrdering = -1;

/// Takes over the duty to call the tensor's deleter.
template <class Managed>
Imported adopt(Managed* tensor, Use use, Name name) {
  std::unique_ptr<Managed, CallDeleter> managed(tensor);
  Imported imported;
  if constexpr (requires { tensor->version; }) {
    imported.description = describe(*tensor, name);
    const bool copied = (tensor->flags & DLPACK_FLAG_BITMASK_IS_COPIED) != 0;
    if (use == Use::Write && copied) {
      raise(PyExc_BufferError, name, " was exported as a copy, so what is written would be lost");
    }
    imported.description.readonly |= copied;  // A view of it may be written to later.
  } else {
    imported.description = describe(tensor->dl_tensor, name);
  }
  imported.keeper = nb::capsule(tensor, [](void* held) noexcept {
    const nb::error_scope pending_exception;
    CallDeleter()(static_cast<Managed*>(held));
  });
  std::ignore = managed.release();
  return imported;
}

Imported own_tensor(nb::handle tensor, const DLPackExchangeAPI& table, Use use, Name name) {
  DLManagedTensorVersioned* managed = nullptr;
  if (table.managed_tensor_from_py_object_no_sync(tensor.ptr(), &managed) != 0 ||
      managed == nullptr) {
    raise_from_producer(name, "managed_tensor_from_py_object_no_sync");
  }
  return adopt(managed, use, name);
}

Imported from_pytorch(nb::handle tensor, const DLPackExchangeAPI& table, Use use, Name name) {
  if (use != Use::Packed) {
    pytorch::check_no_tangent(tensor, name);
    if (use != Use::Encode) pytorch::check_no_gradient(tensor, name);
    pytorch::check_not_negated(tensor, name);
  }
  if (use == Use::Keep) pytorch::check_not_conjugated(tensor, name);
  try {
    // PyTorch has no read-only tensors, so its outputs too can be borrowed.
    // An alias keeps the storage even if the tensor's `data` is replaced.
    Imported imported = use == Use::Keep ? own_tensor(tensor.attr("detach")(), table, use, name)
                                         : borrow_tensor(tensor, table, name);
    if (use != Use::Read && use != Use::Write)
      pytorch::check_storage(tensor, imported.description, name);
    return imported;
  } catch (const nb::python_error&) {
    // PyTorch's own message names neither the argument nor the cause.
    pytorch::check_not_transformed(tensor, name);
    if (use == Use::Stored || use == Use::Packed) pytorch::check_not_meta(tensor, name);
    throw;
  }
}

template <class Managed>
std::optional<Imported> consume(nb::handle capsule, Use use, Name name) {
  using Names = CapsuleNames<Managed>;
  if (PyCapsule_IsValid(capsule.ptr(), Names::kFresh) == 0) return std::nullopt;
  auto* managed = static_cast<Managed*>(PyCapsule_GetPointer(capsule.ptr(), Names::kFresh));
  if (PyCapsule_SetName(capsule.ptr(), Names::kUsed) != 0) throw nb::python_error();
  return adopt(managed, use, name);
}

/// The `stream` argument of `__dlpack__`: None on the CPU, and 1 for CUDA's default stream.
nb::object stream_argument(nb::handle tensor, Stream stream) {
  if (!nb::hasattr(tensor, "__dlpack_device__")) return nb::none();
  const nb::object device = tensor.attr("__dlpack_device__")();
  const nb::int_ type(nb::object{device[0]});
  if (!type.equal(nb::int_(+kDLCUDA)) && !type.equal(nb::int_(+kDLCUDAManaged))) return nb::none();
  return nb::int_(stream == nullptr ? 1 : reinterpret_cast<std::uintptr_t>(stream));
}

nb::object call_dlpack(nb::handle tensor, nb::handle stream) {
  const nb::object method = tensor.attr("__dlpack__");
  nb::dict keywords;
  if (!stream.is_none()) keywords["stream"] = stream;
  try {
    return method("max_version"_a = nb::make_tuple(DLPACK_MAJOR_VERSION, DLPACK_MINOR_VERSION),
                  **keywords);
  } catch (const nb::python_error& error) {
    // Producers older than DLPack 1.0 do not know the keyword.
    if (!error.matches(PyExc_TypeError)) throw;
  }
  return method(**keywords);
}

Imported from_capsule(nb::handle tensor, Use use, nb::handle stream, Name name) {
  const nb::object capsule = call_dlpack(tensor, stream);
  if (auto imported = consume<DLManagedTensorVersioned>(capsule, use, name)) return *imported;
  if (auto imported = consume<DLManagedTensor>(capsule, use, name)) {
    // JAX's arrays are immutable, which before 0.12 its capsules cannot say.
    imported->description.readonly = name_of_type(tensor).starts_with("jaxlib.");
    return *imported;
  }
  raise(PyExc_BufferError, name, " has a __dlpack__ that returned ", nb::repr(capsule).c_str(),
        " instead of an unused DLPack capsule");
}

Imported from_protocols(nb::handle tensor, Use use, Stream stream, Name name) {
  if (nb::hasattr(tensor, "__dlpack__"))
    return from_capsule(tensor, use, stream_argument(tensor, stream), name);
  if (auto imported = from_cuda_array_interface(tensor, stream, name)) return *imported;
  if (auto imported = from_array_interface(tensor, name)) return *imported;
  if (PyObject_CheckBuffer(tensor.ptr()) != 0) return from_buffer(tensor, name);
  raise(PyExc_TypeError, name, " is a ", name_of_type(tensor),
        ", but must be a tensor: an object with __dlpack__, an array interface or a buffer");
}

Imported from_library(nb::handle tensor, Library library, Use use, Stream stream, Name name) {
  switch (library.kind) {
    case Library::Kind::View:
      return {as_view(tensor, name).description, {}};
    case Library::Kind::PyTorch:
      return from_pytorch(tensor, *library.table, use, name);
    case Library::Kind::Exchange:
      // Only the owning export tells whether a tensor is read-only.
      return use == Use::Write || use == Use::Keep ? own_tensor(tensor, *library.table, use, name)
                                                   : borrow_tensor(tensor, *library.table, name);
    case Library::Kind::NumPy:
      // NumPy's __dlpack__ refuses the types of ml_dtypes.
      if (auto imported = from_array_interface(tensor, name)) return *imported;
      break;
    case Library::Kind::CuPy:
      // As with the C exchange API, the consumer orders the streams.
      return from_capsule(tensor, use, nb::int_(kNoOrdering), name);
    case Library::Kind::Other:
      break;
  }
  return from_protocols(tensor, use, stream, name);
}

}  // namespace

Imported import_tensor(nb::handle tensor, Library library, Use use, Stream stream, Name name) {
  Imported imported = from_library(tensor, library, use, stream, name);
  if (use == Use::Write && imported.description.readonly) {
    raise(PyExc_ValueError, name, " is read-only, but must be writable");
  }
  if (use == Use::Encode) imported.description.dtype = codes_as_bytes(imported.description.dtype);
  return imported;
}

Imported borrow_tensor(nb::handle tensor, const DLPackExchangeAPI& table, Name name) {
  if (table.dltensor_from_py_object_no_sync == nullptr) {
    return own_tensor(tensor, table, Use::Read, name);
  }
  DLTensor borrowed{};
  if (table.dltensor_from_py_object_no_sync(tensor.ptr(), &borrowed) != 0) {
    raise_from_producer(name, "dltensor_from_py_object_no_sync");
  }
  return {describe(borrowed, name), {}};
}

Description describe(const DLManagedTensorVersioned& managed, Name name) {
  if (managed.version.major != DLPACK_MAJOR_VERSION) {
    raise(PyExc_BufferError, name, " was exported as DLPack ", managed.version.major, ".",
          managed.version.minor, ", but must be of major version ", DLPACK_MAJOR_VERSION);
  }
  Description description = describe(managed.dl_tensor, name);
  description.readonly = (managed.flags & DLPACK_FLAG_BITMASK_READ_ONLY) != 0;
  if ((managed.flags & DLPACK_FLAG_BITMASK_IS_SUBBYTE_TYPE_PADDED) != 0) {
    raise(PyExc_BufferError, name, " pads each element to a byte; view it as uint8");
  }
  return description;
}

}  // namespace turnout::python
