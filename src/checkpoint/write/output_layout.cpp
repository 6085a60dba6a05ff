#include "checkpoint/write/output_layout.hpp"

#include <cmath>

#include "base/fail.hpp"
#include "checkpoint/write/compressed.hpp"

namespace turnout::checkpoint {
namespace {

/// The float whose reciprocal rounds to `scale`. Some have none.
std::optional<float> divisor_for(float scale) {
  const float nearest = 1 / scale;
  for (const float divisor :
       {nearest, std::nextafter(nearest, 0.0F), std::nextafter(nearest, 2 * nearest)}) {
    if (std::isfinite(divisor) && 1 / divisor == scale) return divisor;
  }
  return std::nullopt;
}

std::string compressed_misfit(const PackedMatrix& matrix) {
  if (matrix.format() == Format::Affine) return "is affine";
  if (matrix.layout.encoding.reordered) return "has a column order (GPTQ's desc_act)";
  if (divisor_for(matrix.global_scale)) return "";
  return concat("has a global scale, ", matrix.global_scale,
                ", that is the reciprocal of no float");
}

std::string named_misfit(const OutputLayout& layout, const PackedMatrix& matrix) {
  if (!matrix.is_quantized()) return "";
  const std::string name = concat('\'', without_controls(matrix.module), "' ");
  if (!matrix.one_global_scale || !matrix.in_blocks) {
    fail(ErrorCode::InvalidArgument, name, "cannot be written exactly in any layout: ",
         matrix.in_blocks ? "its rows have different global scales"
                          : "its scales are not those of 128x128 blocks");
  }
  const std::string cause = layout.misfit(matrix);
  return cause.empty() ? "" : name + cause;
}

}  // namespace

const OutputLayout kCompressedOutput = {
    "compressed-tensors", compressed_misfit,
    [](const PackedMatrix& matrix) {
      return compressed_job(matrix, divisor_for(matrix.global_scale));
    },
    [](const WrittenModules& modules, const Json& config) {
      return compressed_settings(modules,
                                 transformers_fault(config, modules.plain, modules.quantized));
    }};

const OutputLayout& layout_for_all(std::span<const PackedMatrix> matrices) {
  std::string causes;
  for (const OutputLayout* layout :
       {&kCompressedOutput, &kModelOptOutput, &kGptqOutput, &kGptqV2Output, &kMlxOutput}) {
    std::string cause;
    for (auto matrix = matrices.begin(); cause.empty() && matrix != matrices.end(); ++matrix)
      cause = named_misfit(*layout, *matrix);
    if (cause.empty()) return *layout;
    if (layout != &kGptqOutput) causes += concat(". For ", layout->name, ", ", cause);
  }
  fail(ErrorCode::InvalidArgument, "no one layout holds all the model's weights exactly", causes);
}

void require_fit(const OutputLayout& layout, const PackedMatrix& matrix) {
  if (const std::string cause = named_misfit(layout, matrix); !cause.empty())
    fail(ErrorCode::InvalidArgument, cause, ", which ", layout.name, " cannot hold exactly");
}

}  // namespace turnout::checkpoint
