// The classes Routing and Activation.
#pragma once

#include "errors.hpp"
#include "turnout/moe.hpp"

namespace turnout::python {

// Each takes None, an instance, or the name of a kind.
[[nodiscard]] Routing parse_routing(nb::handle routing);
[[nodiscard]] Activation parse_activation(nb::handle activation);

void bind_moe_options(nb::module_& module);

}  // namespace turnout::python
