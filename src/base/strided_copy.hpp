#pragma once

#include "base/copy_plan.hpp"
#include "turnout/tensor.hpp"

namespace turnout {

/// For tensors of one shape and dtype, with at least one element.
[[nodiscard]] CopyPlan plan_copy(const Tensor& source, const Tensor& destination);

/// Carries out a plan whose two sides are in CPU memory, on several threads if it is large.
void copy_on_host(const CopyPlan& plan);

}  // namespace turnout
