// The protocols that are older than DLPack. They count strides in bytes.
#pragma once

#include <optional>

#include "description.hpp"

namespace turnout::python {

// These two are empty if the object lacks the attribute.
[[nodiscard]] std::optional<Imported> from_array_interface(nb::handle object, Name name);
[[nodiscard]] std::optional<Imported> from_cuda_array_interface(nb::handle object, Stream stream,
                                                                Name name);

[[nodiscard]] Imported from_buffer(nb::handle object, Name name);

/// A NumPy array that shares the memory described, and keeps `owner` alive.
[[nodiscard]] nb::object to_numpy(nb::handle owner, const Description& description);

}  // namespace turnout::python
