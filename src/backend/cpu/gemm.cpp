#include "backend/cpu/gemm.hpp"

#include <memory>

namespace turnout::cpu {

BlockMemory& thread_memory() {
  thread_local const auto memory = std::make_unique_for_overwrite<BlockMemory>();
  return *memory;
}

BlockSums::BlockSums(const Kernel& kernel, std::span<const std::byte* const> tokens,
                     const quant::PackedWeight& weight, int expert, PanelRange range, int parts)
    : memory_(thread_memory()), panels_(range.count) {
  const quant::Layout& layout = weight.layout;
  const u8* panels[kBlockPanels] = {};
  i64 count = 0;
  for (int part = 0; part < parts; ++part) {
    const i64 first = part * (layout.panels() / parts) + range.first;
    for (i64 panel = first; panel < first + range.count; ++panel, ++count) {
      panels[count] = weight.data + layout.chunk_offset(expert, panel, 0);
      row_scales_[count] = reinterpret_cast<const float*>(
          weight.data + layout.row_scale_offset(expert, panel * quant::kPanelRows));
      for (int i = 0; i < quant::kPanelRows; i += kCacheLineBytes / sizeof(float))
        __builtin_prefetch(row_scales_[count] + i);
    }
  }
  if (kernel.expands(std::ssize(tokens)) && layout.chunks() > 0) {
    kernel.multiply_expanded({{panels, panels + count}, layout.chunks(), tokens, &memory_});
    return;
  }
  for (i64 i = 0; i < count; ++i)
    kernel.multiply({panels[i], layout.chunks(), tokens, memory_.sums[i]});
}

DenseRows dense_rows(const Kernel& kernel, i64 rows, i64 panels) {
  // No block gets so small as to take another loop, so the bits do not depend on the threads.
  constexpr int kFewestRows = 64;
  const i64 blocks = std::min(rows / std::max(kFewestRows, kernel.expanded_tokens),
                              thread_count() / std::max<i64>(panels, 1));
  const i64 block_rows = blocks > 1 ? ceil_div(rows, blocks) : kernel.block_rows;
  return {rows, static_cast<int>(std::min<i64>(block_rows, kernel.block_rows))};
}

i64 tasks_per_block(const Kernel& kernel, i64 blocks, i64 rows, i64 panels, int parts) {
  // Small tasks end together. But expanding copies the activations once for each task, so it takes
  // the largest tasks that share out evenly.
  if (!kernel.expands(rows / blocks)) return panels;
  const i64 threads = thread_count();
  const auto time_of = [&](i64 cuts) {
    return ceil_div(blocks * cuts, threads) * (2 * parts * ceil_div(panels, cuts) + 1);
  };
  const i64 fewest = ceil_div(panels, kBlockPanels / parts);
  i64 best = fewest;
  for (i64 cuts = fewest + 1; cuts <= std::min(panels, fewest + threads); ++cuts) {
    if (time_of(cuts) < time_of(best)) best = cuts;
  }
  return best;
}

}  // namespace turnout::cpu
