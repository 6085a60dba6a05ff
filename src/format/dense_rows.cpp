#include "format/dense_rows.hpp"

#include <algorithm>
#include <array>
#include <memory>

#include "base/float_bits.hpp"
#include "base/unaligned.hpp"
#include "format/scaling.hpp"

namespace turnout::format {
namespace {

/// One for each matrix.
std::vector<float> global_scales(std::span<const float> maxima, i64 matrix_rows) {
  std::vector<float> scales;
  for (; !maxima.empty(); maxima = maxima.subspan(matrix_rows)) {
    scales.push_back(nvfp4_global_scale(largest_magnitude(maxima.first(matrix_rows))));
  }
  return scales;
}

float row_scale(const Encoding& encoding, float largest, float global_scale) {
  if (encoding.code == CodeType::E2M1) return global_scale;
  if (encoding.code == CodeType::Float16) return 1;
  if (encoding.code == CodeType::BFloat16)
    return bf16_row_scale(bf16_to_float(float_to_bf16(largest)));
  return encoding.scale == ScaleType::None ? w8_scale(largest) : int8_row_scale(w8_scale(largest));
}

void encode_e2m1(std::span<const float> values, PlainRow& plain) {
  u8* pairs = plain.codes.data();
  u8* scale = plain.e4m3_scales.data();
  for (; !values.empty(); values = values.subspan(kNvfp4Group), ++scale) {
    *scale = nvfp4_scale(largest_magnitude(values.first(kNvfp4Group)), plain.global_scale);
    const float unit = e4m3_to_float(*scale) * plain.global_scale;
    std::array<u32, kNvfp4Group> codes{};
    if (unit != 0) {
      for (std::size_t i = 0; i < codes.size(); ++i) codes[i] = nvfp4_code(values[i], unit);
    }
    for (std::size_t i = 0; i < codes.size(); i += 2)
      *pairs++ = static_cast<u8>(codes[i] | codes[i + 1] << 4);
  }
}

void encode_int8(std::span<const float> values, const Layout& layout, PlainRow& plain) {
  const i64 group = layout.group_size == 0 ? layout.columns : layout.group_size;
  u8* __restrict codes = plain.codes.data();
  for (float& stored : std::span(plain.scales).first(scales_per_row(layout))) {
    stored = w8_scale(largest_magnitude(values.first(group)));
    const float scale = stored == 0 ? 1 : stored;
    for (const float value : values.first(group)) *codes++ = static_cast<u8>(w8_code(value, scale));
    values = values.subspan(group);
  }
}

template <u16 (*kRound)(float)>
void encode_16_bits(std::span<const float> values, u8* __restrict codes) {
  for (std::size_t i = 0; i < values.size(); ++i) store(codes + i * sizeof(u16), kRound(values[i]));
}

}  // namespace

std::vector<float> row_maxima(const TensorRows& dense, CodeType code) {
  std::vector<float> maxima(dense.count());
  for_each_block(dense.count(), [&](i64 begin, i64 end) {
    std::vector<float> values(dense.width());
    for (i64 row = begin; row < end; ++row) {
      dense.read_floats(row, code, values.data());
      maxima[row] = largest_magnitude(values);
    }
  });
  return maxima;
}

bool can_encode(float value, CodeType code) {
  if (code == CodeType::Int8) return is_finite(w8_scale(value));
  if (code == CodeType::BFloat16) return is_finite(bf16_to_float(float_to_bf16(value)));
  if (code == CodeType::Float16) return is_finite(fp16_to_float(float_to_fp16(value)));
  return is_finite(value);
}

std::vector<float> row_scales(std::span<const float> maxima, const Layout& layout) {
  std::vector<float> scales(layout.experts * layout.padded_rows(),
                            row_scale(layout.encoding, 0, 0));
  float* matrix = scales.data();
  for (const float global_scale : global_scales(maxima, layout.rows)) {
    std::ranges::transform(maxima.first(layout.rows), matrix, [&](float largest) {
      return row_scale(layout.encoding, largest, global_scale);
    });
    maxima = maxima.subspan(layout.rows);
    matrix += layout.padded_rows();
  }
  return scales;
}

DenseRows::DenseRows(const TensorRows& dense, std::span<const float> maxima, const Layout& layout)
    : dense_(dense), layout_(layout), global_scales_(global_scales(maxima, dense.matrix_rows())) {}

void DenseRows::read(i64 row, PlainRow& plain) const {
  const auto buffer = std::make_unique_for_overwrite<float[]>(dense_.width());
  dense_.read_floats(row, layout_.encoding.code, buffer.get());
  const std::span<const float> values(buffer.get(), dense_.width());
  switch (layout_.encoding.code) {
    case CodeType::E2M1:
      plain.global_scale = global_scales_[row / dense_.matrix_rows()];
      return encode_e2m1(values, plain);
    case CodeType::Int8:
      return encode_int8(values, layout_, plain);
    case CodeType::BFloat16:
      return encode_16_bits<float_to_bf16>(values, plain.codes.data());
    case CodeType::Float16:
      return encode_16_bits<float_to_fp16>(values, plain.codes.data());
  }
}

}  // namespace turnout::format
