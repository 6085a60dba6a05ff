#include "backend/cpu/word_packer.hpp"

#include <algorithm>
#include <array>
#include <cstring>
#include <span>
#include <type_traits>

namespace turnout::cpu {
namespace {

using quant::NumberType;
using quant::Offset;
using quant::ScaleType;

/// Chunks that are packed at once, one in each element of a vector.
constexpr int kChunksAtOnce = 4;
using NarrowOctets = u32 __attribute__((vector_size(4 * kChunksAtOnce)));
using WideOctets = u64 __attribute__((vector_size(8 * kChunksAtOnce)));

/// A span of a pair of rows is eight octets. Its eight streams are their transpose.
template <int kBits>
class SpanTransposer {
 public:
  using Vector = std::conditional_t<kBits <= 4, NarrowOctets, WideOctets>;
  using Chunks = std::array<i64, kChunksAtOnce>;

  SpanTransposer(const u8* even, const u8* odd, const Chunks& chunks, int span) {
    TURNOUT_UNROLL
    for (int reg = 0; reg < 8; ++reg) {
      // No load passes the end of its span.
      const int first = reg / 2 * kBits;
      const int start = std::min<int>(first, kSpanBytes - sizeof(Scalar));
      const auto load = [&](int at) {
        Scalar bits = 0;
        std::memcpy(&bits,
                    (reg % 2 == 0 ? even : odd) + (2 * chunks[at] + span) * kSpanBytes + start,
                    sizeof bits);
        return bits;
      };
      streams_[reg] = Vector{load(0), load(1), load(2), load(3)} >> 8 * (first - start);
    }
    swap_codes<4>();
    swap_codes<2>();
    swap_codes<1>();
  }

  /// The `count` bits from `first` on of a lane's two streams, in the two halves of its word.
  [[nodiscard]] NarrowOctets halves(int lane, int first, int count) const {
    const Scalar mask = (Scalar{1} << count) - 1;
    return __builtin_convertvector(
        (streams_[2 * lane] >> first & mask) | (streams_[2 * lane + 1] >> first & mask) << 16,
        NarrowOctets);
  }

 private:
  using Scalar = std::conditional_t<kBits <= 4, u32, u64>;
  static constexpr int kSpanBytes = quant::kSpanColumns * kBits / 8;

  template <int kDistance>
  void swap_codes() {
    Scalar mask = 0;
    TURNOUT_UNROLL
    for (int code = 0; code < 8; ++code) {
      if ((code & kDistance) == 0) mask |= ((Scalar{1} << kBits) - 1) << code * kBits;
    }
    TURNOUT_UNROLL
    for (int low = 0; low < 8; ++low) {
      if ((low & kDistance) != 0) continue;
      const Vector change = (streams_[low] >> kDistance * kBits ^ streams_[low + kDistance]) & mask;
      streams_[low] ^= change << kDistance * kBits;
      streams_[low + kDistance] ^= change;
    }
  }

  Vector streams_[8];
};

/// `tile` is the pair's in the first chunk.
template <int kBits>
TURNOUT_FLATTEN void store_codes_of_pair(const u8* even, const u8* odd, u8* tile, int first_lane,
                                         i64 chunks, i64 chunk_bytes) {
  using Span = SpanTransposer<kBits>;
  for (i64 first = 0; first < chunks; first += kChunksAtOnce) {
    typename Span::Chunks own;
    for (int at = 0; at < kChunksAtOnce; ++at) own[at] = std::min(first + at, chunks - 1);
    const Span spans[] = {{even, odd, own, 0}, {even, odd, own, 1}};
    constexpr int kWholeWords = kBits / 2;
    TURNOUT_UNROLL
    for (int lane = 0; lane < 4; ++lane) {
      TURNOUT_UNROLL
      for (int word = 0; word < kBits; ++word) {
        const NarrowOctets words =
            word < 2 * kWholeWords
                ? spans[word / kWholeWords].halves(lane, word % kWholeWords * 16, 16)
                : spans[0].halves(lane, kWholeWords * 16, 8) |
                      spans[1].halves(lane, kWholeWords * 16, 8) << 8;
        u8* const place = tile + quant::stream_word_offset(kBits, first_lane + lane, word);
        TURNOUT_UNROLL
        for (int at = 0; at < kChunksAtOnce; ++at) {
          const u32 value = words[at];
          std::memcpy(place + own[at] * chunk_bytes, &value, sizeof value);
        }
      }
    }
  }
}

/// With its type as a constant, each number takes a few instructions.
TURNOUT_FLATTEN void read_numbers(const quant::StridedRow& row, std::span<float> numbers) {
  const auto read_as = [&](NumberType type) {
    const quant::StridedRow own = {row.data, row.stride, row.width, type};
    for (i64 at = 0; at < std::ssize(numbers); ++at) numbers[at] = own.number(at);
  };
  if (row.type == NumberType::BFloat16) return read_as(NumberType::BFloat16);
  if (row.type == NumberType::Float16) return read_as(NumberType::Float16);
  if (row.type == NumberType::UInt8) return read_as(NumberType::UInt8);
  read_as(row.type);
}

quant::Group group_with(Offset offset, float scale, float value) {
  return offset == Offset::Bias ? quant::Group{scale, 0, value}
                                : quant::Group{scale, static_cast<int>(value)};
}

/// `place` is that of the row's first scale in the first chunk.
template <ScaleType kType>
TURNOUT_FLATTEN void store_groups_of_row(const quant::Layout layout, std::span<const float> scales,
                                         const float* offsets, float row_scale, u8* place) {
  constexpr int kBytes = bytes_of(kType);
  const quant::Encoding& encoding = layout.encoding;
  const i64 chunk_bytes = encoding.chunk_bytes();
  const int to_offset = encoding.row_pair_scale_bytes() / 2;
  const int to_second = encoding.scale_offset(0, 1) - encoding.scale_offset(0, 0);
  const int copies = std::max(layout.group_size / quant::kChunkColumns, 1);
  for (i64 at = 0; at < std::ssize(scales); ++at) {
    const quant::Group group = group_with(encoding.offset, scales[at], offsets[at]);
    const u32 scale = group.scale == 0 ? 0 : store_scale(kType, group.scale, row_scale);
    const u32 offset = store_offset(kType, encoding.offset, group, row_scale);
    u8* own = encoding.chunk_scales == 2 ? place + at / 2 * chunk_bytes + at % 2 * to_second
                                         : place + at * copies * chunk_bytes;
    for (int copy = 0; copy < copies; ++copy, own += chunk_bytes) {
      std::memcpy(own, &scale, kBytes);
      std::memcpy(own + to_offset, &offset, kBytes);
    }
  }
}

template <ScaleType kType>
TURNOUT_FLATTEN bool holds_groups(Offset offset, std::span<const float> scales,
                                  const float* offsets, float row_scale) {
  for (i64 at = 0; at < std::ssize(scales); ++at) {
    if (!quant::holds_group(kType, group_with(offset, scales[at], offsets[at]), row_scale))
      return false;
  }
  return true;
}

}  // namespace

i64 WordPacker::index_of(i64 padded) const {
  const i64 rows = layout_.padded_rows();
  return padded / rows * layout_.rows + padded % rows - run_.first;
}

bool WordPacker::takes(i64 padded, int rows) const {
  const quant::RowSource& source = run_.source;
  if (source.kind != quant::RowSource::Kind::Coded || run_.zeros ||
      source.values.first.type != NumberType::Words || !source.values.first.in_pieces ||
      layout_.columns % quant::kChunkColumns != 0 ||
      source.scales.first.width != layout_.row_groups()) {
    return false;
  }
  const i64 index = index_of(padded);
  return padded % layout_.padded_rows() + rows <= layout_.rows && index >= 0 &&
         index + rows <= run_.count;
}

quant::StridedRow WordPacker::row_of(const quant::StridedRows& rows, i64 padded) const {
  const i64 row = run_.source_first + index_of(padded);
  return rows.row(row / rows.rows, row % rows.rows);
}

float WordPacker::read_groups(i64 padded) {
  scales_.resize(layout_.row_groups());
  offsets_.resize(layout_.row_groups());
  read_numbers(row_of(run_.source.scales, padded), scales_);
  read_numbers(row_of(run_.source.offsets, padded), offsets_);
  const bool biased = layout_.encoding.offset == Offset::Bias;
  int largest = 0;
  for (std::size_t at = 0; at < scales_.size(); ++at)
    largest =
        quant::max_magnitude(largest, quant::reach_of({scales_[at], 0, biased ? offsets_[at] : 0}));
  return quant::float_from_magnitude(largest);
}

void WordPacker::survey(i64 padded, quant::Findings& found) {
  const quant::Encoding& encoding = layout_.encoding;
  const float largest = read_groups(padded);
  const float top = traits_of(encoding.element).largest;
  if (!quant::is_finite(largest) ||
      (encoding.offset == Offset::ZeroPoint &&
       std::ranges::any_of(offsets_, [&](float zero) { return zero > top; }))) {
    found.bad_value = 1;
    return;
  }
  const float row_scale = row_scale_for(encoding.element, ScaleType::Float32, largest);
  if (found.wider_than_bfloat16 == 0 &&
      !holds_groups<ScaleType::BFloat16>(encoding.offset, scales_, offsets_.data(), row_scale))
    found.wider_than_bfloat16 = 1;
  if (found.wider_than_float16 == 0 &&
      !holds_groups<ScaleType::Float16>(encoding.offset, scales_, offsets_.data(), row_scale))
    found.wider_than_float16 = 1;
}

void WordPacker::pack_pair(i64 padded, u8* packed) {
  const quant::Encoding& encoding = layout_.encoding;
  u8* const panel = packed + layout_.chunk_offset(0, padded / quant::kPanelRows, 0);
  const auto row = static_cast<int>(padded % quant::kPanelRows);
  const auto store_groups =
      encoding.scale == ScaleType::BFloat16
          ? store_groups_of_row<ScaleType::BFloat16>
          : (encoding.scale == ScaleType::Float16 ? store_groups_of_row<ScaleType::Float16>
                                                  : store_groups_of_row<ScaleType::Float32>);
  for (int own = 0; own < 2; ++own) {
    const float row_scale =
        row_scale_for(encoding.element, encoding.scale, read_groups(padded + own));
    std::memcpy(packed + layout_.row_scale_offset(0, padded + own), &row_scale, sizeof row_scale);
    store_groups(layout_, scales_, offsets_.data(), row_scale,
                 panel + encoding.scale_offset(row + own, 0));
  }
  const quant::FragmentSlot slot = quant::fragment_slot(row, 0);
  quant::with_width(encoding.element, [&]<int kBits>() {
    store_codes_of_pair<kBits>(row_of(run_.source.values, padded).data,
                               row_of(run_.source.values, padded + 1).data,
                               panel + i64{slot.tile} * encoding.tile_code_bytes(), slot.lane,
                               layout_.chunks(), encoding.chunk_bytes());
  });
}

}  // namespace turnout::cpu
