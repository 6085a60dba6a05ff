#include "cupy.hpp"

#include <cstdint>

#include "description.hpp"

namespace turnout::python::cupy {

Stream current_stream(Device device) {
  const nb::object stream =
      nb::module_::import_("cupy").attr("cuda").attr("get_current_stream")(device.index);
  return reinterpret_cast<Stream>(nb::cast<std::uintptr_t>(stream.attr("ptr")));
}

nb::object empty(nb::handle like, std::string_view dtype, const Dims& shape) {
  const nb::object type =
      dtype.empty() ? nb::object(like.attr("dtype")) : nb::str(dtype.data(), dtype.size());
  return within(like.attr("device"),
                [&] { return nb::module_::import_("cupy").attr("empty")(to_tuple(shape), type); });
}

}  // namespace turnout::python::cupy
