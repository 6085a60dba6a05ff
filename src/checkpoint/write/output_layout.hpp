// The public layouts in which packed matrices are written, so that they load to the same bits.
#pragma once

#include <span>
#include <string>
#include <string_view>

#include "checkpoint/write/packed_matrix.hpp"
#include "checkpoint/write/quantization_config.hpp"

namespace turnout::checkpoint {

struct OutputLayout {
  std::string_view name;
  /// Why it cannot hold a quantized matrix exactly, or "".
  std::string (*misfit)(const PackedMatrix& matrix);
  Job (*job)(const PackedMatrix& matrix);
  /// The `quantization_config`.
  std::string (*settings)(const WrittenModules& modules, const Json& config);
  std::string_view second_key = {};  ///< Where in the config its own loader looks for that instead.
};

extern const OutputLayout kCompressedOutput, kModelOptOutput, kGptqOutput, kGptqV2Output,
    kMlxOutput;

/// The first of those that holds all the matrices. Its error gives each one's cause.
[[nodiscard]] const OutputLayout& layout_for_all(std::span<const PackedMatrix> matrices);

/// Refuses a matrix that this layout cannot hold.
void require_fit(const OutputLayout& layout, const PackedMatrix& matrix);

}  // namespace turnout::checkpoint
