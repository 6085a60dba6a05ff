// The compressed-tensors form of one matrix.
#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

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

/// The same for rows that are packed already, from the source's row `first` on. `divisor` is the
/// reciprocal of any global scale.
void write_compressed(const quant::RowSource& packed, i64 first, const quant::Layout& layout,
                      quant::ScaleType type, float divisor, std::span<const TensorSink> sinks);

}  // namespace turnout::checkpoint
