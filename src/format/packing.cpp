#include "format/packing.hpp"

#include <algorithm>
#include <array>
#include <span>

#include "base/float_bits.hpp"
#include "base/unaligned.hpp"
#include "format/nvfp4_bits.hpp"
#include "format/scaling.hpp"
#include "format/tensor_rows.hpp"

namespace turnout::format {
namespace {

/// A row's share of each chunk of its panel.
template <class Byte>
struct RowChunks {
  RowChunks(Byte* packed, const Layout& layout, i64 expert, i64 matrix_row)
      : encoding(layout.encoding),
        count(layout.chunks()),
        row(static_cast<int>(matrix_row % kPanelRows)),
        first(packed + layout.chunk_offset(expert, matrix_row / kPanelRows, 0)),
        chunk_bytes(encoding.chunk_bytes()),
        code_start(code_offset(encoding, fragment_slot(row, 0))) {}

  /// Adding `column_offset` to this finds a code.
  [[nodiscard]] Byte* codes(i64 chunk) const { return first + chunk * chunk_bytes + code_start; }
  [[nodiscard]] Byte* scale(i64 chunk, int index) const {
    return first + chunk * chunk_bytes + encoding.scale_offset(row, index);
  }

  Encoding encoding;
  i64 count;
  int row;
  Byte* first;
  i64 chunk_bytes;
  int code_start;
};

// The loops over a chunk's columns are unrolled, so that this is a constant.
constexpr int column_offset(CodeType code, int column) {
  return code_offset({.code = code}, fragment_slot(0, column));
}

/// For each register, the bits that a byte of two codes sets in its word.
constexpr auto kPlacedPairs = [] {
  std::array<std::array<u32, 256>, 4> placed{};
  for (int reg = 0; reg < 4; ++reg) {
    for (u32 pair = 0; pair < 256; ++pair) {
      placed[reg][pair] = place_e2m1(pair % 16, reg, 0) | place_e2m1(pair / 16, reg, 1);
    }
  }
  return placed;
}();

constexpr int kHalfStep = kStepColumns / 2;
static_assert(kNvfp4Group == kStepColumns);

// A byte of `pairs` holds columns c and c + 1, and shares its word with c + 8 and c + 9.
void pack_e2m1_step(u64 pairs, int row, u8* words) {
  const auto& left = kPlacedPairs[fragment_slot(row, 0).reg];
  const auto& right = kPlacedPairs[fragment_slot(row, kHalfStep).reg];
  for (int column = 0; column < kHalfStep; column += 2, pairs >>= 8) {
    u8* word = words + column_offset(CodeType::E2M1, column);
    store(word, load<u32>(word) | left[pairs & 0xffU] | right[pairs >> 32 & 0xffU]);
  }
}

void pack_e2m1(const PlainRow& plain, RowChunks<u8> chunks) {
  const u8* codes = plain.codes.data();
  const u8* scales = plain.e4m3_scales.data();
  for (i64 chunk = 0; chunk < chunks.count; ++chunk) {
#pragma GCC unroll 4
    for (int step = 0; step < kChunkSteps; ++step, codes += sizeof(u64), ++scales) {
      const u8 stored = e4m3_to_e5m3(*scales);
      if (stored == 0) continue;
      const u64 signs = *scales >= 0x80 ? 0x8888888888888888U : 0;
      pack_e2m1_step(load<u64>(codes) ^ signs, chunks.row,
                     chunks.codes(chunk) + column_offset(CodeType::E2M1, step * kStepColumns));
      *chunks.scale(chunk, step) = stored;
    }
  }
}

template <int kRowParity>
void unpack_e2m1(RowChunks<const u8> chunks, PlainRow& plain) {
  u8* codes = plain.codes.data();
  u8* scales = plain.e4m3_scales.data();
  for (i64 chunk = 0; chunk < chunks.count; ++chunk) {
#pragma GCC unroll 32
    for (int column = 0; column < kChunkColumns; column += 2) {
      const auto word = load<u32>(chunks.codes(chunk) + column_offset(CodeType::E2M1, column));
      const int reg = fragment_slot(kRowParity, column).reg;
      *codes++ = static_cast<u8>(e2m1_code(word, reg, 0) | e2m1_code(word, reg, 1) << 4);
    }
    for (int step = 0; step < kChunkSteps; ++step)
      *scales++ = e5m3_to_e4m3(*chunks.scale(chunk, step));
  }
}

template <CodeType kCode, class Code, class Convert>
void pack_codes(const PlainRow& plain, RowChunks<u8> chunks, Convert convert) {
  const u8* codes = plain.codes.data();
  for (i64 chunk = 0; chunk < chunks.count; ++chunk) {
    std::array<Code, kChunkColumns> stored;
    for (Code& code : stored) {
      code = convert(load<Code>(codes));
      codes += sizeof(Code);
    }
#pragma GCC unroll 64
    for (int column = 0; column < kChunkColumns; ++column) {
      store(chunks.codes(chunk) + column_offset(kCode, column), stored[column]);
    }
  }
}

template <CodeType kCode, class Code, class Convert>
void unpack_codes(RowChunks<const u8> chunks, PlainRow& plain, Convert convert) {
  u8* codes = plain.codes.data();
  for (i64 chunk = 0; chunk < chunks.count; ++chunk) {
    std::array<Code, kChunkColumns> stored;
#pragma GCC unroll 64
    for (int column = 0; column < kChunkColumns; ++column) {
      stored[column] = load<Code>(chunks.codes(chunk) + column_offset(kCode, column));
    }
    for (const Code code : stored) {
      store<Code>(codes, convert(code));
      codes += sizeof(Code);
    }
  }
}

constexpr auto kToggleOffset = [](u8 code) { return static_cast<u8>(code ^ kInt8Offset); };
constexpr auto kUnchanged = [](u16 value) { return value; };

/// Calls `visit(address, group)` for each scale that a row stores.
template <class Byte, class Visit>
void for_each_scale(RowChunks<Byte> chunks, int group_size, Visit visit) {
  const int per_chunk = chunks.encoding.chunk_scales;
  const int shift = group_size > kChunkColumns ? 1 : 0;  // Two chunks share a group of 128.
  for (i64 chunk = 0; chunk < chunks.count; ++chunk) {
    for (int index = 0; index < per_chunk; ++index) {
      visit(chunks.scale(chunk, index),
            static_cast<std::size_t>(chunk * per_chunk + index) >> shift);
    }
  }
}

// These return the row scale.

float pack_int8(const PlainRow& plain, RowChunks<u8> chunks, int group_size) {
  pack_codes<CodeType::Int8, u8>(plain, chunks, kToggleOffset);
  const ScaleType type = chunks.encoding.scale;
  if (type == ScaleType::None) return plain.scales[0];
  const float row_scale = int8_row_scale(largest_magnitude(plain.scales));
  for_each_scale(chunks, group_size, [&](u8* address, std::size_t group) {
    const float scale = plain.scales[group] / row_scale;
    if (type == ScaleType::Float32) return store(address, scale);
    store(address, type == ScaleType::BFloat16 ? float_to_bf16(scale) : float_to_fp16(scale));
  });
  return row_scale;
}

float pack_bf16(const PlainRow& plain, RowChunks<u8> chunks) {
  short largest = 0;
  for (std::size_t at = 0; at < plain.codes.size(); at += sizeof(u16)) {
    largest = std::max(largest, static_cast<short>(load<u16>(&plain.codes[at]) & 0x7fffU));
  }
  const float row_scale = bf16_row_scale(bf16_to_float(static_cast<u16>(largest)));
  pack_codes<CodeType::BFloat16, u16>(
      plain, chunks, [inverse = 1 / row_scale](u16 value) { return scale_bf16(value, inverse); });
  return row_scale;
}

float pack_chunks(const PlainRow& plain, RowChunks<u8> chunks, int group_size) {
  const CodeType code = chunks.encoding.code;
  if (code == CodeType::Int8) return pack_int8(plain, chunks, group_size);
  if (code == CodeType::BFloat16) return pack_bf16(plain, chunks);
  if (code == CodeType::Float16) {
    pack_codes<CodeType::Float16, u16>(plain, chunks, kUnchanged);
    return 1;
  }
  pack_e2m1(plain, chunks);
  return plain.global_scale;
}

void unpack_int8(RowChunks<const u8> chunks, int group_size, float row_scale, PlainRow& plain) {
  unpack_codes<CodeType::Int8, u8>(chunks, plain, kToggleOffset);
  const ScaleType type = chunks.encoding.scale;
  if (type == ScaleType::None) plain.scales[0] = row_scale;
  for_each_scale(chunks, group_size, [&](const u8* address, std::size_t group) {
    const u32 bits = type == ScaleType::Float32 ? load<u32>(address) : load<u16>(address);
    plain.scales[group] = stored_scale(type, bits) * row_scale;
  });
}

void decode_e2m1(const PlainRow& plain, i64 columns, float* out) {
  const u8* pairs = plain.codes.data();
  for (const u8 e4m3 : std::span(plain.e4m3_scales).first(columns / kNvfp4Group)) {
    const float scale = e4m3_to_float(e4m3);
    std::array<float, 16> values;
    for (u32 code = 0; code < 16; ++code)
      values[code] = e2m1_to_float(code) * scale * plain.global_scale;
    for (int column = 0; column < kNvfp4Group; column += 2, ++pairs) {
      *out++ = values[*pairs % 16];
      *out++ = values[*pairs / 16];
    }
  }
}

void decode_int8(const PlainRow& plain, const Layout& layout, float* out) {
  const i64 group = layout.group_size == 0 ? layout.columns : layout.group_size;
  const u8* codes = plain.codes.data();
  for (const float scale : std::span(plain.scales).first(scales_per_row(layout))) {
    for (i64 i = 0; i < group; ++i) *out++ = static_cast<float>(load<signed char>(codes++)) * scale;
  }
}

}  // namespace

i64 scales_per_row(const Layout& layout) {
  if (layout.group_size > 0) return layout.columns / layout.group_size;
  return layout.encoding.code == CodeType::Int8 ? 1 : 0;
}

PlainRow::PlainRow(const Layout& layout) {
  Layout padded = layout;
  padded.columns = layout.chunks() * kChunkColumns;
  codes.resize(padded.columns * layout.encoding.code_bits() / 8);
  if (layout.encoding.code == CodeType::E2M1) e4m3_scales.resize(scales_per_row(padded));
  if (layout.encoding.code == CodeType::Int8) scales.resize(scales_per_row(padded));
}

void pack_row(const PlainRow& plain, const Layout& layout, i64 expert, i64 row, u8* packed) {
  const float row_scale = pack_chunks(plain, {packed, layout, expert, row}, layout.group_size);
  store(packed + layout.row_scale_offset(expert, row), row_scale);
}

void unpack_row(const PackedWeight& weight, i64 expert, i64 row, PlainRow& plain) {
  const RowChunks<const u8> chunks(weight.data, weight.layout, expert, row);
  const auto row_scale = load<float>(weight.data + weight.layout.row_scale_offset(expert, row));
  switch (chunks.encoding.code) {
    case CodeType::E2M1:
      plain.global_scale = row_scale;
      return row % 2 == 0 ? unpack_e2m1<0>(chunks, plain) : unpack_e2m1<1>(chunks, plain);
    case CodeType::Int8:
      return unpack_int8(chunks, weight.layout.group_size, row_scale, plain);
    case CodeType::BFloat16:
      return unpack_codes<CodeType::BFloat16, u16>(
          chunks, plain, [row_scale](u16 value) { return scale_bf16(value, row_scale); });
    case CodeType::Float16:
      return unpack_codes<CodeType::Float16, u16>(chunks, plain, kUnchanged);
  }
}

void decode_row(const PlainRow& plain, const Layout& layout, float* out) {
  const CodeType code = layout.encoding.code;
  if (code == CodeType::E2M1) return decode_e2m1(plain, layout.columns, out);
  if (code == CodeType::Int8) return decode_int8(plain, layout, out);
  const DType dtype = code == CodeType::BFloat16 ? DType::BFloat16 : DType::Float16;
  TensorRows(Tensor(plain.codes.data(), dtype, {1, layout.columns})).read_floats(0, code, out);
}

}  // namespace turnout::format
