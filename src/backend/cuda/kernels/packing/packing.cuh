// quant/packing.hpp on the GPU. Any grid covers all the work.
#pragma once

#include "backend/cuda/kernels/packing/params.cuh"

namespace turnout::kernels {

/// Calls `visit(index, lanes)` with a warp for each index.
template <class Visit>
__device__ __forceinline__ void for_each_by_warp(i64 begin, i64 end, const Visit& visit) {
  constexpr int kWarps = kPackThreads / 32;
  for (i64 index = begin + i64{blockIdx.x} * kWarps + threadIdx.x / 32; index < end;
       index += i64{gridDim.x} * kWarps) {
    visit(index, quant::Lanes{static_cast<int>(threadIdx.x % 32), 32});
  }
}

/// The same values, of which the compiler now knows some.
template <PackConstants kKnown>
__device__ __forceinline__ PackParams with_constants(PackParams params) {
  quant::RowSource& source = params.run.source;
  params.layout.encoding = kKnown.encoding;
  params.layout.group_size = kKnown.group_size;
  source.values.first.type = kKnown.values;
  source.scales.first.type = kKnown.scales;
  source.scales.first.in_pieces = kKnown.scales_in_pieces;
  source.offsets.first.type = kKnown.offsets;
  source.offsets.first.in_pieces = false;
  source.rounding = kKnown.rounding;
  source.importance = nullptr;
  if (!kKnown.has_offsets) source.offsets.first.data = nullptr;
  params.run.regular = source.values.first.whole_steps = kKnown.regular;
  if (kKnown.regular) {
    source.values.first.in_pieces = true;
    source.packed.layout.encoding = kKnown.encoding;
    source.first_column &= -quant::kChunkColumns;
  }
  return params;
}

template <PackConstants kKnown, template <quant::Element> class Row>
__device__ __forceinline__ void pack(const PackParams& given) {
  const PackParams params = with_constants<kKnown>(given);
  const quant::Packer<kKnown.encoding.element, Row> packer(params.run, params.layout,
                                                           params.packed);
  const i64 begin = packer.padded_begin();
  const i64 end = packer.padded_end();
  if (params.stage != PackStage::Steps) {
    const auto reduce = [](int value) { return __reduce_max_sync(~0U, value); };
    return for_each_by_warp(begin, end, [&](i64 row, quant::Lanes lanes) {
      if (params.stage == PackStage::RowScales) return packer.store_row_scale(row, lanes, reduce);
      packer.survey(row, lanes, reduce, *params.found);
    });
  }
  constexpr int kSpanSteps = kPackSpanChunks * quant::kChunkSteps;
  const i64 steps = params.layout.chunks() * quant::kChunkSteps;
  const i64 spans = ceil_div(steps, kSpanSteps);
  const i64 first_panel = begin / quant::kPanelRows;
  const i64 tasks = (ceil_div(end, quant::kPanelRows) - first_panel) * spans;
  // Threads that took turns would each search the same group, so they take whole groups instead.
  constexpr int kGroupSteps = kKnown.group_size == 0 ? 1 : kKnown.group_size / quant::kStepColumns;
  const bool by_groups = kGroupSteps > 1 && params.run.source.searches &&
                         quant::gains_by_search(kKnown.encoding.element, kKnown.rounding, false);
  for (i64 task = blockIdx.x; task < tasks; task += gridDim.x) {
    const i64 first = task % spans * kSpanSteps;
    const i64 last = min(first + kSpanSteps, steps);
    const int part = threadIdx.x % quant::kChunkSteps;
    const i64 share = round_up(ceil_div(last - first, quant::kChunkSteps), kGroupSteps);
    const i64 own = first + (by_groups ? part * share : part);
    packer.store_steps(
        (first_panel + task / spans) * quant::kPanelRows + threadIdx.x / quant::kChunkSteps * 2,
        own, by_groups ? min(own + share, last) : last, by_groups ? 1 : quant::kChunkSteps);
  }
}

__device__ __forceinline__ void find_maxima(const MaximaParams& params) {
  auto* const maxima = reinterpret_cast<int*>(const_cast<u8*>(params.dense.scales.first.data));
  for_each_by_warp(0, params.tiles, [&](i64 tile, quant::Lanes lanes) {
    const int largest = __reduce_max_sync(~0U, largest_in_tile(params.dense, tile, lanes));
    if (lanes.own == 0) maxima[tile] = largest;
  });
}

template <quant::Element kElement>
__device__ __forceinline__ void dequantize(const DequantizeParams& params) {
  const quant::Layout& layout = params.weight.layout;
  for_each_by_warp(0, layout.experts * layout.rows, [&](i64 row, quant::Lanes lanes) {
    quant::dequantize_row<kElement>(params.weight, row, lanes, params.out);
  });
}

}  // namespace turnout::kernels
