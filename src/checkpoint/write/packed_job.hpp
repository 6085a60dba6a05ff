// Writes a matrix that is packed already, so that it loads to the same bits.
#pragma once

#include <functional>
#include <optional>
#include <string>

#include "checkpoint/write/quantization_config.hpp"
#include "checkpoint/write/shards.hpp"
#include "turnout/weight.hpp"

namespace turnout::checkpoint {

/// Consecutive rows of a weight, which are numbered through all its matrices.
struct PackedMatrix {
  std::function<Weight()> read;  ///< On the CPU. It is called to plan, and again to write.
  i64 first = 0;
  i64 rows = 0;
};

/// Adds the module to `modules`. Refuses a weight that compressed-tensors cannot hold exactly.
/// Integer codes get scales of the model's dtype, if that is exact.
[[nodiscard]] Job packed_job(const std::string& module, const PackedMatrix& matrix,
                             std::optional<DType> model_dtype, WrittenModules& modules);

}  // namespace turnout::checkpoint
