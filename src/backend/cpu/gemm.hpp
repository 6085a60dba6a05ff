// The one matrix product: a kernel (decoder and main loops) x a row map x an epilogue.
#pragma once

#include <algorithm>
#include <cstddef>

#include "backend/cpu/epilogues.hpp"
#include "backend/cpu/kernel.hpp"
#include "backend/cpu/row_maps.hpp"
#include "backend/cpu/staged.hpp"
#include "base/arena.hpp"
#include "base/parallel.hpp"
#include "quant/layout.hpp"

namespace turnout::cpu {

/// Panels of one part of a weight.
struct PanelRange {
  i64 first;
  i64 count;
};

/// No sum is ever split between tasks, so the result does not depend on the threads.
class Gemm {
 public:
  /// Takes each thread's sums, for products of up to `max_rows` rows and `max_parts` parts.
  Gemm(Arena& arena, i64 max_rows, int max_parts)
      : thread_sums_(std::min<i64>(max_rows, kBlockRows) * max_parts),
        sums_(arena.take<PanelSums>(thread_sums_ * thread_count())) {}

  template <class RowMap, class Epilogue>
  void operator()(const Staged& x, const quant::PackedWeight& weight, const RowMap& rows,
                  const Epilogue& epilogue) const {
    (*this)(x, weight, rows, epilogue, {0, weight.layout.panels() / Epilogue::kParts});
  }

  template <class RowMap, class Epilogue>
  void operator()(const Staged& x, const quant::PackedWeight& weight, const RowMap& rows,
                  const Epilogue& epilogue, PanelRange range) const {
    const i64 panels = range.count;
    const i64 run = run_length(rows.blocks() * panels);
    const i64 runs = ceil_div(panels, run);
    parallel_for(rows.blocks() * runs, [&](i64 task, int thread) {
      const Block block = rows.block(task / runs);
      const std::byte* inputs[kBlockRows];
      for (int i = 0; i < block.count; ++i) inputs[i] = x.row(rows.input(block.first + i));
      const i64 first = task % runs * run;
      for (i64 panel = first; panel < std::min(first + run, panels); ++panel) {
        compute(x.kernel(), weight, block, inputs, range.first + panel,
                sums_ + thread * thread_sums_, epilogue);
      }
    });
  }

 private:
  /// The panels of one task. Long runs keep the prefetches useful, and short ones share out evenly.
  static i64 run_length(i64 total_panels) {
    constexpr i64 kTasksPerThread = 16;
    constexpr i64 kLongestRun = 8;
    return std::clamp<i64>(total_panels / (thread_count() * kTasksPerThread), 1, kLongestRun);
  }

  template <class Epilogue>
  static void compute(const Kernel& kernel, const quant::PackedWeight& weight, const Block& block,
                      const std::byte* const* inputs, i64 panel, PanelSums* sums,
                      const Epilogue& epilogue) {
    const quant::Layout& layout = weight.layout;
    const float* row_scales[Epilogue::kParts];
    for (int part = 0; part < Epilogue::kParts; ++part) {
      const i64 source = part * (layout.panels() / Epilogue::kParts) + panel;
      row_scales[part] = reinterpret_cast<const float*>(
          weight.data + layout.row_scale_offset(block.expert, source * quant::kPanelRows));
      for (int i = 0; i < quant::kPanelRows; i += kCacheLineBytes / sizeof(float))
        __builtin_prefetch(row_scales[part] + i);
      kernel.multiply({weight.data + layout.chunk_offset(block.expert, source, 0),
                       layout.chunks(),
                       {inputs, inputs + block.count},
                       sums + i64{part} * block.count});
    }
    for (int row = 0; row < block.count; ++row) {
      PartSums<Epilogue::kParts> scaled;
      for (int part = 0; part < Epilogue::kParts; ++part) {
        for (int i = 0; i < quant::kPanelRows; ++i) {
          scaled[part][i] = sums[part * block.count + row][i] * row_scales[part][i];
        }
      }
      epilogue(Place{block.first + row, panel, block.expert}, scaled);
    }
  }

  i64 thread_sums_;
  PanelSums* sums_;
};

}  // namespace turnout::cpu
