#include "backend/cpu/byte_packer.hpp"

#include <algorithm>
#include <array>
#include <cstring>

namespace turnout::cpu {
namespace {

using quant::kChunkColumns;
using E2M1Row = quant::CodedRow<quant::Element::E2M1>;

/// The bits of a row's E4M3 scales as floats, which are negative for a negative scale. They come
/// as bytes, or from the quantizer as floats.
class E4M3Scales {
 public:
  E4M3Scales(const quant::RowSource& source, i64 row)
      : data_(source.scales.row(row / source.values.rows, row % source.values.rows).data),
        stride_(source.scales.first.stride),
        bytes_(source.scales.first.type == quant::NumberType::E4M3) {}

  int operator[](i64 group) const {
    const u8* const at = data_ + group * stride_;
    return static_cast<int>(bytes_ ? widened_[*at] : quant::load_word(at));
  }

  /// The largest, or 0 unless all are positive and finite.
  [[nodiscard]] float largest(i64 groups) const {
    int lowest = 1;
    int highest = 0;
    for (i64 group = 0; group < groups; ++group) {
      lowest = std::min(lowest, (*this)[group]);
      highest = std::max(highest, (*this)[group]);
    }
    const float value = quant::float_from_magnitude(highest);
    return lowest > 0 && quant::is_finite(value) ? value : 0;
  }

 private:
  static const u32* table() {
    static const std::array<u32, 256> all = [] {
      std::array<u32, 256> bits = {};
      for (int code = 0; code < 256; ++code) {
        const auto byte = static_cast<u8>(code);
        bits[code] = bits_of(quant::StridedRow{&byte, 1, 1, quant::NumberType::E4M3}.number(0));
      }
      return bits;
    }();
    return all.data();
  }

  const u8* data_;
  i64 stride_;
  bool bytes_;
  const u32* widened_ = table();
};

/// `place` is that of the pair's first word in the first chunk.
template <quant::Element kElement>
void store_pair_codes(const u8* even, const u8* odd, bool is_signed, u8* place, i64 chunks,
                      i64 chunk_bytes) {
  constexpr int kBits = traits_of(kElement).bits;
  constexpr int kStepBytes = quant::kStepColumns * kBits / 8;
  for (i64 chunk = 0; chunk < chunks; ++chunk, place += chunk_bytes) {
    TURNOUT_UNROLL
    for (int step = 0; step < quant::kChunkSteps; ++step, even += kStepBytes, odd += kStepBytes) {
      quant::Octet octets[2][kStepBytes / 8];
      std::memcpy(octets[0], even, kStepBytes);
      std::memcpy(octets[1], odd, kStepBytes);
      TURNOUT_UNROLL
      for (int lane = 0; lane < 4; ++lane) {
        u32 words[kBits / 4] = {};
        if constexpr (kBits == 8) {
          const quant::Octet signs = is_signed ? 0x80 * quant::kEachByte : 0;
          for (int i = 0; i < 2; ++i)
            words[i] = quant::interleaved_word(octets[0][i] ^ signs, octets[1][i] ^ signs, lane);
        } else {
          TURNOUT_UNROLL
          for (int reg = 0; reg < 4; ++reg) {
            const u8 byte = octets[reg % 2][0] >> 8 * (reg / 2 * 4 + lane) & 0xffU;
            words[0] |= quant::kPlacedNibbles<kElement>.at[reg][byte];
          }
        }
        std::memcpy(place + word_offset(kElement, quant::FragmentSlot{0, lane, step, 0, 0}), words,
                    sizeof words);
      }
    }
  }
}

void store_e4m3_scales(const E4M3Scales scales, int shift, u8* place, i64 chunks, i64 chunk_bytes) {
  const int offset = (shift << 3) - static_cast<int>(quant::kE5M3Bias);
  for (i64 chunk = 0; chunk < chunks; ++chunk, place += chunk_bytes) {
    TURNOUT_UNROLL
    for (int i = 0; i < 4; ++i)
      place[i / 2 * 4 + i % 2] = static_cast<u8>((scales[chunk * 4 + i] >> 20) + offset);
  }
}

/// Any other scales, and zero points, which share their bytes with the other row's.
template <class Row>
[[gnu::flatten]] void store_other_groups(const Row& own, const quant::Layout layout, int row,
                                         float row_scale, u8* chunk) {
  const quant::Encoding& encoding = layout.encoding;
  const bool shared = encoding.scale == quant::ScaleType::BlockFloat32;
  const bool scales = encoding.scale != quant::ScaleType::None && (!shared || row == 0);
  const bool zeros = encoding.chunk_zeros() > 0;
  if (!scales && !zeros) return;
  const int chunk_bytes = encoding.chunk_bytes();
  for (int index = 0; index < encoding.chunk_groups(); ++index) {
    u8* scale = chunk + encoding.scale_offset(row, index);
    u8* zero = chunk + encoding.zero_offset(row, index);
    for (i64 column = index * kChunkColumns / encoding.chunk_groups(); column < layout.columns;
         column += kChunkColumns, scale += chunk_bytes, zero += chunk_bytes) {
      const quant::Group group = own.group(column);
      const u32 nibble = group.zero_point + traits_of(encoding.element).zero();
      if (zeros) *zero = static_cast<u8>(row % 2 == 0 ? nibble : *zero | nibble << 4);
      if (!scales) continue;
      const u32 bits[4] = {group.scale == 0 ? 0
                                            : store_scale(encoding.scale, group.scale, row_scale)};
      if (encoding.scale_bytes() == 1) quant::store_piece<1>(scale, bits);
      if (encoding.scale_bytes() == 2) quant::store_piece<2>(scale, bits);
      if (encoding.scale_bytes() == 4) quant::store_piece<4>(scale, bits);
      if (shared) quant::store_piece<16>(scale, bits);
    }
  }
}

}  // namespace

i64 BytePacker::source_row(i64 padded, int rows) const {
  const quant::RowSource& source = run_.source;
  const i64 row = padded % layout_.padded_rows();
  const i64 index = padded / layout_.padded_rows() * layout_.rows + row - run_.first;
  const bool own_scales =
      !layout_.has_row_shifts() || (source.scales.first.width == layout_.row_groups() &&
                                    (source.scales.first.type == quant::NumberType::E4M3 ||
                                     source.scales.first.type == quant::NumberType::Float32));
  const bool takes = source.kind == quant::RowSource::Kind::Coded && !run_.zeros && own_scales &&
                     layout_.columns > 0 && layout_.columns % kChunkColumns == 0 &&
                     row + rows <= layout_.rows && index >= 0 && index + rows <= run_.count;
  return takes ? run_.source_first + index : -1;
}

bool BytePacker::survey(i64 padded) const {
  const i64 index = layout_.has_row_shifts() ? source_row(padded, 1) : -1;
  if (index < 0) return false;
  const E2M1Row row(run_.source, layout_, index);
  return !row.is_signed() && quant::is_finite(row.global_scale()) &&
         E4M3Scales(run_.source, index).largest(layout_.row_groups()) > 0;
}

bool BytePacker::store_row_scale(i64 padded, u8* packed) const {
  const i64 index = layout_.has_row_shifts() ? source_row(padded, 1) : -1;
  if (index < 0) return false;
  const E2M1Row row(run_.source, layout_, index);
  const float largest = E4M3Scales(run_.source, index).largest(layout_.row_groups());
  if (largest == 0) return false;
  const int shift = quant::row_shift_for(largest, row.global_scale());
  const float scale = row.global_scale() * quant::e8m0_to_float(127 - shift);
  packed[layout_.row_shift_offset(0, padded)] = static_cast<u8>(shift);
  quant::store_piece<4>(packed + layout_.row_scale_offset(0, padded), &scale);
  return true;
}

template <quant::Element kElement>
bool BytePacker::pack_pair_of(i64 first, i64 padded, u8* packed) const {
  using Row = quant::CodedRow<kElement>;
  const Row rows[] = {{run_.source, layout_, first}, {run_.source, layout_, first + 1}};
  if (rows[0].bytes(0) == nullptr) return false;
  // Any other scale changes its codes.
  for (int own = 0; own < 2; ++own) {
    if (layout_.has_row_shifts() &&
        E4M3Scales(run_.source, first + own).largest(layout_.row_groups()) == 0)
      return false;
  }
  const quant::Encoding& encoding = layout_.encoding;
  u8* const panel = packed + layout_.chunk_offset(0, padded / quant::kPanelRows, 0);
  const auto even = static_cast<int>(padded % quant::kPanelRows);
  store_pair_codes<kElement>(rows[0].bytes(0), rows[1].bytes(0), rows[0].is_signed(),
                             panel + word_offset(kElement, quant::fragment_slot(even, 0)),
                             layout_.chunks(), encoding.chunk_bytes());
  for (int own = 0; own < 2; ++own) {
    if (layout_.has_row_shifts()) {
      store_e4m3_scales(
          E4M3Scales(run_.source, first + own), packed[layout_.row_shift_offset(0, padded + own)],
          panel + encoding.scale_offset(even + own, 0), layout_.chunks(), encoding.chunk_bytes());
    } else {
      const u32 row_scale = quant::load_word(packed + layout_.row_scale_offset(0, padded + own));
      store_other_groups(rows[own], layout_, even + own, float_from(row_scale), panel);
    }
  }
  return true;
}

bool BytePacker::pack_pair(i64 padded, u8* packed) const {
  const i64 first = source_row(padded, 2);
  return first >= 0 &&
         quant::with_element(layout_.encoding.element, [&]<quant::Element kElement>() {
           constexpr quant::ElementTraits kTraits = traits_of(kElement);
           if constexpr (kTraits.is_quantized() && !kTraits.is_unsigned) {
             return pack_pair_of<kElement>(first, padded, packed);
           } else {
             return false;
           }
         });
}

}  // namespace turnout::cpu
