// The compressed-tensors form of one matrix.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/write/packed_matrix.hpp"
#include "checkpoint/write/shards.hpp"
#include "quant/layout.hpp"
#include "turnout/format.hpp"
#include "turnout/tensor.hpp"
#include "weight/sources.hpp"

namespace turnout::checkpoint {

struct SquaredNorms {
  double error = 0;
  double values = 0;
};

/// Refuses a format that is not written. `name` starts the message.
void check_writable(std::string_view name, Format format);

/// `layout` is that of a matrix in a writable format, and `type` that of its scales on disk.
[[nodiscard]] std::vector<PlannedTensor> compressed_tensors(const std::string& module,
                                                            const quant::Layout& layout,
                                                            quant::ScaleType type);

/// Encodes and writes those tensors, a few rows at a time. An error about a value starts with
/// `name`.
SquaredNorms write_compressed(std::string_view name, const Tensor& dense,
                              const quant::Layout& layout, const detail::Scaling& scaling,
                              std::span<const TensorSink> sinks);

/// The same tensors for a matrix that is packed already. Without `stored_global_scale`, it fills
/// only the first two, which are the codes and the scales.
[[nodiscard]] Job compressed_job(const PackedMatrix& matrix,
                                 std::optional<float> stored_global_scale);

}  // namespace turnout::checkpoint
