#pragma once

#include <array>
#include <initializer_list>
#include <string>
#include <string_view>

#include "checkpoint/importers/importer.hpp"

namespace turnout::checkpoint {

inline constexpr std::array kIntegerGroups = {32, 64, 128};
/// The columns that share an exponent in MXFP4 and MXFP8.
inline constexpr int kMxGroup = 32;

void require_dtype(const NamedTensor& tensor, std::initializer_list<DType> allowed);
void require_float(const NamedTensor& tensor);

/// Whether a block size in a config is the one that loads.
[[nodiscard]] inline bool is_fp8_block(const Json& block) {
  return block.excerpt() == "[128,128]" || block.excerpt() == R"("128x128")";
}

/// The steps that importers share to fill in a StoredWeight, and to check it against the config.
class Describer {
 public:
  Describer(const Module& module, StoredWeight& weight)
      : module(module), weight(weight), codes(*weight.codes) {}

  /// The tensor "weight_<role>". That of a stacked parameter follows its name after an underscore.
  [[nodiscard]] const NamedTensor* optional(const std::string& role) const;
  [[nodiscard]] const NamedTensor& required(const std::string& role) const;

  /// Sets the weight's shape to that of the codes, with this many columns for each element.
  void take_shape(i64 columns = 1);
  void take_unquantized();
  /// E4M3 codes, of FP8 or MXFP8. The scales are "weight_scale" or "weight_scale_inv"; an error
  /// asks for `usual`.
  void take_fp8(const std::string& usual);
  /// 4-bit float codes, once the shape is set, with a one-byte scale for each of the format's
  /// groups.
  void take_fp4(Format format, const NamedTensor& scales, DType scale_dtype);
  void take_global_scale(const std::string& role);

  /// The weight's shape, with one element for this many columns and rows.
  [[nodiscard]] Dims grouped(i64 columns, i64 rows = 1) const;
  /// Whether there is a scale for each this many columns of each row.
  [[nodiscard]] bool has_groups(i64 columns) const;
  /// Whether there is one scale for each row, part or matrix.
  [[nodiscard]] bool has_no_groups() const;
  /// Refuses merged parts that would share an element of `tensor`, which covers this many rows.
  void require_whole_parts(const NamedTensor& tensor, i64 rows) const;
  [[noreturn]] void reject_scales(std::string_view needed) const;

  [[nodiscard]] bool has_scheme(const Scheme& scheme) const;
  void require_scheme(const Scheme& scheme) const;
  /// The end of an error about quantized tensors, if the model has no quantization config.
  [[nodiscard]] const char* config_hint() const;

  const Module& module;
  StoredWeight& weight;
  const NamedTensor& codes;

 private:
  [[nodiscard]] Dims shape_of(const NamedTensor& tensor) const;
  [[nodiscard]] bool has_per_matrix(const NamedTensor& tensor, i64 count) const;
  [[nodiscard]] bool has_scalars(const NamedTensor& tensor) const;
};

}  // namespace turnout::checkpoint
