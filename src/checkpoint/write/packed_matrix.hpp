// A matrix that is packed already, and what a layout must hold for it to load to the same bits.
#pragma once

#include <functional>
#include <optional>
#include <string>

#include "checkpoint/write/shards.hpp"
#include "quant/layout.hpp"
#include "turnout/weight.hpp"

namespace turnout::checkpoint {

/// Consecutive rows of a weight, which are numbered through all its matrices.
struct PackedRows {
  std::function<Weight()> read;  ///< On the CPU. It is called to plan, and again to write.
  i64 first = 0;
  i64 count = 0;
};

struct PackedMatrix {
  /// It reads all the scales.
  PackedMatrix(std::string name, PackedRows own, std::optional<DType> model_dtype);

  std::string module;
  PackedRows rows;
  quant::Layout layout;
  /// The model's 16-bit type if that holds the scales and any biases exactly, and else float32.
  /// Only integer codes have a choice.
  quant::ScaleType scale_type;
  bool fits_float16 = true;
  float global_scale = 1;
  bool one_global_scale = true;
  bool in_blocks = true;         ///< Whether each FP8 block's rows have the same scales.
  bool has_lowest_zero = false;  ///< Whether a zero point is the lowest code.

  [[nodiscard]] Format format() const;
  [[nodiscard]] bool is_quantized() const;
  /// The one tensor of a matrix that is not quantized.
  [[nodiscard]] Job unquantized_job() const;
};

/// As safetensors spells it.
[[nodiscard]] const char* dtype_name_of(quant::ScaleType type);

}  // namespace turnout::checkpoint
