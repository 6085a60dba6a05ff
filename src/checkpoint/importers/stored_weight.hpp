#pragma once

#include <array>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "checkpoint/importers/named_tensor.hpp"
#include "turnout/weight.hpp"

namespace turnout::checkpoint {

class Importer;

/// The rows and columns that share a scale in block-quantized FP8.
inline constexpr int kFp8Block = 128;

/// The tensors of one module, whose dtypes and shapes agree with each other and with the config.
struct StoredWeight {
  std::shared_ptr<const Importer> importer;
  std::string module;
  Format format = Format::BFloat16;  ///< What it loads as, unless it is quantized at load.
  Dims shape;                        ///< [N,K] or [E,N,K].
  int group_size = 0;
  int bits = 0;               ///< As in `LayoutOptions`.
  bool transposed = false;    ///< Whether the codes and the scales have N as their last axis.
  std::vector<i64> parts;     ///< As in `Module`.
  bool may_be_slice = false;  ///< Whether the caller gave its shape.
  /// Whether it loads with a column order. The config decides, so that all experts are alike.
  bool reordered = false;
  const NamedTensor* codes = nullptr;
  const NamedTensor* scales = nullptr;
  const NamedTensor* global_scale = nullptr;
  const NamedTensor* original_shape = nullptr;
  const NamedTensor* zero_points = nullptr;
  const NamedTensor* biases = nullptr;
  // These change nothing, which is checked when a matrix is read.
  const NamedTensor* middle_zero_points = nullptr;
  const NamedTensor* group_index = nullptr;  ///< Unless it is `reordered`.
  // These decide its scales if it is quantized at load. See quantizing.hpp.
  std::optional<DType> model_dtype;
  std::vector<StoredWeight> fused_with;
  std::function<std::vector<float>(const StoredWeight&)> guess_input_sizes;

  [[nodiscard]] bool is_stack() const noexcept { return shape.size() == 3; }
  [[nodiscard]] bool is_quantized() const noexcept { return scales != nullptr; }
  /// Null for those that it lacks.
  [[nodiscard]] std::array<const NamedTensor*, 8> tensors() const noexcept {
    return {codes,       scales, global_scale, original_shape, zero_points, middle_zero_points,
            group_index, biases};
  }
  /// Whether a tensor of its module is neither one of those nor the bias.
  [[nodiscard]] bool leaves_unused(const NamedTensor& tensor) const;
  /// Such as "w4 (group 128, zero points)".
  [[nodiscard]] std::string describe() const;
};

/// Whether every byte of it is.
[[nodiscard]] bool is_all_zero(const NamedTensor& tensor);

/// Whether the name is that of a scale or the like for activations or the KV cache.
[[nodiscard]] bool is_for_activations(std::string_view name);

/// Whether an unused tensor can be dropped: it is for activations, or is zero points or a bias
/// that are all zero.
[[nodiscard]] bool is_harmless(const NamedTensor& unused);
void refuse_unless_harmless(const NamedTensor& unused);

}  // namespace turnout::checkpoint
