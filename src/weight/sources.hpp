// Checks tensors, and describes them as sources of rows for the packer. `name` starts each message.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "quant/row_sources.hpp"
#include "turnout/array.hpp"
#include "turnout/weight.hpp"

namespace turnout::detail {

/// Codes and scales in their public form, on any device.
class CodedSource {
 public:
  /// Checks all but the values. Errors about the scales' values start with `scales_name`.
  CodedSource(std::string name, std::string scales_name, Format format, const CodesView& view,
              Stream stream);

  [[nodiscard]] const std::string& name() const { return name_; }
  [[nodiscard]] const Dims& shape() const { return shape_; }
  [[nodiscard]] Device device() const { return view_.codes.device(); }
  /// Columns per scale, or `kPerRow`.
  [[nodiscard]] int group_size() const { return group_size_; }
  /// Whether one scale a row would do as well.
  [[nodiscard]] bool has_one_group() const { return rows_.scales.first.width == 1; }
  [[nodiscard]] bool has_zero_points() const { return view_.zero_points.has_value(); }
  [[nodiscard]] const quant::RowSource& rows() const { return rows_; }

  /// Throws for the first value that the format cannot hold, if there is one. It is slow.
  void refuse_bad_value(Stream stream) const;

 private:
  std::string name_;
  std::string scales_name_;
  Format format_;
  CodesView view_;
  Dims shape_;
  int group_size_ = 0;
  std::optional<Array> global_scales_;  ///< A copy, if they came from another device.
  quant::RowSource rows_;
};

/// For a format whose codes are the values.
void check_unquantized(std::string_view name, Format format, const CodesView& view);

/// What a layout leaves open about how scales are chosen.
struct Scaling {
  quant::ScaleType type = quant::ScaleType::None;  ///< What they are rounded to.
  float global_scale = 0;                          ///< Or 0 for each matrix's own.
  Rounding rounding = Rounding::Search;
  /// How large each column's input is, in any unit, or none. For values on the CPU.
  std::vector<float> input_sizes = {};
};

/// For a model of this dtype: integer codes get scales that survive a cast to it.
[[nodiscard]] Scaling scaling_for(Format format, DType dtype);
/// For matrices whose rows or parts have these largest magnitudes, in any floating-point mode.
[[nodiscard]] float global_scale_over(quant::Element element, std::span<const float> magnitudes);

/// Float values on any device, which are quantized as they are read.
class DenseSource {
 public:
  /// Checks the tensor, but does not read it.
  static void check(std::string_view name, const Tensor& values);

  /// Reads and checks the values. `layout` is the one that quantizing them alone would give.
  DenseSource(std::string_view name, const Tensor& values, const quant::Layout& layout,
              const Scaling& scaling, Stream stream = nullptr);

  [[nodiscard]] const quant::RowSource& rows() const { return rows_; }
  [[nodiscard]] float largest_magnitude() const { return largest_; }

 private:
  std::optional<Array> maxima_;
  std::optional<Array> global_scales_;
  std::vector<short> importance_;
  quant::RowSource rows_;
  float largest_ = 0;
};

}  // namespace turnout::detail
