// A packed matrix's integer codes as streams of bits, which GPTQ and MLX both store.
#pragma once

#include <vector>

#include "checkpoint/write/packed_matrix.hpp"
#include "quant/row_sources.hpp"

namespace turnout::checkpoint {

/// One row, with codes and zero points counted from the lowest code.
struct IntegerRow {
  IntegerRow(const quant::RowSource& source, const PackedMatrix& matrix, i64 row,
             quant::ScaleType type);

  std::vector<u8> codes;
  std::vector<u8> zero_points;
  std::vector<u8> scales;  ///< Of that type, as are the biases.
  std::vector<u8> biases;
};

/// Adds the code at `index` of a stream, lowest bits first, whose zeroed words are `stride` apart.
inline void put_code(u32* words, i64 stride, int bits, i64 index, u32 code) {
  const i64 bit = index * bits;
  const u64 placed = u64{code} << bit % 32;
  words[bit / 32 * stride] |= static_cast<u32>(placed);
  if (placed >> 32 != 0) words[(bit / 32 + 1) * stride] |= static_cast<u32>(placed >> 32);
}

}  // namespace turnout::checkpoint
