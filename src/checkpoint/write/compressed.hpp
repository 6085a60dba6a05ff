// The compressed-tensors form of one matrix, and of the config.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "checkpoint/write/shards.hpp"
#include "format/layout.hpp"
#include "turnout/tensor.hpp"

namespace turnout::checkpoint {

struct SquaredNorms {
  double error = 0;
  double values = 0;
};

/// `layout` is the one that quantizing to NVFP4, W8 or W4 gives the matrix.
[[nodiscard]] std::vector<PlannedTensor> compressed_tensors(const std::string& module,
                                                            const format::Layout& layout);

/// Encodes and writes those tensors, a few rows at a time. `largest` decides NVFP4's global scale.
SquaredNorms write_compressed(const Tensor& dense, float largest, const format::Layout& layout,
                              std::span<const TensorSink> sinks);

/// The value of `quantization_config`, for any such layout.
[[nodiscard]] std::string compressed_config(const format::Layout& layout,
                                            std::span<const std::string> ignored);

}  // namespace turnout::checkpoint
