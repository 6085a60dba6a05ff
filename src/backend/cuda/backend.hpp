#pragma once

#include "backend/common/backend.hpp"

namespace turnout::gpu {

/// The back end of a CUDA device, made on first use. With `sms` it is for a share of the device,
/// and only `route` launches clusters, which might find no room while other ranks' blocks wait.
[[nodiscard]] const backend::Backend& backend(int device, const Numerics& numerics, int sms);

}  // namespace turnout::gpu
