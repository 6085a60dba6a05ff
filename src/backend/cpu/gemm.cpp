#include "backend/cpu/gemm.hpp"

#include <memory>

namespace turnout::cpu {
namespace {

/// The lowest count that takes the least time, or `fewest` if that is above `most`.
template <class Time>
i64 quickest(i64 fewest, i64 most, const Time& time_of) {
  i64 best = fewest;
  for (i64 count = fewest + 1; count <= most; ++count) {
    if (time_of(count) < time_of(best)) best = count;
  }
  return best;
}

}  // namespace

BlockMemory& thread_memory() {
  thread_local const auto memory = std::make_unique_for_overwrite<BlockMemory>();
  return *memory;
}

BlockSums::BlockSums(const Staged& x, std::span<const std::byte* const> tokens,
                     const quant::PackedWeight& weight, int expert, PanelRange range, int parts)
    : memory_(thread_memory()), panels_(range.count) {
  const Kernel& kernel = x.kernel();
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
    kernel.multiply_expanded(
        {{panels, panels + count}, layout.chunks(), tokens, &memory_, x.is_in_place()});
    return;
  }
  for (i64 i = 0; i < count; ++i)
    kernel.multiply({panels[i], layout.chunks(), tokens, memory_.sums[i]});
}

DenseRows dense_rows(const Kernel& kernel, i64 rows, i64 panels) {
  // No block gets so small as to take another loop, so the bits do not depend on the threads.
  constexpr int kFewestRows = 64;
  // Each block decodes the weights again, which takes about as long as this many rows.
  constexpr i64 kDecodingRows = 32;
  const i64 threads = thread_count();
  const i64 fewest = std::max<i64>(ceil_div(rows, kernel.block_rows), 1);
  const i64 most = std::min(rows / std::max(kFewestRows, kernel.expanded_tokens), fewest + threads);
  const i64 blocks = quickest(fewest, most, [&](i64 count) {
    return ceil_div(count * panels, threads) * (ceil_div(rows, count) + kDecodingRows);
  });
  return {rows, static_cast<int>(std::max<i64>(ceil_div(rows, blocks), 1))};
}

i64 tasks_per_block(const Kernel& kernel, i64 blocks, i64 rows, i64 panels, int parts) {
  // Small tasks end together. But expanding copies the activations once for each task, so it takes
  // the largest tasks that share out evenly.
  if (!kernel.expands(rows / blocks)) return panels;
  const i64 threads = thread_count();
  const i64 fewest = ceil_div(panels, kBlockPanels / parts);
  return quickest(fewest, std::min(panels, fewest + threads), [&](i64 cuts) {
    return ceil_div(blocks * cuts, threads) * (2 * parts * ceil_div(panels, cuts) + 1);
  });
}

}  // namespace turnout::cpu
