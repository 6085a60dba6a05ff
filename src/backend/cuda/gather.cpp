#include "backend/cuda/gather.hpp"

#include <algorithm>
#include <cstdint>
#include <optional>
#include <string>

#include "backend/cuda/kernels/gather/params.cuh"
#include "backend/cuda/moe_kernels.hpp"
#include "backend/cuda/plan/planner.hpp"
#include "backend/cuda/source.hpp"

namespace turnout::gpu {
namespace {

using backend::Gathering;
using backend::StridedProduct;

/// The 16-bit elements in the unit that cp.async moves.
constexpr i64 kPiece = 8;

/// The most matrices that one sort takes. More of them take turns.
int window_of(i64 matrices) {
  return static_cast<int>(std::clamp<i64>(matrices, 1, backend::kMaxExperts));
}

i64 max_tiles(i64 slots, i64 matrices, int tile_n) {
  return plan::max_tiles(
      {.weight = {.encoding = {}, .experts = window_of(matrices)}, .rows = slots}, tile_n);
}

kernels::SortedSlots take_sorted(Arena& arena, i64 slots, i64 matrices) {
  return {
      .tile_count = arena.take<int>(1),
      .tiles = arena.take<kernels::TokenTile>(max_tiles(slots, matrices, kernels::kFragmentTokens)),
      .sources = arena.take<int>(slots),
      .slots = arena.take<int>(slots),
      .row_count = arena.take<int>(1)};
}

kernels::TileCut take_second_tiles(Arena& arena, i64 slots, i64 matrices,
                                   const kernels::Tiling& tiling) {
  return {tiling.tokens, tiling.token_step, arena.take<int>(1),
          arena.take<kernels::TokenTile>(max_tiles(slots, matrices, kernels::kFragmentTokens))};
}

int* take_votes(Arena& arena, i64 slots) {
  return arena.take<int>(counting_blocks(slots) * kernels::kSortThreads / kernels::kWarpThreads);
}

/// Whether one sort can read each slot's matrix straight from a list of int32 or int64.
bool is_plain(const Gathering& gathering) {
  const Indices& rhs = gathering.rhs;
  return gathering.entry_rows == 1 && gathering.lhs.values.data == nullptr &&
         rhs.values.data != nullptr && rhs.values.bytes >= 4 && rhs.axes.rank == 1 &&
         rhs.axes.strides[0] == 1 && rhs.limit == window_of(rhs.limit);
}

/// Calls `multiply(sorted, first_matrix)` after the sort of each window of matrices. It takes its
/// own scratch from `call` first.
template <class Multiply>
void sort_and(const KernelStore& store, const Gathering& gathering, const Axes& sources,
              const kernels::Tiling& tiling, const Rows& out, backend::Call& call,
              const Multiply& multiply, const kernels::TileCut& second = {}) {
  const int matrices = gathering.rhs.limit;
  const auto element_bytes = static_cast<i64>(size_of(out.dtype));
  kernels::GatherSortParams params = {
      .sort = {.ids = gathering.rhs.values.data,
               .wide_ids = gathering.rhs.values.bytes == 8,
               .slots = narrow(out.count, "rows"),
               .experts = window_of(matrices),
               .tile_tokens = tiling.tokens,
               .token_step = tiling.token_step,
               .sorted = take_sorted(call.scratch, out.count, matrices),
               .second = second},
      .gathering = gathering,
      .sources = sources,
      .out = static_cast<u8*>(out.data),
      .out_stride_bytes = out.stride * element_bytes,
      .out_row_bytes = out.width * element_bytes};
  if (second.tokens > 0) params.votes = take_votes(call.scratch, out.count);
  if (second.tokens > 0 || counts_first(out.count))
    params.sort.blocks = take_block_counts(call.scratch, out.count, params.sort.experts);
  const int blocks = share_slots(params.sort, store.hardware());
  const cuda::Kernel& sort =
      store.kernel(GatherSortKernel{expert_capacity(params.sort.experts), is_plain(gathering)});
  for (i64 first = 0; first < std::max(matrices, 1); first += params.sort.experts) {
    params.first_matrix = static_cast<int>(first);
    for (const bool ready : {false, true}) {
      params.sort.blocks.ready = ready;
      if (ready || params.sort.blocks.counts != nullptr)
        launch_with_pdl(sort, blocks, kernels::kSortThreads, &params, call.stream);
    }
    multiply(params.sort.sorted, params.first_matrix);
  }
}

/// Whether slot after slot takes row after row, at one stride.
bool takes_rows_in_turn(const Gathering& gathering, const Axes& sources, const Rows& x) {
  const Axes& lhs = gathering.lhs.axes;
  return is_plain(gathering) && lhs.rank == 1 && lhs.strides[0] == 1 && sources.rank == 1 &&
         sources.strides[0] * x.stride >= x.width;
}

void sort_and_gemm(const KernelStore& store, Weights weights, GemmOperands operands,
                   const Gathering& gathering, const Axes& sources, backend::Call call) {
  quant::Layout window = operands.weight.layout;
  window.experts = window_of(window.experts);
  const i64 rows = operands.out.count;
  GemmKind kind = {operands.x.dtype, RowMap::Scattered, Epilogue::Store, weights};
  const Gemm& gemm = store.gemm(kind, window, rows);
  const auto multiply = [&](const kernels::SortedSlots& sorted, int first_matrix) {
    operands.sorted = operands.order.sorted = sorted;
    operands.first_expert = first_matrix;
    launch(gemm, operands, store.hardware(), call);
  };
  if (takes_rows_in_turn(gathering, sources, operands.x) &&
      plan::looks_for_order(problem_of(kind, window, rows), gemm.plan, store.hardware())) {
    // Only the device knows whether the indices are sorted, so it gets a GEMM for each case.
    kind.row_map = RowMap::Grouped;
    const Gemm& direct = store.gemm(kind, window, rows);
    if (direct.quantize == nullptr && !direct.plan.splits_k()) {
      const kernels::TileCut tiles =
          take_second_tiles(call.scratch, rows, window.experts, direct.plan.tiling);
      sort_and(store, gathering, sources, gemm.plan.tiling, operands.out, call, multiply, tiles);
      operands.sorted = {tiles.count, tiles.tiles};
      operands.x.count = rows;
      operands.x.stride *= sources.strides[0];
      return launch(direct, operands, store.hardware(), call);
    }
  }
  sort_and(store, gathering, sources, gemm.plan.tiling, operands.out, call, multiply);
}

bool is_aligned(const void* data) {
  return reinterpret_cast<std::uintptr_t>(data) % (2 * kPiece) == 0;
}

/// The rows of a in 16-byte pieces, if the GEMM's producer can reach them so.
std::optional<Axes> rows_in_pieces(const StridedProduct& product) {
  if (product.a_depth_stride != 1 || !is_aligned(product.a)) return std::nullopt;
  Axes rows = product.a_rows;
  i64 farthest = 0;
  for (int axis = 0; axis < rows.rank; ++axis) {
    if (rows.strides[axis] < 0 || rows.strides[axis] % kPiece != 0) return std::nullopt;
    rows.strides[axis] /= kPiece;
    farthest += rows.strides[axis] * (rows.extents[axis] - i64{1});
  }
  return farthest >> 31 == 0 ? std::optional(rows) : std::nullopt;
}

/// Returns whether the operands suit the main loops.
bool try_main_loops(const KernelStore& store, const StridedProduct& product, const Rows& out,
                    backend::Call call) {
  const std::optional<Axes> sources = rows_in_pieces(product);
  const bool along_k = product.b_depth_stride == 1;
  const i64 line_stride = along_k ? product.b_column_stride : product.b_depth_stride;
  const int matrices = product.gathering.rhs.limit;
  const i64 matrix_stride = matrices == 1 ? kPiece : product.b_matrices.strides[0];
  const bool has_lines = (along_k || product.b_column_stride == 1) && line_stride >> 31 == 0 &&
                         line_stride >= (along_k ? product.depth : product.columns);
  const bool has_matrices = matrices > 0 && product.b_matrices.rank <= 1 && matrix_stride > 0;
  if (out.dtype == DType::Float32 || product.depth == 0 || !sources || !has_lines ||
      !has_matrices || !is_aligned(product.b) || (line_stride | matrix_stride) % kPiece != 0) {
    return false;
  }
  const quant::Element code =
      out.dtype == DType::BFloat16 ? quant::Element::BFloat16 : quant::Element::Float16;
  const quant::Layout layout = {
      .encoding = {code}, .experts = matrices, .rows = product.columns, .columns = product.depth};
  sort_and_gemm(
      store, along_k ? Weights::AlongK : Weights::AlongN,
      {.x = {const_cast<void*>(product.a), out.dtype, 0, product.depth, kPiece},
       .weight = {static_cast<const u8*>(product.b), layout},
       .out = out,
       .strides = WeightStrides{2 * matrix_stride, static_cast<u32>(2 * line_stride), along_k}},
      product.gathering, *sources, call);
  return true;
}

}  // namespace

cuda::KernelSource GatherSortKernel::source() const {
  return kernel_source(
      "turnout_gather_sort", "gather/sort.cuh", kernels::kSortThreads, "GatherSortParams",
      "sort_gathered<" + std::to_string(capacity) + (plain ? ", true>" : ", false>"),
      kernels::sort_shared_bytes(capacity), 1);
}

cuda::KernelSource StridedProductKernel::source() const {
  const std::string math =
      dtype == DType::Float32 ? "FloatMath<" : std::string("HalfMath<") + half_name(dtype) + ", ";
  return kernel_source("turnout_strided_product", "gather/strided_product.cuh",
                       kernels::kProductThreads, "ProductParams",
                       "strided_product<kernels::" + math + (across_a ? "true, " : "false, ") +
                           (across_b ? "true>>" : "false>>"),
                       sizeof(kernels::ProductShared));
}

std::size_t gather_scratch_bytes(i64 slots, i64 matrices) {
  Arena counter;
  take_sorted(counter, slots, matrices);
  take_second_tiles(counter, slots, matrices, {});
  take_votes(counter, slots);
  static_cast<void>(take_block_counts(counter, slots, window_of(matrices)));
  return counter.used();
}

void gather_qmm(const KernelStore& store, const Rows& x, const quant::PackedWeight& weight,
                const Gathering& gathering, const Rows& out, backend::Call call) {
  Axes rows;
  rows.wrap(x.count, 1);
  sort_and_gemm(store, Weights::Packed, {x, weight, out}, gathering, rows, call);
}

void gather_mm(const KernelStore& store, const StridedProduct& product, const Rows& out,
               backend::Call call) {
  const Gathering& gathering = product.gathering;
  const int matrices = gathering.rhs.limit;
  // Sorting gains nothing if entries fill their tiles, or if none shares a matrix.
  const bool unshared = gathering.rhs.values.data == nullptr && gathering.entries == matrices;
  const bool direct =
      product.segmented() || unshared || gathering.entry_rows >= kernels::kProductRows;
  const bool many_windows = direct && matrices > backend::kMaxExperts;
  if (!product.segmented() && !many_windows && try_main_loops(store, product, out, call)) return;

  const bool across_a = direct && product.a_row_stride == 1 && product.a_depth_stride != 1;
  const bool across_b = product.b_column_stride == 1 && product.b_depth_stride != 1;
  const cuda::Kernel& kernel = store.kernel(StridedProductKernel{out.dtype, across_a, across_b});
  const auto multiply = [&](const kernels::SortedSlots& sorted, int first_matrix) {
    const i64 tiles =
        direct ? gathering.entries * ceil_div(i64{gathering.entry_rows}, kernels::kProductRows)
               : max_tiles(out.count, matrices, kernels::kProductRows);
    const kernels::ProductParams params = {product, sorted, first_matrix, out.data, out.stride};
    launch_with_pdl(kernel, tiles * ceil_div(out.width, kernels::kProductColumns),
                    kernels::kProductThreads, &params, call.stream);
  };
  narrow(product.depth, "input columns");
  narrow(out.width, "output columns");
  narrow(out.count, "rows");
  if (direct) return multiply({}, 0);
  sort_and(store, gathering, {}, {.tokens = kernels::kProductRows, .token_step = quant::kTileRows},
           out, call, multiply);
}

}  // namespace turnout::gpu
