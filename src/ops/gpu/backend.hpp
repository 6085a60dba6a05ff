#pragma once

#include "format/backend.hpp"

namespace turnout::gpu {

/// The back end of a CUDA device, made on first use.
[[nodiscard]] const format::Backend& backend(int device);

}  // namespace turnout::gpu
