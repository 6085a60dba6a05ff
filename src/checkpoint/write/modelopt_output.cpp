// ModelOpt's layout has the bytes of compressed-tensors under other names, and a global scale that
// multiplies.
#include <algorithm>

#include "base/fail.hpp"
#include "checkpoint/write/compressed.hpp"
#include "checkpoint/write/output_layout.hpp"
#include "quant/formats.hpp"

namespace turnout::checkpoint {
namespace {

std::string modelopt_misfit(const PackedMatrix& matrix) {
  const bool integers = quant::info_of(matrix.format()).has_free_groups();
  return integers ? concat("is ", matrix.format()) : "";
}

Job modelopt_job(const PackedMatrix& matrix) {
  Job job = compressed_job(matrix, matrix.global_scale);
  job.tensors[0].name = matrix.module + ".weight";
  if (matrix.format() == Format::Nvfp4)
    job.tensors[2] = {matrix.module + ".weight_scale_2", "F32", {}, sizeof(float)};
  if (matrix.format() == Format::Fp8) {
    Dims& scales = job.tensors[1].shape;
    scales = matrix.layout.group_size > 0 ? Dims{scales[0], 1, scales[1], 1} : Dims{scales[0]};
  }
  return job;
}

/// Those that have no scales for activations.
std::string algorithm_members(const quant::Layout& layout) {
  const Format format = quant::info_of(layout.encoding).format;
  if (layout.group_size == 0) return R"("quant_algo": "FP8_PER_CHANNEL_PER_TOKEN")";
  const char* name = format == Format::Fp8 ? "FP8_PB_WO" : "MXFP8";
  if (format == Format::Nvfp4) name = "W4A16_NVFP4";
  if (format == Format::Mxfp4) name = "W4A16_MXFP4";
  return concat(R"("quant_algo": )", json_string(name), R"(, "group_size": )", layout.group_size);
}

std::string modelopt_settings(const WrittenModules& modules, const Json& /*config*/) {
  std::vector<std::string> members = {R"("quant_method": "modelopt")",
                                      algorithm_members(modules.quantized[0].layout)};
  std::vector<std::string> layers;
  bool mixed = false;
  for (const auto& [name, layout] : modules.quantized) {
    layers.push_back(concat(json_string(name), ": {", algorithm_members(layout), '}'));
    mixed |= algorithm_members(layout) != members[1];
  }
  if (mixed) {
    members[1] = R"("quant_algo": "MIXED_PRECISION")";
    members.push_back(R"("quantized_layers": )" + json_object(layers, 2));
  }
  members.push_back(concat(R"("ignore": [)", json_items(modules.ignored, ", "), ']'));
  return json_object(members, 1);
}

}  // namespace

const OutputLayout kModelOptOutput = {"ModelOpt", modelopt_misfit, modelopt_job, modelopt_settings};

}  // namespace turnout::checkpoint
