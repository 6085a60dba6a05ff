// Puts rows from any source into the packed layout. Both back ends run this code. Freestanding.
//
// A survey writes nothing, and finds bad values and the scale types that are exact. Packing then
// stores each row's scale, and after it the row's steps. A row's `lanes` share the first two jobs.
#pragma once

#include "base/integers.hpp"
#include "base/unroll.hpp"
#include "quant/layout.hpp"
#include "quant/row_sources.hpp"

namespace turnout::quant {

/// Consecutive rows of a source, and the place of the first among all of a weight's rows.
struct RowRun {
  RowSource source;
  i64 source_first = 0;
  i64 first = 0;
  i64 count = 0;
  bool zeros = false;  ///< Whether they are padding instead.
  /// Whether they are known to be whole pairs of rows and whole chunks, with no padding.
  bool regular = false;
};

/// What a survey has found in at least one row. Threads only ever set these.
struct Findings {
  int bad_value = 0;
  int wider_than_bfloat16 = 0;
  int wider_than_float16 = 0;
  int differs_within_panel = 0;
};

/// Whether a group's scale and any bias are exact when they are stored as `type`.
inline bool holds_group(ScaleType type, const Group& group, float row_scale) {
  if (group.bias != 0 &&
      load_offset(type, Offset::Bias, store_offset(type, Offset::Bias, group, row_scale), row_scale)
              .bias != group.bias)
    return false;
  return load_scale(type, store_scale(type, group.scale, row_scale), row_scale) == group.scale;
}

/// Which columns one of several threads takes.
struct Lanes {
  int own = 0;
  int count = 1;
};

template <Element kElement, template <Element> class RowOf>
class Packer {
 public:
  using Row = RowOf<kElement>;

  Packer(const RowRun& run, const Layout& layout, u8* packed)
      : run_(run), layout_(layout), packed_(packed) {}

  // `padded` counts through the padded rows of all the experts. `reduce` gives the largest of the
  // lanes' integers.

  template <class Reduce>
  TURNOUT_FLATTEN void survey(i64 padded, Lanes lanes, const Reduce& reduce,
                              Findings& found) const {
    const i64 index = index_of(padded);
    if (index < 0) return;
    const Row row = source_row(index);
    const int largest = reduce(largest_scale(row, lanes));
    if (!is_finite(float_from_magnitude(largest)) || !is_finite(row.global_scale())) {
      found.bad_value = 1;
      return;
    }
    if constexpr (kIsCoded) {
      const i64 stride = i64{lanes.count} * kStepColumns;
      if (row.has_bad_code(i64{lanes.own} * kStepColumns, stride)) found.bad_value = 1;
    }
    if (!layout_.encoding.has_float_scales()) return;

    const i64 within_panel = padded % kPanelRows;
    if (within_panel > index) found.differs_within_panel = 1;
    const Row leader = source_row(within_panel > index ? index : index - within_panel);
    const float row_scale =
        row_scale_for(kElement, ScaleType::Float32, float_from_magnitude(largest));
    for (i64 column = lanes.own * group_columns(); column < layout_.columns;
         column += lanes.count * group_columns()) {
      const Group group = row.group(column);
      const auto holds = [&](ScaleType type) {
        return holds_group(type, {group.scale, 0, kTraits.is_unsigned ? group.bias : 0}, row_scale);
      };
      if constexpr (kTraits.is_integer) {
        if (found.wider_than_bfloat16 == 0 && !holds(ScaleType::BFloat16))
          found.wider_than_bfloat16 = 1;
        if (!holds(ScaleType::Float16)) found.wider_than_float16 = 1;
        if (is_bad_code(layout_.encoding.element, group.zero_point + kTraits.zero()))
          found.bad_value = 1;
      } else if (leader.group(column).scale != group.scale) {
        found.differs_within_panel = 1;
      }
    }
  }

  /// The run among the padded rows of all the experts. A matrix's last row brings its padding.
  [[nodiscard]] i64 padded_begin() const { return padded_index(run_.first); }
  [[nodiscard]] i64 padded_end() const { return padded_index(run_.first + run_.count); }

  template <class Reduce>
  TURNOUT_FLATTEN void store_row_scale(i64 padded, Lanes lanes, const Reduce& reduce) const {
    const i64 index = index_of(padded);
    float scale = index < 0 ? 0 : row_scale(source_row(index), lanes, reduce);
    if (layout_.has_row_shifts()) {
      const int largest = index < 0 ? 0 : reduce(largest_scale(source_row(index), lanes));
      const int shift = row_shift_for(float_from_magnitude(largest), scale);
      scale *= e8m0_to_float(127 - shift);
      if (lanes.own == 0) packed_[layout_.row_shift_offset(0, padded)] = static_cast<u8>(shift);
    }
    if (lanes.own == 0) store_piece<4>(row_scale_of(padded), &scale);
  }

  /// Some steps of the rows `padded` and `padded + 1`, which share their words: from `first` to
  /// `end`, `stride` apart. A row outside the run keeps what it has.
#ifdef __CUDACC__
  // With a search it is too long for NVRTC to inline unasked, and would lose the kernel's
  // constants.
  __forceinline__
#endif
      TURNOUT_FLATTEN void store_steps(i64 padded, i64 first, i64 end, int stride) const {
    if (padded + 1 < padded_begin() || padded >= padded_end()) return;
    Cursor even(*this, padded);
    Cursor odd(*this, padded + 1);
    const int chunk_bytes = layout_.encoding.chunk_bytes();
    u8* const panel = packed_ + padded / kPanelRows * layout_.chunks() * chunk_bytes;
    const int row = static_cast<int>(padded % kPanelRows);
    for (i64 step = first; step < end; step += stride) {
      u8* const chunk = panel + step / kChunkSteps * chunk_bytes;
      const i64 column = step * kStepColumns;
      // Unsigned codes share bytes with those of the next step, so a span is stored at once.
      if (kTraits.is_unsigned && column % kSpanColumns != 0) continue;
      const bool fresh = step == first || stride > 1;
      even.advance(column, fresh);
      odd.advance(column, fresh);
      if constexpr (kTraits.is_unsigned) {
        store_span(chunk, row, column, even, odd);
      } else {
        store_step(chunk, row, column, even, odd);
      }
      store_groups(chunk, row, static_cast<int>(column % kChunkColumns), even, odd);
    }
  }

 private:
  static constexpr ElementTraits kTraits = traits_of(kElement);
  static constexpr bool kIsCoded = Row::kKind == RowSource::Kind::Coded;
  static constexpr bool kIsDense = Row::kKind == RowSource::Kind::Dense;
  /// What a pair of rows gives each of four lanes in one step.
  static constexpr int kStepWords = ceil_div(kTraits.bits, 4);

  /// Walks along one row of the weight.
  class Cursor {
   public:
    Cursor(const Packer& packer, i64 padded)
        : layout_(packer.layout_),
          regular_(packer.run_.regular),
          kept_(!regular_ && (padded < packer.padded_begin() || padded >= packer.padded_end())),
          index_(kept_ ? -1 : packer.index_of(padded)),
          source_(packer.source_row(index_ < 0 ? 0 : index_)),
          old_(packer.packed_, layout_, padded),
          row_scale_(float_from(load_word(packer.row_scale_of(padded)))) {}

    /// Finds the group of the step at `column`. Unless `fresh`, it was at the step before.
    void advance(i64 column, bool fresh) {
      if (kept_) {
        group_ = old_.group(column);
      } else if (!is_present(column)) {
        group_ = {};
      } else if (fresh || (layout_.group_size > 0 && (column & (layout_.group_size - 1)) == 0)) {
        group_ = source_.group(column);
      }
    }

    /// The source, if this step's codes are its own.
    [[nodiscard]] const Row* unchanged() const {
      return index_ >= 0 && !flips() ? &source_ : nullptr;
    }

    /// The step's codes as the layout holds them.
    [[nodiscard]] Step<u32> codes(i64 column) const {
      if (kept_) return old_.stored_codes(column);
      const bool present = is_present(column);
      Step<u32> codes = {};
      if (present) codes = source_.codes(column, group_);
      i64 wanted = present ? layout_.columns - column : 0;
      if (regular_) wanted = kStepColumns;
      if (flips() && group_.scale == 0) wanted = 0;
      if (flips() || wanted < kStepColumns) {
        const u32 sign = flips() ? 1U << (kTraits.bits - 1) : 0;
        codes.change_each(
            [&](u32 code, int i) { return i < wanted ? code ^ sign : kTraits.zero(); });
      }
      return present ? rescaled<kElement>(codes, divide(1, row_scale_)) : codes;
    }

    /// The unsigned codes of a span, from any source.
    void octets(i64 column, Octet (&out)[4]) const {
      TURNOUT_UNROLL_ON_GPU
      for (int step = 0; step < 2; ++step) {
        const Step<u32> own = codes(column + step * kStepColumns);
        u8 bytes[kStepColumns];
        TURNOUT_UNROLL_ON_GPU
        for (int i = 0; i < kStepColumns; ++i) bytes[i] = static_cast<u8>(own.at[i]);
        TURNOUT_UNROLL
        for (int i = 0; i < 2; ++i) {
          out[2 * step + i] = load_bytes(bytes + 8 * i, 4) | u64{load_bytes(bytes + 8 * i + 4, 4)}
                                                                 << 32;
        }
      }
    }

    [[nodiscard]] u32 stored_zero_point() const { return group_.zero_point + kTraits.zero(); }

    /// That of the last step's group.
    void store_scale_at(u8* place, bool leads_panel) const {
      const Encoding& encoding = layout_.encoding;
      if (kept_) return;
      const u32 bits[4] = {
          group_.scale == 0
              ? 0
              : store_scale(encoding.scale, old_.shifted(group_.scale, 1), row_scale_)};
      if (encoding.scale == ScaleType::BlockFloat32) {
        if (leads_panel) store_piece<16>(place, bits);
      } else {
        store_bits(place, bits[0]);
      }
      if constexpr (kTraits.is_unsigned) {
        store_bits(place + encoding.row_pair_scale_bytes() / 2,
                   store_offset(encoding.scale, encoding.offset, group_, row_scale_));
      }
    }

    [[nodiscard]] bool is_present(i64 column) const {
      return regular_ || (index_ >= 0 && column < layout_.columns);
    }

   private:
    void store_bits(u8* place, u32 bits) const {
      if (layout_.encoding.scale_bytes() == 4) return store_piece<4>(place, &bits);
      place[0] = static_cast<u8>(bits);
      if (layout_.encoding.scale_bytes() == 2) place[1] = static_cast<u8>(bits >> 8);
    }

    /// An E4M3 scale is stored without its sign, and without a zero.
    [[nodiscard]] bool flips() const {
      return layout_.encoding.scale == ScaleType::E4M3 && !(group_.scale > 0);
    }

    const Layout& layout_;
    bool regular_;
    bool kept_;
    i64 index_;
    Row source_;
    PackedRow<kElement> old_;
    float row_scale_;
    Group group_;
  };

  /// Both rows are read before anything is stored, so that their loads overlap.
  static void store_step(u8* chunk, int row, i64 column, const Cursor& even, const Cursor& odd) {
    u32 words[4][kStepWords] = {};
    if (!place_bytes(even, odd, column, words)) {
      place_step<0>(even.codes(column), words);
      place_step<1>(odd.codes(column), words);
    }
    u8* const start =
        chunk + word_offset(kElement, fragment_slot(row, static_cast<int>(column % kChunkColumns)));
    TURNOUT_UNROLL
    for (int lane = 0; lane < 4; ++lane) {
      TURNOUT_UNROLL
      for (int word = 0; word < kStepWords; word += 4) {
        store_piece<(kStepWords < 4 ? kStepWords : 4) * 4>(
            start + lane * 16 + word / 4 * kVectorBytes, &words[lane][word]);
      }
    }
  }

  void store_span(u8* chunk, int row, i64 column, const Cursor& even, const Cursor& odd) const {
    Octet rows[2][4];
    const bool direct = kIsCoded && even.unchanged() != nullptr && odd.unchanged() != nullptr &&
                        even.is_present(column);
    if (!direct) {
      even.octets(column, rows[0]);
      odd.octets(column, rows[1]);
    }
    const FragmentSlot slot = fragment_slot(row, static_cast<int>(column % kChunkColumns));
    u8* const tile = chunk + slot.tile * layout_.encoding.tile_code_bytes();
    with_width(layout_.encoding.element, [&]<int kBits>() {
      if constexpr (kIsCoded) {
        if (direct) {
          even.unchanged()->values().template octets<kBits>(column, rows[0]);
          odd.unchanged()->values().template octets<kBits>(column, rows[1]);
        }
      }
      TURNOUT_UNROLL
      for (int index = 0; index < kBits; index += 2) {
        const StreamPlace place = stream_place(kBits, (slot.step / 2 * kBits + index) * 8);
        const Octet first = stream_bytes<kBits>(rows, index);
        const Octet second = stream_bytes<kBits>(rows, index + 1);
        TURNOUT_UNROLL
        for (int lane = 0; lane < 4; ++lane) {
          u8* const start = tile + stream_word_offset(kBits, slot.lane + lane, place.word);
          const u32 word = interleaved_word(first, second, lane);
          if (index + 1 < kBits) {
            store_piece<4>(start, &word);
          } else {
            start[place.shift / 8] = static_cast<u8>(word);
            start[place.shift / 8 + 2] = static_cast<u8>(word >> 16);
          }
        }
      }
    });
  }

  /// The scales and the offsets of a pair of rows, if a group starts at this column of a chunk.
  void store_groups(u8* chunk, int row, int column, const Cursor& even, const Cursor& odd) const {
    const Encoding& encoding = layout_.encoding;
    if (column * encoding.chunk_groups() % kChunkColumns != 0) return;
    const int index = column * encoding.chunk_groups() / kChunkColumns;
    if (encoding.chunk_zeros() > 0) {
      chunk[encoding.zero_offset(row, index)] =
          static_cast<u8>(even.stored_zero_point() | odd.stored_zero_point() << 4);
    }
    if (encoding.scale == ScaleType::None) return;
    even.store_scale_at(chunk + encoding.scale_offset(row, index), row == 0);
    odd.store_scale_at(chunk + encoding.scale_offset(row + 1, index), false);
  }

  /// `place_step` of both rows, by bytes or by octets, which a CPU does several times as fast.
  /// Returns false, and does nothing, unless both are codes that need no change.
  static bool place_bytes([[maybe_unused]] const Cursor& even, [[maybe_unused]] const Cursor& odd,
                          [[maybe_unused]] i64 column,
                          [[maybe_unused]] u32 (&words)[4][kStepWords]) {
#ifndef __CUDACC__
    if constexpr (kIsCoded) {
      const Row* const rows[] = {even.unchanged(), odd.unchanged()};
      if (rows[0] == nullptr || rows[1] == nullptr) return false;
      const u8* const bytes[] = {rows[0]->bytes(column), rows[1]->bytes(column)};
      if (bytes[0] == nullptr) return false;
      if constexpr (kTraits.bits == 8) {
        Octet octets[2][2];
        load_piece<kStepColumns>(octets[0], bytes[0]);
        load_piece<kStepColumns>(octets[1], bytes[1]);
        const Octet signs = rows[0]->is_signed() ? 0x80 * kEachByte : 0;
        TURNOUT_UNROLL
        for (int i = 0; i < 8; ++i) {
          words[i / 2][i % 2] =
              interleaved_word(octets[0][i % 2] ^ signs, octets[1][i % 2] ^ signs, i / 2);
        }
      } else {
        TURNOUT_UNROLL
        for (int i = 0; i < kStepColumns; ++i) {
          const FragmentSlot slot = fragment_slot(i % 2, i / 2 * 2);
          words[slot.lane][0] |= kPlacedNibbles<kElement>.at[slot.reg][bytes[i % 2][i / 2]];
        }
      }
      return true;
    }
#endif
    return false;
  }

  template <int kParity>
  static void place_step(const Step<u32>& codes, u32 (&words)[4][kStepWords]) {
    constexpr int kWordCodes = kTraits.bits == 32 ? 1 : 2;
    TURNOUT_UNROLL
    for (int i = 0; i < kStepColumns; i += kWordCodes) {
      const FragmentSlot slot = fragment_slot(kParity, i);
      const u32 pair = kWordCodes == 1 ? codes.at[i] : codes.at[i] | codes.at[i | 1] << 16;
      const int offset = word_offset(kElement, slot);
      words[slot.lane][offset / kVectorBytes * 4 + offset % 16 / 4] |=
          place<kElement>(pair, slot.reg);
    }
  }

  [[nodiscard]] Row source_row(i64 index) const {
    return Row(run_.source, layout_, run_.source_first + index);
  }

  [[nodiscard]] i64 padded_index(i64 row) const {
    return run_.regular ? row : layout_.padded_index(row);
  }

  /// Within the run, or -1 for padding.
  [[nodiscard]] i64 index_of(i64 padded) const {
    if (run_.regular) return padded - run_.first;
    const i64 row = padded % layout_.padded_rows();
    if (row >= layout_.rows || run_.zeros) return -1;
    return padded / layout_.padded_rows() * layout_.rows + row - run_.first;
  }

  [[nodiscard]] u8* row_scale_of(i64 padded) const {
    return packed_ + layout_.row_scale_offset(0, padded);
  }

  [[nodiscard]] i64 group_columns() const {
    return layout_.group_size > 0 ? layout_.group_size : layout_.columns + 1;
  }

  template <class Reduce>
  [[nodiscard]] float row_scale(const Row& row, Lanes lanes, const Reduce& reduce) const {
    const ScaleType type = layout_.encoding.scale;
    if (type == ScaleType::E4M3) return row.global_scale();
    if (kTraits.is_quantized() && type == ScaleType::None) return row.group(0).scale;
    int largest = reduce(largest_scale(row, lanes));
    // Producers give a group of zeros any power of two, which must not crowd out the others.
    while (type == ScaleType::E8M0 && !kIsDense && largest > 0 &&
           reduce(static_cast<int>(scales_a_value(row, lanes, largest))) == 0) {
      largest = reduce(largest_scale(row, lanes, largest));
    }
    return row_scale_for(kElement, type, float_from_magnitude(largest));
  }

  /// The bits of the largest scale below `limit` in this lane's share of the row. For an
  /// unquantized element it is the largest value.
  [[nodiscard]] int largest_scale(const Row& row, Lanes lanes, u32 limit = ~0U) const {
    if constexpr (kIsDense) {
      if (row.knows_largest()) return magnitude_bits(row.largest(lanes.own, lanes.count));
    }
    const i64 span = kTraits.is_quantized() ? group_columns() : kStepColumns;
    int largest = 0;
    for (i64 column = lanes.own * span; column < layout_.columns; column += lanes.count * span) {
      const float scale = kTraits.is_quantized() ? reach_of(row.group(column))
                                                 : largest_value(row, column, column + span);
      if (static_cast<u32>(magnitude_bits(scale)) < limit) largest = max_magnitude(largest, scale);
    }
    return largest;
  }

  /// Whether this lane has a group with that scale, and a code that is not zero.
  [[nodiscard]] bool scales_a_value(const Row& row, Lanes lanes, int scale) const {
    const i64 span = group_columns();
    i64 column = lanes.own * span;
    for (;; column += lanes.count * span) {
      // The lanes search first, and then look at their codes together.
      while (column < layout_.columns && magnitude_bits(row.group(column).scale) != scale) {
        column += lanes.count * span;
      }
      if (column >= layout_.columns) return false;
      for (i64 step = column; step < column + span; step += kStepColumns) {
        u32 any = 0;
        TURNOUT_UNROLL_ON_GPU
        for (const u32 code : row.codes(step, {1}).at) any |= code;
        if ((any & ~0U >> (33 - kTraits.bits)) != 0) return true;
      }
    }
  }

  /// Among the codes' own values, from one step's first column to another's.
  [[nodiscard]] float largest_value(const Row& row, i64 begin, i64 end) const {
    int largest = 0;
    for (i64 column = begin; column < end; column += kStepColumns) {
      const Step<u32> codes = row.codes(column, {1});
      TURNOUT_UNROLL_ON_GPU
      for (int i = 0; i < kStepColumns; ++i) {
        if (column + i < layout_.columns) {
          largest = max_magnitude(largest, value_of<kElement>(codes.at[i]));
        }
      }
    }
    return float_from_magnitude(largest);
  }

  const RowRun& run_;
  const Layout& layout_;
  u8* packed_;
};

/// A lane's share of what entry `tile` of `dense.scales` is to hold. NaN is the largest.
TURNOUT_FLATTEN inline int largest_in_tile(const RowSource& dense, i64 tile, Lanes lanes) {
  const StridedRows& tiles = dense.scales;
  const i64 width = dense.values.first.width;
  const i64 band = tile / tiles.first.width;
  const i64 first_row = band % tiles.rows * dense.scale_rows;
  const i64 begin = tile % tiles.first.width * kBlockSize;
  const i64 steps = ceil_div(dense.scale_rows == 1 ? width : i64{kBlockSize}, kStepColumns);
  const int row_lanes =
      dense.scale_rows == 1 || lanes.count == 1 ? lanes.count : kBlockSize / kStepColumns;
  // One for each column of a step, so that a CPU reduces them only once.
  Step<int> largest = {};
  for (i64 row = first_row + lanes.own / row_lanes;
       row < first_row + dense.scale_rows && row < dense.values.rows;
       row += lanes.count / row_lanes) {
    const StridedRow values = dense.values.row(band / tiles.rows, row);
    for (i64 step = lanes.own % row_lanes; step < steps; step += row_lanes) {
      const Step<float> numbers = values.numbers(begin + step * kStepColumns);
      TURNOUT_UNROLL_ON_GPU
      for (int i = 0; i < kStepColumns; ++i)
        largest.at[i] = max_magnitude(largest.at[i], numbers.at[i]);
    }
  }
  int overall = 0;
  TURNOUT_UNROLL_ON_GPU
  for (const int one : largest.at) overall = one > overall ? one : overall;
  return overall;
}

/// Writes a lane's share of one row of `out`, which has all the weight's values.
template <Element kElement>
TURNOUT_FLATTEN void dequantize_row(const PackedWeight& weight, i64 index, Lanes lanes,
                                    float* out) {
  const i64 columns = weight.layout.columns;
  const PackedRow<kElement> row(weight.data, weight.layout, weight.layout.padded_index(index));
  for (i64 column = i64{lanes.own} * kStepColumns; column < columns;
       column += i64{lanes.count} * kStepColumns) {
    const Group group = row.group(column);
    const Step<float> values = values_of<kElement>(row, row.codes(column, group), group);
    float* const place = out + index * columns + column;
    if (columns % 4 == 0 && column + kStepColumns <= columns) {
      store_piece<sizeof values>(place, &values);
      continue;
    }
    TURNOUT_UNROLL_ON_GPU
    for (int i = 0; i < kStepColumns; ++i) {
      if (column + i < columns) place[i] = values.at[i];
    }
  }
}

}  // namespace turnout::quant
