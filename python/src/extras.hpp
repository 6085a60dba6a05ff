#pragma once

#include <nanobind/stl/vector.h>

#include "moe/moe_data.hpp"
#include "view.hpp"

namespace turnout::python {

/// A dict of the biases by their names in MoE, and of "shared_gate"; then any shared weights.
inline nb::tuple to_python(const detail::LayerExtras& extras) {
  nb::dict arrays;
  const auto add = [&](const char* name, const std::optional<Array>& array) {
    if (array) arrays[name] = view_of(*array);
  };
  add("router", extras.router_bias);
  add("selection", extras.selection_bias);
  add("expert_scales", extras.expert_scales);
  add("gate_up", extras.gate_up_bias);
  add("down", extras.down_bias);
  add("shared_gate", extras.shared_gate);
  return nb::make_tuple(arrays, extras.shared);
}

}  // namespace turnout::python
