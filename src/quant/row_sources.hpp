// The three forms in which a weight's rows come: as public codes, as dense values, or packed.
// Freestanding. Rows are numbered through all the matrices, and each form's row gives:
//
//   global_scale()
//   group(column)          the scale and offset of the group that holds the column
//   codes(column, group)   one step's codes. Unquantized ones are the values themselves.
#pragma once

#include "base/integers.hpp"
#include "base/unroll.hpp"
#include "quant/layout.hpp"
#include "quant/search.hpp"
#include "quant/strided_rows.hpp"

namespace turnout::quant {

struct RowSource {
  enum class Kind : u8 { Coded, Dense, Packed };
  Kind kind = Kind::Packed;

  /// Coded or dense. Integer codes are Int8, or else UInt8 that are stored as the layout has them.
  StridedRows values = {};
  /// Dense rows have the largest magnitudes of `scale_rows` whole rows, or of blocks, instead.
  StridedRows scales = {};
  i64 scale_rows = 1;
  StridedRows global_scales = {};  ///< One for each row, or with null data `global_scale`.
  float global_scale = 1;
  StridedRows offsets = {};              ///< Zero points or biases, as the layout has them.
  ScaleType rounding = ScaleType::None;  ///< What dense rows' scales are chosen as.
  bool searches = false;                 ///< Whether they are searched for the least error.
  Importance importance = nullptr;       ///< For that search.

  PackedWeight packed = {};
  i64 first_column = 0;  ///< Of `packed`.
};

/// What coded and dense rows share. `layout` is that of the weight that they go into.
class TensorRow {
 public:
  TensorRow(const RowSource& source, const Layout& layout, i64 row)
      : TensorRow(source, layout, row / source.values.rows, row % source.values.rows) {}

  [[nodiscard]] const StridedRow& values() const { return values_; }

 protected:
  const RowSource& source_;
  const Layout& layout_;
  StridedRow values_;
  StridedRow scales_;
  StridedRow offsets_;
  float global_scale_;

 private:
  TensorRow(const RowSource& source, const Layout& layout, i64 matrix, i64 row)
      : source_(source),
        layout_(layout),
        values_(source.values.row(matrix, row)),
        scales_(source.scales.row(matrix, row / source.scale_rows)),
        offsets_(source.offsets.row(matrix, row)),
        global_scale_(source.global_scales.first.data == nullptr
                          ? source.global_scale
                          : source.global_scales.row(matrix, row).number(0)) {}
};

template <Element kElement>
class CodedRow : public TensorRow {
 public:
  static constexpr auto kKind = RowSource::Kind::Coded;
  using TensorRow::TensorRow;

  [[nodiscard]] float global_scale() const { return global_scale_; }

  [[nodiscard]] Group group(i64 column) const {
    const i64 index = scales_.width == 1 ? 0 : layout_.group_of(column);
    const float scale = scales_.number(index);
    if (offsets_.data == nullptr) return {scale};
    const float offset = offsets_.number(index);
    if (traits_of(kElement).is_unsigned && layout_.encoding.offset == Offset::Bias)
      return {scale, 0, offset};
    return {scale, static_cast<int>(offset)};
  }

  /// A step's codes where they lie, or null if they have gaps or are wider than the element.
  [[nodiscard]] const u8* bytes(i64 column) const {
    constexpr int kBits = traits_of(kElement).bits;
    const bool fits = kBits == 8 || !is_signed();
    return fits && values_.has_piece(column, layout_.columns) ? values_.data + column / 8 * kBits
                                                              : nullptr;
  }
  [[nodiscard]] bool is_signed() const { return values_.type == NumberType::Int8; }

  /// Whether a code is NaN, or too wide, in the steps that start at `column` and every `stride` on.
  [[nodiscard]] bool has_bad_code(i64 column, i64 stride) const {
    constexpr ElementTraits kTraits = traits_of(kElement);
    const int bits = kTraits.is_unsigned ? layout_.encoding.code_bits() : kTraits.bits;
    const bool has_room = kTraits.is_unsigned ? values_.type != NumberType::Words : is_signed();
    if (!kTraits.has_nan && (bits == 8 || !has_room)) return false;
    u32 bad = 0;
    for (; column < layout_.columns && values_.has_piece(column, layout_.columns);
         column += stride) {
      u32 words[4];
      load_piece<sizeof words>(words, values_.data + column);
      TURNOUT_UNROLL
      for (const u32 word : words) {
        if constexpr (kTraits.is_unsigned) {
          bad |= word & (0xffU >> bits << bits) * 0x01010101U;
          continue;
        }
        // Four bytes at once. A NaN carries into its sign; a code that fits repeats its sign.
        bad |= kTraits.has_nan ? ((word & 0x7f7f7f7fU) + 0x01010101U) & 0x80808080U
                               : (word ^ word >> 1) & (0x80U - kTraits.zero()) * 0x01010101U;
      }
    }
    for (; column < layout_.columns; column += stride) {
      TURNOUT_UNROLL_ON_GPU
      for (const u32 code : codes(column, {}).at)
        bad |= u32{is_bad_code(layout_.encoding.element, code)};
    }
    return bad != 0;
  }

  /// A signed code that is out of range gives one beyond the element's bits.
  [[nodiscard]] Step<u32> codes(i64 column, const Group& /*group*/) const {
    constexpr ElementTraits kTraits = traits_of(kElement);
    if constexpr (kTraits.is_unsigned) {
      if (values_.type != NumberType::Words) return values_.bits<8>(column);
      const int bits = layout_.encoding.code_bits();
      const auto byte = [&](i64 bit) -> u32 {
        return values_.data[bit / 32 * values_.stride + bit / 8 % 4];
      };
      return Step<u32>::one_by_one([&](int i) {
        const i64 bit = (column + i) * bits;
        return (byte(bit) | byte(bit + bits - 1) << 8) >> bit % 8 & ~(~0U << bits);
      });
    } else if (!kTraits.is_integer || !is_signed()) {
      return values_.bits<kTraits.bits>(column);
    }
    Step<u32> step = values_.bits<8>(column);
    TURNOUT_UNROLL_ON_GPU
    for (u32& code : step.at) code = (code + kTraits.zero()) & 0xffU;
    return step;
  }
};

/// Quantizes as it is read.
template <Element kElement>
class DenseRow : public TensorRow {
 public:
  static constexpr auto kKind = RowSource::Kind::Dense;
  using TensorRow::TensorRow;

  /// Whether `largest` is for the whole row, and not for a block.
  [[nodiscard]] bool knows_largest() const { return source_.scale_rows == 1; }
  /// No group's scale is larger, or for an unquantized element no value. Searched E4M3 scales
  /// give only the binade of the largest, among every `lanes`-th group from number `lane` on.
  [[nodiscard]] float largest([[maybe_unused]] int lane, [[maybe_unused]] int lanes) const {
    // Codes span at most twice the largest value, and a little for the rounding of a bias.
    if constexpr (kTraits.is_unsigned)
      return round_scale(divide(scales_.number(0), top() * 0.49F), source_.rounding);
    if constexpr (kElement == Element::E2M1) {
      if (searches() && source_.rounding == ScaleType::E4M3) return largest_binade(lane, lanes);
    } else if (searches()) {
      return largest_int4_candidate(source_.rounding, scales_.number(0));
    }
    if constexpr (kTraits.is_quantized()) return symmetric(scales_.number(0)).scale;
    return value_of<kElement>(code_of<kElement>(scales_.number(0)));
  }

  /// One that is given stands for a checkpoint's, which is stored as its reciprocal.
  [[nodiscard]] float global_scale() const {
    const bool given = source_.global_scales.first.data == nullptr;
    return given ? divide(1, divide(1, global_scale_)) : global_scale_;
  }
  /// The global scale that codes and scales are chosen by.
  [[nodiscard]] float divisor() const { return global_scale_; }

  [[nodiscard]] Group group(i64 column) const {
    if constexpr (!kTraits.is_quantized()) return {1};
    if (layout_.group_size == 0) return symmetric(scales_.number(0));
    if (!knows_largest()) return symmetric(scales_.number(column / kBlockSize));
    if constexpr (kTraits.is_unsigned) return spanning(column);
    return group_from(layout_.group_of(column) * layout_.group_size);
  }

  /// For signed codes in groups within the row: the one that starts at `first`.
  [[nodiscard]] Group group_from(i64 first) const {
    // As integers, the bits of positive floats order as they do, and those of negative ones too.
    int above = 0;
    u32 below = 0x80000000U;
    for (i64 at = first; at < first + layout_.group_size; at += kStepColumns) {
      const Step<float> step = values_.numbers(at);
      TURNOUT_UNROLL_ON_GPU
      for (const float value : step.at) {
        const u32 bits = bits_of(value);
        above = static_cast<int>(bits) > above ? static_cast<int>(bits) : above;
        below = bits > below ? bits : below;
      }
    }
    const float lowest = float_from(below);
    const float highest = float_from_magnitude(above);
    if constexpr (kTraits.is_integer) {
      if (layout_.encoding.offset == Offset::ZeroPoint) {
        return over_range(first, lowest, highest, [type = source_.rounding](float from, float to) {
          return asymmetric_group<kElement>(type, from < 0 ? -from : 0, to > 0 ? to : 0);
        });
      }
    }
    const Group plain = symmetric(float_from_magnitude(max_magnitude(above, lowest)));
    if constexpr (kTraits.bits == 4) {
      if (!searches() || !search().holds(plain, lowest, highest)) return plain;
      if constexpr (kTraits.is_integer) {
        return best(int4_candidates(source_.rounding, plain.scale, -lowest, highest), first);
      } else if (source_.rounding == ScaleType::E8M0) {
        // Half the scale clips the largest values. It comes first, as the finer grid.
        return best(Candidates<2>{{{plain.scale / 2}, plain}}, first);
      } else {
        return {best_e4m3_scale(values_.numbers(first), plain.scale, global_scale_,
                                importance_at(first))};
      }
    }
    return plain;
  }

  [[nodiscard]] Step<u32> codes(i64 column, const Group& group) const {
    Step<float> values = values_.numbers(column);
    if constexpr (kTraits.is_quantized()) {
      const float unit = group.scale * global_scale_;
      if (unit == 0) values = {};
      TURNOUT_UNROLL_ON_GPU
      for (float& value : values.at) {
        if constexpr (kTraits.is_unsigned) value -= unit == 0 ? 0 : group.bias;
        value = divide(value, unit == 0 ? 1 : unit);
      }
    }
    Step<u32> step;
    TURNOUT_UNROLL_ON_GPU
    for (int i = 0; i < kStepColumns; ++i) {
      step.at[i] = kTraits.is_unsigned ? unsigned_code_of(values.at[i], top(), group.zero_point)
                                       : code_of<kElement>(values.at[i], group.zero_point);
    }
    return step;
  }

 private:
  static constexpr ElementTraits kTraits = traits_of(kElement);

  [[nodiscard]] float top() const { return traits_of(layout_.encoding.element).largest; }

  [[nodiscard]] Group spanning(i64 column) const {
    const i64 first = layout_.group_of(column) * layout_.group_size;
    float lowest = values_.number(first);
    float highest = lowest;
    for (i64 at = first; at < first + layout_.group_size; at += kStepColumns) {
      const Step<float> step = values_.numbers(at);
      TURNOUT_UNROLL_ON_GPU
      for (const float value : step.at) {
        lowest = value < lowest ? value : lowest;
        highest = value > highest ? value : highest;
      }
    }
    return over_range(
        first, lowest, highest,
        [type = source_.rounding, offset = layout_.encoding.offset, top = top()](
            float from, float to) { return unsigned_group(type, offset, top, from, to); });
  }

  /// It searches only the few groups that could raise the binade. Each is one step.
  [[nodiscard]] float largest_binade(int lane, int lanes) const {
    const float plain = symmetric(scales_.number(0)).scale;
    if (plain == 0) return 0;
    const int ceiling = exponent_field(e4m3_neighbour(plain, kMostE4M3Steps));
    float found = e4m3_neighbour(plain, kFewestE4M3Steps);
    for (i64 column = i64{lane} * kStepColumns;
         column < layout_.columns && exponent_field(found) < ceiling;
         column += i64{lanes} * kStepColumns) {
      const Step<float> step = values_.numbers(column);
      int largest = 0;
      TURNOUT_UNROLL_ON_GPU
      for (const float value : step.at) largest = max_magnitude(largest, value);
      const float own = symmetric(float_from_magnitude(largest)).scale;
      if (exponent_field(e4m3_neighbour(own, kMostE4M3Steps)) <= exponent_field(found)) continue;
      found = float_from_magnitude(max_magnitude(magnitude_bits(found), group(column).scale));
    }
    return found;
  }

  /// For codes with an offset. `span` gives the group whose codes cover a range. It captures only
  /// values, so that a GPU's kernel keeps its constants whether or not it is inlined.
  template <class Span>
  [[nodiscard]] Group over_range(i64 first, float lowest, float highest, const Span& span) const {
    const Group plain = span(lowest, highest);
    if (!searches() || !search().holds(plain, lowest, highest)) return plain;
    return best(range_candidates(plain, lowest, highest, span), first);
  }

  [[nodiscard]] bool searches() const {
    const Element element = kTraits.is_unsigned ? layout_.encoding.element : kElement;
    return gains_by_search(element, source_.rounding, source_.importance != nullptr) &&
           source_.searches;
  }

  [[nodiscard]] GroupSearch<kElement> search() const {
    return {kTraits.is_unsigned ? layout_.encoding.code_bits() : kTraits.bits, global_scale_};
  }

  /// For the group that starts at `first`.
  template <int kCount>
  [[nodiscard]] Group best(const Candidates<kCount>& all, i64 first) const {
    return search().best(
        all, layout_.group_size / kStepColumns,
        [own = values_, first](int step) { return own.numbers(first + i64{step} * kStepColumns); },
        importance_at(first));
  }

  [[nodiscard]] Importance importance_at(i64 column) const {
    return source_.importance == nullptr ? nullptr : source_.importance + column;
  }

  [[nodiscard]] Group symmetric(float largest) const {
    return {scale_for(kElement, source_.rounding, largest, global_scale_)};
  }
};

/// Unquantized codes times a power of two. It is exact, unless they underflow.
template <Element kElement>
Step<u32> rescaled(Step<u32> step, float factor) {
  if constexpr (kElement == Element::BFloat16 || kElement == Element::Float32) {
    TURNOUT_UNROLL_ON_GPU
    for (u32& code : step.at) code = code_of<kElement>(value_of<kElement>(code) * factor);
  }
  return step;
}

template <Element kElement>
class PackedRow {
 public:
  static constexpr auto kKind = RowSource::Kind::Packed;

  /// `padded` counts through the padded rows of all the experts.
  PackedRow(const u8* packed, const Layout& layout, i64 padded, i64 first_column = 0)
      : layout_(layout),
        chunk_bytes_(layout.encoding.chunk_bytes()),
        panel_(packed + padded / kPanelRows * layout.chunks() * chunk_bytes_),
        row_(static_cast<int>(padded % kPanelRows)),
        row_scale_(float_from(load_word(packed + layout.row_scale_offset(0, padded)))),
        shift_(layout.has_row_shifts() ? packed[layout.row_shift_offset(0, padded)] : 0),
        first_column_(first_column) {}
  PackedRow(const RowSource& source, const Layout& /*layout*/, i64 row)
      : PackedRow(source.packed.data, source.packed.layout, source.packed.layout.padded_index(row),
                  source.first_column) {}

  [[nodiscard]] float global_scale() const {
    return layout_.encoding.scale == ScaleType::E4M3 ? shifted(row_scale_, 1) : 1;
  }

  /// `scale` times 2^shift, or with a `direction` of -1 divided by it.
  [[nodiscard]] float shifted(float scale, int direction) const {
    return layout_.has_row_shifts() ? scale * e8m0_to_float(127 + direction * shift_) : scale;
  }

  [[nodiscard]] Group group(i64 column) const {
    if constexpr (!traits_of(kElement).is_quantized()) return {1};
    const Encoding& encoding = layout_.encoding;
    const i64 at = first_column_ + column;
    const int index = static_cast<int>(at % kChunkColumns) * encoding.chunk_scales / kChunkColumns;
    Group group = {row_scale_};
    if constexpr (traits_of(kElement).is_unsigned) {
      const u8* stored = chunk_of(at) + encoding.scale_offset(row_, encoding.chunk_scales + index);
      group = load_offset(encoding.scale, encoding.offset,
                          load_bytes(stored, encoding.scale_bytes()), row_scale_);
    }
    if (encoding.scale != ScaleType::None) {
      const u8* stored = chunk_of(at) + encoding.scale_offset(row_, index);
      group.scale = shifted(
          load_scale(encoding.scale, load_bytes(stored, encoding.scale_bytes()), row_scale_), -1);
    }
    if (encoding.chunk_zeros() > 0 && at < layout_.columns) {
      group.zero_point = (chunk_of(at)[encoding.zero_offset(row_, index)] >> row_ % 2 * 4 & 0xf) -
                         static_cast<int>(traits_of(kElement).zero());
    }
    return group;
  }

  [[nodiscard]] Step<u32> codes(i64 column, const Group& /*group*/) const {
    const i64 at = first_column_ + column;
    if (traits_of(kElement).is_unsigned || at % kStepColumns == 0)
      return rescaled<kElement>(stored_codes(at), row_scale_);
    const Step<u32> step = Step<u32>::one_by_one([&](int i) {
      if (at + i >= layout_.columns) return 0U;
      const FragmentSlot slot = fragment_slot(row_, static_cast<int>((at + i) % kChunkColumns));
      return extract<kElement>(load_word(chunk_of(at + i) + word_offset(kElement, slot)), slot.reg,
                               slot.half);
    });
    return rescaled<kElement>(step, row_scale_);
  }

  /// As the layout holds them, from a step's first column.
  [[nodiscard]] Step<u32> stored_codes(i64 column) const {
    if constexpr (traits_of(kElement).is_unsigned) return streamed_codes(column);
    const u8* words =
        chunk_of(column) +
        word_offset(kElement, fragment_slot(row_ & ~1, static_cast<int>(column % kChunkColumns)));
    return row_ % 2 == 0 ? extract_step<0>(words) : extract_step<1>(words);
  }

 private:
  [[nodiscard]] Step<u32> streamed_codes(i64 column) const {
    const int bits = layout_.encoding.code_bits();
    const FragmentSlot first = fragment_slot(row_, static_cast<int>(column % kChunkColumns));
    const u8* tile = chunk_of(column) + first.tile * layout_.encoding.tile_code_bytes();
    Step<u32> step;
    TURNOUT_UNROLL
    for (int octet = 0; octet < 2; ++octet) {
      const int bit = (first.step * 4 + octet * 2 + first.reg) * bits;
      const StreamPlace low = stream_place(bits, bit);
      const StreamPlace high = stream_place(bits, bit + bits - 1);
      TURNOUT_UNROLL
      for (int i = 0; i < 8; ++i) {
        const auto byte = [&](const StreamPlace& place) -> u32 {
          return tile[stream_word_offset(bits, first.lane + i / 2, place.word) + place.shift / 8 +
                      i % 2 * 2];
        };
        step.at[octet * 8 + i] = (byte(low) | byte(high) << 8) >> bit % 8 & ~(~0U << bits);
      }
    }
    return step;
  }

  template <int kParity>
  static Step<u32> extract_step(const u8* words) {
    Step<u32> step;
    TURNOUT_UNROLL
    for (int i = 0; i < kStepColumns; ++i) {
      const FragmentSlot slot = fragment_slot(kParity, i);
      step.at[i] =
          extract<kElement>(load_word(words + word_offset(kElement, slot)), slot.reg, slot.half);
    }
    return step;
  }

  [[nodiscard]] const u8* chunk_of(i64 column) const {
    return panel_ + column / kChunkColumns * chunk_bytes_;
  }

  const Layout& layout_;
  int chunk_bytes_;
  const u8* panel_;
  int row_;
  float row_scale_;
  int shift_;
  i64 first_column_;
};

/// Returns `work.operator()<element, Row>()`, for the rows of such a source.
template <class Work>
auto with_rows(Element element, RowSource::Kind kind, const Work& work) {
  return with_element(element, [&]<Element kElement>() {
    if constexpr (traits_of(kElement).is_quantized()) {
      if (kind == RowSource::Kind::Coded) return work.template operator()<kElement, CodedRow>();
    }
    if (kind == RowSource::Kind::Dense) return work.template operator()<kElement, DenseRow>();
    return work.template operator()<kElement, PackedRow>();
  });
}

/// One step's values.
template <Element kElement, class Row>
Step<float> values_of(const Row& row, const Step<u32>& codes, const Group& group) {
  Step<float> values;
  TURNOUT_UNROLL_ON_GPU
  for (int i = 0; i < kStepColumns; ++i) {
    const float code = value_of<kElement>(codes.at[i], group.zero_point);
    // In a double the product is exact, so an FMA would give the same.
    values.at[i] = traits_of(kElement).is_unsigned
                       ? static_cast<float>(double{code} * group.scale + group.bias)
                       : code * group.scale * row.global_scale();
  }
  return values;
}

}  // namespace turnout::quant
