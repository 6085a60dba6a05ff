#include "library.hpp"

#include <string_view>
#include <unordered_map>

#include "cupy.hpp"
#include "exporter.hpp"
#include "pytorch.hpp"
#include "view.hpp"

namespace turnout::python {
namespace {

// By name, so that a library which the caller does not use is never imported.
bool derives_from(PyTypeObject* type, std::string_view base_name) {
  for (const nb::handle base : nb::borrow<nb::tuple>(type->tp_mro)) {
    if (reinterpret_cast<PyTypeObject*>(base.ptr())->tp_name == base_name) return true;
  }
  return false;
}

/// Null unless the type has a table of our major version, with every entry that is required.
const DLPackExchangeAPI* find_table(nb::handle type) {
  const nb::object capsule = nb::getattr(type, kTableAttribute, nb::none());
  if (PyCapsule_IsValid(capsule.ptr(), kTableCapsule) == 0) return nullptr;
  const auto* header = static_cast<const DLPackExchangeAPIHeader*>(
      PyCapsule_GetPointer(capsule.ptr(), kTableCapsule));
  while (header != nullptr && header->version.major != DLPACK_MAJOR_VERSION) {
    header = header->prev_api;
  }
  const auto* table = reinterpret_cast<const DLPackExchangeAPI*>(header);
  const bool complete = table != nullptr && table->managed_tensor_allocator != nullptr &&
                        table->managed_tensor_from_py_object_no_sync != nullptr &&
                        table->managed_tensor_to_py_object_no_sync != nullptr &&
                        table->current_work_stream != nullptr;
  return complete ? table : nullptr;
}

Library inspect(PyTypeObject* type, Name name) {
  const nb::handle type_object(reinterpret_cast<PyObject*>(type));
  if (type_object.is(nb::type<View>())) return {Library::Kind::View};
  if (derives_from(type, "numpy.ndarray")) return {Library::Kind::NumPy};
  if (derives_from(type, "cupy._core.core._ndarray_base")) return {Library::Kind::CuPy};
  const DLPackExchangeAPI* table = find_table(type_object);
  if (table == nullptr) return {};
  if (!derives_from(type, "torch._C.TensorBase")) return {Library::Kind::Exchange, table};
  pytorch::check_type(type_object, name);
  return {Library::Kind::PyTorch, table};
}

}  // namespace

Library library_of(nb::handle tensor, Name name) {
  static std::unordered_map<PyTypeObject*, Library> known;  // Guarded by the GIL.
  PyTypeObject* type = Py_TYPE(tensor.ptr());
  if (const auto found = known.find(type); found != known.end()) return found->second;
  const Library library = inspect(type, name);
  // The reference is kept for good, so that no later type can take this address.
  if (known.emplace(type, library).second) Py_INCREF(type);
  return library;
}

Stream current_stream(Library library, Device device, Name name) {
  Stream stream = nullptr;
  if (!device.is_cuda()) return stream;
  if (library.kind == Library::Kind::CuPy) return cupy::current_stream(device);
  if (library.table != nullptr &&
      library.table->current_work_stream(kDLCUDA, device.index, &stream) != 0) {
    raise_from_producer(name, "current_work_stream");
  }
  return stream;
}

}  // namespace turnout::python
