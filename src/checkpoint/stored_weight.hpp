#pragma once

#include <array>
#include <cstdint>
#include <string>

#include "checkpoint/quantization.hpp"
#include "checkpoint/tensor_store.hpp"
#include "turnout/weight.hpp"

namespace turnout::checkpoint {

/// The ways in which producers put a weight on disk.
enum class Packing : std::uint8_t {
  Dense,
  Nvfp4Multiplied,  ///< ModelOpt: the global scale multiplies.
  Nvfp4Divided,     ///< compressed-tensors: it divides.
  Int8,             ///< compressed-tensors' int-quantized.
  Int8InWords,      ///< Its pack-quantized: four codes, each plus 128, to an int32.
};

/// The tensors of one module, whose dtypes and shapes agree with each other and with the config.
struct StoredWeight {
  std::string module;
  Packing packing = Packing::Dense;
  Format format = Format::BFloat16;  ///< What it loads as, unless it is quantized at load.
  Dims shape;                        ///< [N,K] or [E,N,K].
  int group_size = 0;
  const StoredTensor* codes = nullptr;
  const StoredTensor* scales = nullptr;
  const StoredTensor* global_scale = nullptr;
  const StoredTensor* original_shape = nullptr;

  [[nodiscard]] bool is_stack() const noexcept { return shape.size() == 3; }
  /// Null for those that its packing lacks.
  [[nodiscard]] std::array<const StoredTensor*, 4> tensors() const noexcept {
    return {codes, scales, global_scale, original_shape};
  }
};

[[nodiscard]] bool has_weight(const TensorStore& store, const std::string& module);

[[nodiscard]] StoredWeight find_weight(const TensorStore& store, const Quantization& quantization,
                                       const std::string& module);

/// Refuses a tensor that no weight uses, unless it only serves to quantize activations.
void refuse_unless_harmless(const StoredTensor& unused);

}  // namespace turnout::checkpoint
