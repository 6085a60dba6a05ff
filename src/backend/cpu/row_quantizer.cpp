#include "backend/cpu/row_quantizer.hpp"

#include <algorithm>

#include "backend/cpu/backend.hpp"

namespace turnout::cpu {
namespace {

using quant::kStepColumns;

struct RowWork {
  quant::StridedRow given;
  const quant::RowSource& source;
  int group_size;
  float global_scale;
  float* values;  ///< Room for the row.
  u8* codes;
  float* scales;
};

quant::StridedRows whole_rows(const void* data, quant::NumberType type, i64 rows, i64 width,
                              i64 bytes) {
  return {{static_cast<const u8*>(data), bytes, width, type, true}, rows, width * bytes};
}

/// `kScale` is None for any float type.
template <quant::Element kElement, quant::ScaleType kScale>
[[gnu::flatten]] inline void quantize_row(const RowWork& work) {
  constexpr int kBits = traits_of(kElement).bits;
  constexpr bool kIsFree = kScale == quant::ScaleType::None;
  // Copies, which no store can change.
  const auto [given, original, group_size, global_scale, values, codes, scales] = work;
  const i64 columns = given.width;
  for (i64 column = 0; column < columns; column += kStepColumns) {
    const quant::Step<float> step = given.numbers(column);
    quant::store_piece<sizeof step>(values + column, &step);
  }

  quant::Layout layout = {{kElement, kScale}};
  layout.group_size = kIsFree ? group_size : (kScale == quant::ScaleType::E4M3 ? 16 : 32);
  quant::RowSource source = {
      .kind = quant::RowSource::Kind::Dense,
      .values = whole_rows(values, quant::NumberType::Float32, 1, columns, 4),
      .global_scale = kScale == quant::ScaleType::E4M3 ? global_scale : 1,
      .rounding = kIsFree ? original.rounding : kScale,
      .searches = original.searches,
      .importance = original.importance};
  source.values.first.whole_steps = true;
  const quant::DenseRow<kElement> row(source, layout, 0);
  const i64 groups = columns / layout.group_size;
  for (i64 group = 0; group < groups; ++group)
    scales[group] = row.group_from(group * layout.group_size).scale;

  for (i64 group = 0, column = 0; group < groups; ++group) {
    const quant::Group own = {scales[group]};
    for (; column < (group + 1) * layout.group_size; column += kStepColumns) {
      const quant::Step<u32> step = row.codes(column, own);
      u8 bytes[kStepColumns * kBits / 8];
      TURNOUT_UNROLL_ON_GPU
      for (std::size_t i = 0; i < sizeof bytes; ++i)
        bytes[i] =
            static_cast<u8>(kBits == 8 ? step.at[i] : step.at[2 * i] | step.at[2 * i + 1] << 4);
      quant::store_piece<sizeof bytes>(codes + column / 8 * kBits, bytes);
    }
  }
}

#ifdef __x86_64__
/// Each result is that of the portable code. Wider vectors are slower, as GCC copies a step 16
/// bytes at a time, and a load that spans two stores stalls.
template <quant::Element kElement, quant::ScaleType kScale>
[[gnu::target("sse4.2"), gnu::flatten]] void quantize_row_with_sse4(const RowWork& work) {
  quantize_row<kElement, kScale>(work);
}
#endif

using QuantizeRow = void (*)(const RowWork&);

template <quant::Element kElement, quant::ScaleType kScale = quant::ScaleType::None>
QuantizeRow for_this_processor() {
#ifdef __x86_64__
  if (chosen_path().name != "portable") return quantize_row_with_sse4<kElement, kScale>;
#endif
  return quantize_row<kElement, kScale>;
}

/// Null if it has none.
QuantizeRow quantizer_for(const quant::Encoding& encoding) {
  using enum quant::Element;
  constexpr auto kPowers = quant::ScaleType::E8M0;
  if (encoding.element == Int4) return for_this_processor<Int4>();
  if (encoding.element == Int8) return for_this_processor<Int8>();
  if (encoding.element == E4M3 && encoding.scale == kPowers)
    return for_this_processor<E4M3, kPowers>();
  if (encoding.element != E2M1) return nullptr;
  return encoding.scale == kPowers ? for_this_processor<E2M1, kPowers>()
                                   : for_this_processor<E2M1, quant::ScaleType::E4M3>();
}

}  // namespace

bool RowQuantizer::applies() const {
  return source_.kind == quant::RowSource::Kind::Dense && layout_.group_size > 0 &&
         layout_.columns > 0 && layout_.encoding.offset == quant::Offset::None &&
         quantizer_for(layout_.encoding) != nullptr;
}

quant::RowSource RowQuantizer::quantize(i64 first, i64 count) {
  const i64 width = layout_.columns * layout_.encoding.code_bits() / 8;
  const i64 groups = layout_.row_groups();
  values_.resize(layout_.columns);
  codes_.resize(count * width);
  scales_.resize(count * groups);
  global_scales_.resize(count);
  const QuantizeRow quantize_one = quantizer_for(layout_.encoding);
  for (i64 index = 0; index < count; ++index) {
    const quant::DenseRow<quant::Element::E2M1> row(source_, layout_, first + index);
    global_scales_[index] = row.global_scale();
    quantize_one({row.values(), source_, layout_.group_size, row.divisor(), values_.data(),
                  &codes_[index * width], &scales_[index * groups]});
  }
  constexpr auto kFloat = quant::NumberType::Float32;
  return {.kind = quant::RowSource::Kind::Coded,
          .values = whole_rows(codes_.data(), quant::NumberType::UInt8, count, width, 1),
          .scales = whole_rows(scales_.data(), kFloat, count, groups, 4),
          .global_scales = whole_rows(global_scales_.data(), kFloat, count, 1, 4)};
}

}  // namespace turnout::cpu
