// A faster way to quantize whole rows. It makes the choices of `quant::DenseRow`, but in passes
// over a row, in which the compiler knows the format and the processor overlaps the groups.
#pragma once

#include <vector>

#include "quant/row_sources.hpp"

namespace turnout::cpu {

class RowQuantizer {
 public:
  /// `layout` is that of the weight that the rows go into.
  RowQuantizer(const quant::RowSource& source, const quant::Layout& layout)
      : source_(source), layout_(layout) {}

  /// Whether the source is dense, and the layout has groups within a row, and no offsets.
  [[nodiscard]] bool applies() const;

  /// Those rows as codes, numbered from 0. They last until the next call.
  [[nodiscard]] quant::RowSource quantize(i64 first, i64 count);

 private:
  const quant::RowSource& source_;
  const quant::Layout& layout_;
  std::vector<float> values_;
  std::vector<u8> codes_;
  std::vector<float> scales_;
  std::vector<float> global_scales_;
};

}  // namespace turnout::cpu
