#include "backend/cuda/reorder.hpp"

#include <algorithm>

#include "backend/cuda/kernels/reorder/params.cuh"
#include "backend/cuda/source.hpp"

namespace turnout::gpu {
namespace {

struct ReorderedRows {
  ReorderedRows(Arena& arena, DType dtype, i64 count, i64 columns)
      : rows(take_rows(arena, dtype, count, columns, quant::kChunkColumns)),
        numbers(arena.take<int>(count)) {}

  Rows rows;
  int* numbers;
};

}  // namespace

cuda::KernelSource reorder_source() {
  return kernel_source("turnout_reorder", "reorder/reorder.cuh", kernels::kReorderThreads,
                       "ReorderParams", "reorder");
}

std::size_t reorder_scratch_bytes(const quant::Layout& weight, i64 rows) {
  if (!weight.encoding.reordered) return 0;
  Arena counter;
  const ReorderedRows copy(counter, DType::BFloat16, rows, weight.columns);
  return counter.used();
}

GemmOperands reordered(const Gemm& gemm, const GemmOperands& operands, backend::Call& call) {
  constexpr i64 kRowsAThread = 8;
  // Only the device knows how many tiles there are, so blocks take turns.
  constexpr i64 kMostBlocks = 4096;
  const quant::Layout& layout = operands.weight.layout;
  const i64 rows = operands.out.count;
  const ReorderedRows copy(call.scratch, operands.x.dtype, rows, layout.columns);
  const kernels::SortedSlots& sorted = operands.order.sorted;
  const i64 tile_rows =
      sorted.tiles != nullptr ? std::min<i64>(rows, gemm.plan.tiling.tokens) : rows;
  const kernels::ReorderParams params = {
      .x = static_cast<const u16*>(operands.x.data),
      .x_stride = operands.x.stride,
      .columns = narrow(layout.columns, "input columns"),
      .rows = narrow(rows, "rows"),
      .sorted = sorted,
      .tile_blocks = static_cast<int>(std::min(ceil_div(tile_rows, kRowsAThread), kMostBlocks)),
      .orders = operands.weight.order(),
      .experts = static_cast<int>(layout.experts),
      .shared_order = operands.shared != nullptr ? operands.shared->order() : nullptr,
      .out = static_cast<u16*>(copy.rows.data),
      .out_width = static_cast<int>(copy.rows.stride),
      .own_rows = copy.numbers};
  const i64 tiles =
      sorted.tiles != nullptr ? std::min(rows, layout.experts + 1 + rows / tile_rows) : 1;
  const i64 items =
      tiles * params.tile_blocks * ceil_div(params.out_width, kernels::kReorderColumns);
  launch_with_pdl(*gemm.reorder, std::clamp<i64>(items, 1, kMostBlocks), kernels::kReorderThreads,
                  &params, call.stream);

  GemmOperands result = operands;
  result.x = copy.rows;
  result.sorted.sources = copy.numbers;
  result.order.sorted.sources = nullptr;
  return result;
}

}  // namespace turnout::gpu
