#pragma once

#include "turnout/tensor.hpp"
#include "turnout/weight.hpp"

namespace turnout::ops {

/// A float router [E,H] on any device, as a bfloat16 CPU weight [parts * E, H] with as few parts as
/// sum to it exactly. Rounding it instead would send tokens to other experts than the model's own.
[[nodiscard]] Weight split_router(const Tensor& router, Stream stream);

}  // namespace turnout::ops
