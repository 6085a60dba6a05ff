#include "checkpoint/mlx_changes.hpp"

#include <string_view>

#include "checkpoint/family.hpp"

namespace turnout::checkpoint {
namespace {

/// It tells [channels, kernel, 1] from a pointwise convolution's [outputs, inputs, 1].
constexpr i64 kLongestKernel = 16;

/// What mlx-lm has done to the model, or "".
std::string_view mlx_change(const Json& config, const StoredTensor& tensor) {
  const std::string& name = tensor.name;
  const Dims& shape = tensor.shape;
  if ((name.ends_with("conv1d.weight") || name.ends_with(".conv.conv.weight")) &&
      shape.size() == 3 && shape[2] == 1 && shape[1] > 1 && shape[1] <= kLongestKernel)
    return "transposed the convolutions, and may have changed the norms and the projections";
  if (name.ends_with(".unembed_out.weight")) return "split kv_b_proj";
  if (name.ends_with(".switch_mlp.down_proj.weight") && model_type_of(config) == "qwen3_next")
    return "added 1 to the norms";
  return "";
}

}  // namespace

void refuse_if_changed_by_mlx(const Json& config, const StoredTensor& tensor) {
  const std::string_view change = mlx_change(config, tensor);
  if (change.empty()) return;
  tensor.reject("shows that mlx-lm has ", change,
                "; Turnout does not undo that, so only Checkpoint.moe and Checkpoint.weight read "
                "this folder");
}

}  // namespace turnout::checkpoint
