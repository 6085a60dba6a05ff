// A faster way to pack signed codes that lie in bytes or nibbles, a pair of whole rows at a time.
// It writes the bytes that `quant::Packer` would.
#pragma once

#include "quant/packing.hpp"

namespace turnout::cpu {

/// Each call does nothing, and returns false, for rows that it cannot take.
class BytePacker {
 public:
  BytePacker(const quant::RowRun& run, const quant::Layout& layout) : run_(run), layout_(layout) {}

  /// It takes only a row under E4M3 scales in which there is nothing to find.
  [[nodiscard]] bool survey(i64 padded) const;
  /// Stores the row scale and the shift of a row under E4M3 scales.
  [[nodiscard]] bool store_row_scale(i64 padded, u8* packed) const;
  /// The rows `padded` and `padded + 1`, whose row scales are stored.
  [[nodiscard]] bool pack_pair(i64 padded, u8* packed) const;

 private:
  /// Among the source's, or -1 unless that many are all the run's, and not padding.
  [[nodiscard]] i64 source_row(i64 padded, int rows) const;
  template <quant::Element kElement>
  bool pack_pair_of(i64 first, i64 padded, u8* packed) const;

  const quant::RowRun& run_;
  const quant::Layout& layout_;
};

}  // namespace turnout::cpu
