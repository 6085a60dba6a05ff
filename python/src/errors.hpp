#pragma once

#include <nanobind/nanobind.h>

#include <ostream>
#include <sstream>
#include <string>
#include <string_view>

namespace turnout::python {

namespace nb = nanobind;

/// An argument, as messages name it. It prints as "linear: x".
struct Name {
  std::string_view operation;
  std::string_view argument;
};

std::ostream& operator<<(std::ostream& text, const Name& name);

[[noreturn]] void raise_message(PyObject* type, const std::string& message);

/// Raises a Python exception whose message joins `parts`.
template <class... Parts>
[[noreturn]] void raise(PyObject* type, const Parts&... parts) {
  std::ostringstream message;
  (message << ... << parts);
  raise_message(type, message.str());
}

/// Passes on the exception of another library's C function, or raises one if it has set none.
[[noreturn]] void raise_from_producer(Name name, std::string_view function);

/// Takes a new reference from Python's C API, and raises if the call failed.
[[nodiscard]] nb::object checked(PyObject* result);

[[nodiscard]] inline std::string_view name_of_type(nb::handle object) {
  return Py_TYPE(object.ptr())->tp_name;
}

/// Calls `work` as in Python's `with scope:`.
template <class Work>
nb::object within(const nb::object& scope, const Work& work) {
  const auto leave = [&scope] { scope.attr("__exit__")(nb::none(), nb::none(), nb::none()); };
  scope.attr("__enter__")();
  nb::object result;
  try {
    result = work();
  } catch (...) {
    leave();
    throw;
  }
  leave();
  return result;
}

/// The class of Python exception for the C++ exception being handled.
[[nodiscard]] PyObject* current_exception_type() noexcept;

/// Makes the C++ exception being handled the thread's Python exception.
void restore_current_exception() noexcept;

}  // namespace turnout::python
