#include "backend/cpu/gather.hpp"

#include <algorithm>

#include "backend/cpu/convert.hpp"
#include "backend/cpu/gemm.hpp"
#include "backend/cpu/huge_pages.hpp"
#include "backend/cpu/tasks.hpp"

namespace turnout::cpu {
namespace {

using backend::Gathering;
using backend::StridedProduct;
using quant::kPanelRows;

/// Slots in order of the matrix that they multiply.
class SlotSort {
 public:
  SlotSort(Arena& arena, i64 slots, i64 matrices)
      : ids_(arena.take<int>(slots)), sort_(arena, matrices, slots) {}

  /// Each sorted row's input is its slot.
  GroupedRows operator()(const Gathering& gathering) {
    for (int slot = 0; slot < gathering.slots(); ++slot) ids_[slot] = gathering.matrix_of(slot);
    sort_.sort({ids_, DType::Int32, gathering.slots(), 1, 1});
    return sort_.from_tokens();
  }

 private:
  int* ids_;
  ExpertSort sort_;
};

struct Scratch {
  Scratch(Arena& arena, i64 slots, i64 matrices, i64 packed_columns)
      : sort(arena, slots, matrices),
        staged_x(Staged::take(arena, std::min(slots, kBatchTokens), packed_columns)) {}

  SlotSort sort;
  std::byte* staged_x;
};

/// Whole blocks of sorted rows, staged from the first of them on.
struct StagedBlocks : GroupedRows {
  // NOLINTNEXTLINE(bugprone-derived-method-shadowing-base-method): row maps are used by type.
  [[nodiscard]] i64 input(i64 row) const { return row - list.front().first; }
};

struct Scatter {
  static constexpr int kParts = 1;
  const Rows& out;
  const GroupedRows& sorted;

  void operator()(Place place, PartSums<kParts>& parts) const {
    write_panel(out, sorted.input(place.row), place.panel * kPanelRows, parts[0]);
  }
};

/// Rows that share a matrix of b and a range of the depth, by one panel of columns.
template <class Type>
class StridedTile {
 public:
  StridedTile(const StridedProduct& product, std::span<const int> slots, i64 first_column)
      : product_(product), slots_(slots), first_column_(first_column) {}

  void compute(const Kernel& kernel, const Rows& out) {
    const auto [begin, end] = product_.range_of(slots_[0] / product_.gathering.entry_rows);
    std::fill_n(sums_[0], slots_.size() * kPanelRows, 0.0F);
    for (i64 k = begin; k < end; k += kFloatDepth) {
      const int depth = static_cast<int>(std::min<i64>(kFloatDepth, end - k));
      read_a(k, depth);
      read_b(k, depth);
      kernel.multiply_floats({a_, b_, static_cast<int>(slots_.size()), depth, sums_});
    }
    for (std::size_t row = 0; row < slots_.size(); ++row)
      write_floats(out, slots_[row], first_column_, sums_[row]);
  }

 private:
  using Element = typename Type::Element;

  static void widen(const Element* from, i64 step, i64 count, float* __restrict to,
                    i64 to_step = 1) {
    if (step == 1 && to_step == 1) {  // A loop of its own, so that it vectorizes.
      for (i64 i = 0; i < count; ++i) to[i] = Type::widen(from[i]);
    } else {
      for (i64 i = 0; i < count; ++i) to[i * to_step] = Type::widen(from[i * step]);
    }
  }

  void read_a(i64 k, int depth) {
    for (std::size_t row = 0; row < slots_.size(); ++row) {
      const i64 offset = product_.a_rows.offset(product_.gathering.row_of(slots_[row]));
      widen(static_cast<const Element*>(product_.a) + offset + k * product_.a_depth_stride,
            product_.a_depth_stride, depth, a_[row]);
    }
  }

  void read_b(i64 k, int depth) {
    const i64 down = product_.b_depth_stride;
    const i64 across = product_.b_column_stride;
    const i64 columns = std::min<i64>(kPanelRows, product_.columns - first_column_);
    const Element* first = static_cast<const Element*>(product_.b) +
                           product_.b_matrices.offset(product_.gathering.matrix_of(slots_[0])) +
                           k * down + first_column_ * across;
    if (columns < kPanelRows) std::fill_n(b_[0], depth * kPanelRows, 0.0F);
    if (down == 1) {
      for (i64 column = 0; column < columns; ++column)
        widen(first + column * across, 1, depth, &b_[0][column], kPanelRows);
    } else {
      for (int line = 0; line < depth; ++line)
        widen(first + line * down, across, columns, b_[line]);
    }
  }

  const StridedProduct& product_;
  std::span<const int> slots_;
  i64 first_column_;
  // A thread's stack may be too small for these.
  float (*a_)[kFloatDepth] = reinterpret_cast<float (*)[kFloatDepth]>(thread_memory().activations);
  PanelSums* b_ = thread_memory().sums[1];
  PanelSums* sums_ = thread_memory().sums[0];
};

}  // namespace

std::size_t gather_scratch_bytes(i64 slots, i64 matrices, i64 packed_columns) {
  Arena counter;
  const Scratch scratch(counter, slots, matrices, packed_columns);
  return counter.used();
}

void gather_qmm(KernelSource kernels, const Rows& x, const quant::PackedWeight& weight,
                const Gathering& gathering, const Rows& out, Arena arena) {
  Scratch scratch(arena, out.count, weight.layout.experts, x.width);
  const GroupedRows sorted = scratch.sort(gathering);
  const Staged input(scratch.staged_x, kernels(weight.layout.encoding, x.dtype), x.width);
  prefer_huge_pages(input.row(0), input.row(std::min(out.count, kBatchTokens)));
  for (std::span<const Block> left = sorted.list; !left.empty();) {
    const int first = left.front().first;
    std::size_t blocks = 0;
    i64 rows = 0;
    while (blocks < left.size() && rows + left[blocks].count <= kBatchTokens)
      rows += left[blocks++].count;
    for_each_row(rows, x.width, [&](i64 row) {
      input.fill_row(row, x, gathering.row_of(static_cast<u32>(sorted.input(first + row))));
    });
    gemm(input, weight, StagedBlocks{{left.first(blocks)}}, Scatter{out, sorted});
    left = left.subspan(blocks);
  }
}

void gather_mm(const Kernel& kernel, const StridedProduct& product, const Rows& out, Arena arena) {
  const Gathering& gathering = product.gathering;
  // Segments share no sums, so their rows stay in order.
  const DenseRows entry = {gathering.entry_rows};
  const GroupedRows sorted = product.segmented()
                                 ? GroupedRows{}
                                 : SlotSort(arena, out.count, gathering.rhs.limit)(gathering);
  const i64 blocks = product.segmented() ? gathering.entries * entry.blocks() : sorted.blocks();
  const i64 panels = ceil_div(out.width, kPanelRows);
  share_out(blocks * panels, out.count * out.width * product.depth, [&](i64 task) {
    const i64 index = task / panels;
    Block block = product.segmented() ? entry.block(index % entry.blocks()) : sorted.block(index);
    if (product.segmented()) block.first += static_cast<int>(index / entry.blocks() * entry.rows);
    int slots[kBlockRows];
    for (int i = 0; i < block.count; ++i)
      slots[i] = static_cast<int>(sorted.input(block.first + i));
    with_float_type(out.dtype, [&]<class Type>(Type) {
      StridedTile<Type>(product, {slots, slots + block.count}, task % panels * kPanelRows)
          .compute(kernel, out);
    });
  });
}

}  // namespace turnout::cpu
