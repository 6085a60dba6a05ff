// A faster way to pack unsigned codes that come as words, as MLX's and GPTQ's do. It writes the
// bytes that `quant::Packer` would.
#pragma once

#include <vector>

#include "quant/packing.hpp"

namespace turnout::cpu {

class WordPacker {
 public:
  WordPacker(const quant::RowRun& run, const quant::Layout& layout) : run_(run), layout_(layout) {}

  /// Whether it can take the padded rows from `padded` on: they are all the run's, and not padding.
  [[nodiscard]] bool takes(i64 padded, int rows) const;

  void survey(i64 padded, quant::Findings& found);
  /// The rows `padded` and `padded + 1`, with their row scales.
  void pack_pair(i64 padded, u8* packed);

 private:
  [[nodiscard]] i64 index_of(i64 padded) const;
  [[nodiscard]] quant::StridedRow row_of(const quant::StridedRows& rows, i64 padded) const;
  /// Fills `scales_` and `offsets_`, and gives what decides the row scale.
  float read_groups(i64 padded);

  const quant::RowRun& run_;
  const quant::Layout& layout_;
  std::vector<float> scales_;
  std::vector<float> offsets_;
};

}  // namespace turnout::cpu
