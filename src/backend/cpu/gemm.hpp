// The one matrix product: a kernel (decoder and main loops) x a row map x an epilogue.
#pragma once

#include <algorithm>
#include <cstddef>

#include "backend/cpu/epilogues.hpp"
#include "backend/cpu/kernel.hpp"
#include "backend/cpu/row_maps.hpp"
#include "backend/cpu/staged.hpp"
#include "backend/cpu/tasks.hpp"
#include "backend/cpu/vectorized.hpp"
#include "quant/layout.hpp"

namespace turnout::cpu {

/// It is no part of the workspace, so that it stays mapped and in its core's cache between calls.
[[nodiscard]] BlockMemory& thread_memory();

/// Panels of one part of a weight.
struct PanelRange {
  i64 first;
  i64 count;
};

/// A block of rows times a few panels of each part of a weight, in this thread's memory.
class BlockSums {
 public:
  BlockSums(const Staged& x, std::span<const std::byte* const> tokens,
            const quant::PackedWeight& weight, int expert, PanelRange range, int parts);

  /// One row's sums for one panel of each part, times their row scales.
  void read(int row, i64 panel, std::span<PanelFloats> parts) const {
    for (PanelFloats& part : parts) {
      const float* sums = memory_.sums[panel][row];
      const float* scales = row_scales_[panel];
      for (int i = 0; i < quant::kPanelRows; ++i) part[i] = sums[i] * scales[i];
      panel += panels_;
    }
  }

 private:
  BlockMemory& memory_;
  i64 panels_;
  const float* row_scales_[kBlockPanels] = {};
};

/// Into how many tasks to cut the `panels` of each of `blocks`, which have `rows` in all.
[[nodiscard]] i64 tasks_per_block(const Kernel& kernel, i64 blocks, i64 rows, i64 panels,
                                  int parts);

/// The blocks for `rows` rows of one matrix, which are more if `panels` do not share out evenly.
[[nodiscard]] DenseRows dense_rows(const Kernel& kernel, i64 rows, i64 panels);

/// No sum is ever split between tasks, so the result does not depend on the threads.
template <class RowMap, class Epilogue>
void gemm(const Staged& x, const quant::PackedWeight& weight, const RowMap& rows,
          const Epilogue& epilogue, PanelRange range) {
  if (rows.blocks() == 0 || range.count == 0) return;
  const Block last = rows.block(rows.blocks() - 1);
  const i64 count = last.first + last.count - rows.block(0).first;
  const i64 cuts = tasks_per_block(x.kernel(), rows.blocks(), count, range.count, Epilogue::kParts);
  const i64 bytes = weight.layout.chunk_offset(0, range.count * Epilogue::kParts, 0);
  share_out(rows.blocks() * cuts, count * bytes, [&](i64 task) {
    const Block block = rows.block(task / cuts);
    const i64 first = task % cuts * range.count / cuts;
    const PanelRange own = {range.first + first, (task % cuts + 1) * range.count / cuts - first};
    const std::byte* inputs[kMaxBlockRows];
    for (int i = 0; i < block.count; ++i) inputs[i] = x.row(rows.input(block.first + i));
    const BlockSums sums(x, {inputs, inputs + block.count}, weight, block.expert, own,
                         Epilogue::kParts);
    vectorized([&] {
      for (int row = 0; row < block.count; ++row) {
        for (i64 panel = 0; panel < own.count; ++panel) {
          PartSums<Epilogue::kParts> parts;
          sums.read(row, panel, parts);
          epilogue(Place{block.first + row, own.first + panel, block.expert}, parts);
        }
      }
    });
  });
}

template <class RowMap, class Epilogue>
void gemm(const Staged& x, const quant::PackedWeight& weight, const RowMap& rows,
          const Epilogue& epilogue) {
  gemm(x, weight, rows, epilogue, {0, weight.layout.panels() / Epilogue::kParts});
}

}  // namespace turnout::cpu
