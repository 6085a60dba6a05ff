// The packed layout that every back end reads. Freestanding.
//
// A matrix is cut into panels of 64 rows, and a panel into chunks of 64 columns. A chunk holds the
// codes of its four 16-row tiles, then their scales and any offsets. Chunks follow each other
// along K, so any run of them is one TMA copy. After the last expert come the row scales: one
// float per padded row, which multiplies that row's accumulators. Padding decodes to zero.
// Under E4M3 scales, a byte per padded row follows those: its shift. A reordered weight ends with
// each matrix's column order.
//
// Within a tile, codes are in the order of the tensor cores' A operand, so that a lane's 16-byte
// load needs no shuffle.
#pragma once

#include "base/integers.hpp"
#include "quant/scales.hpp"
#include "quant/streams.hpp"

namespace turnout::quant {

inline constexpr int kTileRows = 16;
inline constexpr int kPanelTiles = 4;
inline constexpr int kPanelRows = kTileRows * kPanelTiles;
inline constexpr int kStepColumns = 16;  ///< One tensor-core instruction's K.
inline constexpr int kChunkSteps = 4;
inline constexpr int kChunkColumns = kStepColumns * kChunkSteps;
inline constexpr int kVectorBytes = 32 * 16;  ///< One 16-byte load by each lane of a warp.

/// Scales per row in a chunk. A group of 128 stores its scale in both of its chunks.
constexpr int chunk_scales_for(int group_size) {
  return group_size == 0 ? 0 : ceil_div(kChunkColumns, group_size);
}

/// What a decoder needs to know: everything about a layout but its extents.
struct Encoding {
  Element element = Element::BFloat16;
  ScaleType scale = ScaleType::None;
  int chunk_scales = 0;
  Offset offset = Offset::None;
  /// Whether the columns are stored in an order of their own. Activations are put in that order
  /// before a GEMM, so its kernel is the same either way.
  bool reordered = false;

  [[nodiscard]] constexpr int code_bits() const { return traits_of(element).bits; }
  [[nodiscard]] constexpr int scale_bytes() const { return bytes_of(scale); }
  /// Whether its scales are floats in their public form, even if only one for each row.
  [[nodiscard]] constexpr bool has_float_scales() const {
    return traits_of(element).is_quantized() && scale_bytes() != 1;
  }
  [[nodiscard]] constexpr int chunk_groups() const { return chunk_scales == 0 ? 1 : chunk_scales; }
  /// Whether a pair of rows has its offsets after its scales, as that many more scales.
  [[nodiscard]] constexpr bool has_float_offsets() const {
    return offset != Offset::None && traits_of(element).is_unsigned;
  }
  /// Otherwise they are nibbles, this many per row in a chunk. That of a whole row is stored in
  /// each of its chunks.
  [[nodiscard]] constexpr int chunk_zeros() const {
    return offset == Offset::None || has_float_offsets() ? 0 : chunk_groups();
  }
  [[nodiscard]] constexpr int tile_code_bytes() const {
    return kTileRows * kChunkColumns * code_bits() / 8;
  }
  [[nodiscard]] constexpr int row_pair_scale_bytes() const {
    return scale == ScaleType::BlockFloat32
               ? 0
               : (has_float_offsets() ? 4 : 2) * chunk_scales * scale_bytes();
  }
  [[nodiscard]] constexpr int chunk_code_bytes() const { return kPanelTiles * tile_code_bytes(); }
  [[nodiscard]] constexpr int chunk_bytes() const { return zero_offset(kPanelRows, 0); }

  /// Where in a chunk the scale number `index` of a panel's `row` starts.
  [[nodiscard]] constexpr int scale_offset(int row, int index) const {
    if (scale == ScaleType::BlockFloat32) return chunk_code_bytes();
    // The two rows of a pair land in the two halves of one register: bytes two apart, or
    // neighbouring wider values.
    const int slot =
        scale_bytes() == 1 ? index / 2 * 4 + row % 2 * 2 + index % 2 : index * 2 + row % 2;
    return chunk_code_bytes() + row / 2 * row_pair_scale_bytes() + slot * scale_bytes();
  }

  /// The byte that holds a zero point: the even row's in its low bits, the odd row's in its high.
  [[nodiscard]] constexpr int zero_offset(int row, int index) const {
    // A chunk is whole 16-byte copies.
    const int scales =
        scale == ScaleType::BlockFloat32 ? 16 : kPanelRows / 2 * row_pair_scale_bytes();
    return chunk_code_bytes() + scales + row / 2 * chunk_zeros() + index;
  }

  friend constexpr bool operator==(const Encoding&, const Encoding&) = default;
};

struct Layout {
  Encoding encoding;
  int group_size = 0;  ///< Columns per group scale; 0 if there are none.
  i64 experts = 1;
  i64 rows = 0;
  i64 columns = 0;

  [[nodiscard]] constexpr i64 panels() const { return ceil_div(rows, kPanelRows); }
  [[nodiscard]] constexpr i64 chunks() const { return ceil_div(columns, kChunkColumns); }
  [[nodiscard]] constexpr i64 padded_rows() const { return panels() * kPanelRows; }
  /// A row that is numbered through all the experts, among their padded rows.
  [[nodiscard]] constexpr i64 padded_index(i64 row) const {
    return row / rows * padded_rows() + row % rows;
  }
  /// A shift, since a GPU divides slowly. Groups have 16, 32, 64 or 128 columns.
  [[nodiscard]] constexpr i64 group_of(i64 column) const {
    return column >> (group_size <= 32 ? 3 + group_size / 16 : 5 + group_size / 64);
  }
  /// How many scales a row has in its public form.
  [[nodiscard]] constexpr i64 row_groups() const {
    if (group_size > 0) return ceil_div(columns, group_size);
    return encoding.has_float_scales() ? 1 : 0;
  }
  [[nodiscard]] constexpr i64 chunk_offset(i64 expert, i64 panel, i64 chunk) const {
    return ((expert * panels() + panel) * chunks() + chunk) * encoding.chunk_bytes();
  }
  [[nodiscard]] constexpr i64 row_scale_offset(i64 expert, i64 row) const {
    return chunk_offset(experts, 0, 0) + (expert * padded_rows() + row) * 4;
  }
  /// A row's E4M3 scales are stored times 2^shift, and its row scale is the global scale over that.
  /// So each row decodes to the top of the range, and loses nothing when it is rounded to 8 bits.
  [[nodiscard]] constexpr bool has_row_shifts() const { return encoding.scale == ScaleType::E4M3; }
  [[nodiscard]] constexpr i64 row_shift_offset(i64 expert, i64 row) const {
    return row_scale_offset(experts, 0) + expert * padded_rows() + row;
  }
  /// int32 [K]: the column of the activations that each stored column multiplies.
  [[nodiscard]] constexpr i64 order_offset(i64 expert) const {
    return row_shift_offset(has_row_shifts() ? experts : 0, 0) + expert * columns * 4;
  }
  [[nodiscard]] constexpr i64 bytes() const {
    return order_offset(encoding.reordered ? experts : 0);
  }
};

/// A packed weight in the memory of whichever device reads it, aligned to 256 bytes.
struct PackedWeight {
  const u8* data = nullptr;
  Layout layout;
  /// Whether the memory is the caller's, so that the previous kernel in a stream may write it.
  bool borrowed = false;

  /// Null unless it is reordered. The caller's memory may hold any number, so readers clamp them.
  [[nodiscard]] const u32* order(i64 expert = 0) const {
    if (!layout.encoding.reordered) return nullptr;
    return reinterpret_cast<const u32*>(data + layout.order_offset(expert));
  }
};

/// Where an element of a chunk sits in the tensor cores' A operand.
struct FragmentSlot {
  int tile;  ///< 0 to 3.
  int lane;  ///< 0 to 31.
  int step;  ///< 0 to 3.
  int reg;   ///< Which of the step's four registers.
  int half;  ///< The register's low or high 16 bits.
};

/// The hardware gives a lane the operand's rows g and g + 8. Those hold the tile's rows 2g and
/// 2g + 1, so that the lane's two results are neighbours in the output and make one store.
constexpr FragmentSlot fragment_slot(int row, int column) {
  return {row / kTileRows, row % kTileRows / 2 * 4 + column % 8 / 2, column / kStepColumns,
          column % kStepColumns / 8 * 2 + row % 2, column % 2};
}

/// Where in a chunk the word that holds a code starts, unless that is unsigned. A lane has 16 bytes
/// of each vector. 32-bit codes take a vector for each row of a pair.
constexpr int word_offset(Element element, const FragmentSlot& slot) {
  const Encoding encoding = {element};
  const int bits = encoding.code_bits();
  const int word = bits == 32 ? slot.step * 8 + slot.reg % 2 * 4 + slot.reg / 2 * 2 + slot.half
                              : (slot.step * 4 + slot.reg) * bits / 16;
  return slot.tile * encoding.tile_code_bytes() + word / 4 * kVectorBytes + slot.lane * 16 +
         word % 4 * 4;
}

}  // namespace turnout::quant
