#pragma once

#include "backend/common/backend.hpp"
#include "backend/common/packing.hpp"

namespace turnout {

/// With `sms`, a GPU's is for that share of it.
[[nodiscard]] const backend::Backend& backend_of(Device device, const Numerics& numerics = {},
                                                 int sms = 0);
[[nodiscard]] const backend::Packing& packing_of(Device device);

}  // namespace turnout
