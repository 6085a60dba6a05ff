#include "backend/cpu/lookup.hpp"

#include <algorithm>

#include "base/parallel.hpp"

namespace turnout::cpu {
namespace {

struct StepRounding {
  static quant::Step<u16> to_bfloat16(const quant::Step<float>& values) {
    quant::Step<u16> halves;
    std::ranges::transform(values.at, halves.at, [](float value) { return float_to_bf16(value); });
    return halves;
  }
  static quant::Step<u16> to_float16(const quant::Step<float>& values) {
    quant::Step<u16> halves;
    std::ranges::transform(values.at, halves.at, [](float value) { return float_to_fp16(value); });
    return halves;
  }
};

/// Writes the first `chunks` of the rows `token` and `token + 1`, which are a pair.
void decode_chunks(const Kernel& kernel, const backend::Lookup& lookup, i64 token, i64 chunks) {
  const quant::Layout& layout = lookup.table.layout;
  const i64 padded = layout.padded_index(token);
  const bool bfloat16 = lookup.out_type == backend::Lookup::Out::BFloat16;
  PairDecoding decoding = {
      .first_chunk =
          lookup.table.data + layout.chunk_offset(0, padded / quant::kPanelRows,
                                                  lookup.first_column / quant::kChunkColumns),
      .chunks = chunks,
      .pair = static_cast<int>(padded % quant::kPanelRows / 2),
      .bfloat16 = bfloat16};
  for (int row = 0; row < 2; ++row) {
    decoding.row_scales[row] =
        float_from(quant::load_word(lookup.table.data + layout.row_scale_offset(0, padded + row)));
    decoding.rows[row] = static_cast<std::byte*>(lookup.out) +
                         (token + row) * lookup.out_stride * (bfloat16 ? 2 : 4);
  }
  kernel.decode(decoding);
}

}  // namespace

void look_up(KernelSource kernels, const backend::Lookup& lookup) {
  const quant::Layout& layout = lookup.table.layout;
  const Kernel kernel = kernels(layout.encoding, DType::Float32);
  // The GEMM's vector decoders take whole chunks of pairs of rows. The rest goes step by step.
  const bool in_pairs = kernel.decode != nullptr && lookup.ids == nullptr && layout.rows % 2 == 0 &&
                        lookup.first_column % quant::kChunkColumns == 0 &&
                        lookup.out_type != backend::Lookup::Out::Float16;
  const i64 chunks = in_pairs ? lookup.columns / quant::kChunkColumns : 0;
  for_each_block(lookup.tokens, quant::kTileRows, [&](i64 begin, i64 end) {
    for (i64 token = begin; chunks > 0 && token < end; token += 2)
      decode_chunks(kernel, lookup, token, chunks);
    // A copy, which no store can alias.
    const backend::Lookup own = lookup;
    quant::with_element(layout.encoding.element, [&]<quant::Element kElement>() {
      for (i64 token = begin; token < end; ++token) {
        backend::look_up_steps<kElement, StepRounding>(
            own, own.table.layout, token, static_cast<int>(chunks) * quant::kChunkSteps, 1);
      }
    });
  });
}

}  // namespace turnout::cpu
