#include "checkpoint/quantizing.hpp"

#include <algorithm>
#include <array>
#include <string_view>

#include "checkpoint/family.hpp"
#include "checkpoint/load.hpp"
#include "quant/formats.hpp"
#include "weight/parts.hpp"

namespace turnout::checkpoint {
namespace {

using FusedNames = std::array<std::string_view, 3>;

constexpr auto kFusedNames = std::to_array<FusedNames>({{"q_proj", "k_proj", "v_proj"},
                                                        {"gate_proj", "up_proj"},
                                                        {"w1", "w3"},
                                                        {"q_a_proj", "kv_a_proj_with_mqa"},
                                                        {"in_proj_qkv", "in_proj_z"},
                                                        {"in_proj_b", "in_proj_a"}});

float largest_of(const StoredMatrix& matrix, Format format) {
  return blaming_the_file([&] {
    const Array values = dense_values(matrix);
    return detail::DenseSource(matrix.name_of(*matrix.weight->codes), values,
                               {quant::info_of(format).encoding()},
                               detail::scaling_for(format, values.dtype()))
        .largest_magnitude();
  });
}

}  // namespace

std::optional<DType> declared_dtype(const Json& config) {
  for (const Json& part : {config, text_config(config)}) {
    for (const char* key : {"dtype", "torch_dtype"}) {
      const std::optional<Json> given = part.find(key);
      if (given && given->excerpt() == "\"bfloat16\"") return DType::BFloat16;
      if (given && given->excerpt() == "\"float16\"") return DType::Float16;
    }
  }
  return std::nullopt;
}

std::vector<StoredWeight> fused_with(const WeightFinder& finder, const StoredWeight& weight) {
  const std::string parent = weight.module.substr(0, weight.module.rfind('.') + 1);
  const std::string own = weight.module.substr(parent.size());
  std::vector<StoredWeight> others;
  if (weight.is_stack()) return others;
  for (const FusedNames& names : kFusedNames) {
    if (std::ranges::count(names, own) == 0) continue;
    for (const std::string_view name : names) {
      const std::string module = parent + std::string(name);
      if (name.empty() || name == own || !finder.has(module)) continue;
      StoredWeight other = finder.find(module);
      if (other.is_quantized() == weight.is_quantized() && !other.is_stack() &&
          other.shape[-1] == weight.shape[-1])
        others.push_back(std::move(other));
    }
  }
  return others;
}

Weight packed_rows(const StoredMatrix& matrix) {
  return load_weight({&matrix, 1}, {matrix.rows.count, matrix.weight->shape[-1]}, {});
}

Array dense_values(const StoredMatrix& matrix) {
  return matrix.weight->is_quantized() ? packed_rows(matrix).dequantize() : matrix.read().codes;
}

quant::ScaleType scale_type_of(const StoredWeight& weight, Format format) {
  const DType stored = weight.codes->dtype.value_or(DType::Float32);
  return detail::scaling_for(format, weight.model_dtype.value_or(stored)).type;
}

std::vector<float> input_sizes_of(const StoredWeight& weight, Format format,
                                  const QuantizeOptions& options) {
  const quant::Layout layout = detail::quantized_layout("quantize", format, options, {0, 0});
  const bool searches =
      options.rounding == Rounding::Search && layout.group_size > 0 &&
      quant::gains_by_search(layout.encoding.element, layout.encoding.scale, true);
  return searches && weight.guess_input_sizes ? weight.guess_input_sizes(weight)
                                              : std::vector<float>();
}

detail::Scaling scaling_of(std::span<const StoredMatrix> matrices, Format format) {
  const StoredWeight& first = *matrices[0].weight;
  detail::Scaling scaling = {scale_type_of(first, format)};
  const quant::FormatInfo& info = quant::info_of(format);
  if (!info.has_global_scale()) return scaling;
  std::vector<float> maxima;
  for (const StoredMatrix& matrix : matrices) maxima.push_back(largest_of(matrix, format));
  for (const StoredWeight& other : first.fused_with)
    maxima.push_back(largest_of(StoredMatrix(other), format));
  scaling.global_scale = detail::global_scale_over(info.element, maxima);
  return scaling;
}

}  // namespace turnout::checkpoint
