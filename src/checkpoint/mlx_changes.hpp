#pragma once

#include "checkpoint/json.hpp"
#include "checkpoint/tensor_store.hpp"

namespace turnout::checkpoint {

/// mlx-lm rewrites some models as it converts them, quantized or not, and its config does not say
/// so. This refuses a tensor that shows it, for callers that need the whole model.
void refuse_if_changed_by_mlx(const Json& config, const StoredTensor& tensor);

}  // namespace turnout::checkpoint
