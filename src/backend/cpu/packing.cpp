#include "backend/cpu/packing.hpp"

#include <algorithm>
#include <functional>
#include <mutex>

#include "backend/cpu/byte_packer.hpp"
#include "backend/cpu/row_quantizer.hpp"
#include "backend/cpu/word_packer.hpp"
#include "base/parallel.hpp"

namespace turnout::cpu {
namespace {

using quant::Element;
using quant::kPanelRows;
using quant::Layout;
using quant::RowRun;

/// Calls `visit(run, begin, end)` for each run's share of each panel, in padded rows.
/// Runs that meet in a pair of rows share words, so one task takes a whole panel.
template <class Visit>
void for_each_share(std::span<const RowRun> runs, const Layout& layout, const Visit& visit) {
  if (runs.empty()) return;
  const auto end_of = [&](const RowRun& run) { return layout.padded_index(run.first + run.count); };
  const i64 first_panel = layout.padded_index(runs.front().first) / kPanelRows;
  parallel_for(ceil_div(end_of(runs.back()), kPanelRows) - first_panel, [&](i64 task, int) {
    const i64 top = (first_panel + task) * kPanelRows;
    for (auto run = std::ranges::upper_bound(runs, top, {}, end_of); run != runs.end(); ++run) {
      const i64 begin = std::max(top, layout.padded_index(run->first));
      const i64 end = std::min(top + kPanelRows, end_of(*run));
      if (begin >= end) return;
      visit(*run, begin, end);
    }
  });
}

template <class Use>
void with_packer(const RowRun& run, const Layout& layout, u8* packed, const Use& use) {
  quant::with_rows(layout.encoding.element, run.source.kind,
                   [&]<Element kElement, template <Element> class Row>() {
                     use(quant::Packer<kElement, Row>(run, layout, packed));
                   });
}

/// `scaling` has the same rows, and gives their row scales.
void pack_share(const RowRun& run, const RowRun& scaling, const Layout& layout, u8* packed,
                i64 begin, i64 end) {
  WordPacker words(run, layout);
  for (i64 pair = begin / 2 * 2; pair < end; pair += 2) {
    if (words.takes(pair, 2)) {
      words.pack_pair(pair, packed);
      continue;
    }
    with_packer(scaling, layout, packed, [&](const auto& packer) {
      for (i64 row = std::max(pair, begin); row < std::min(pair + 2, end); ++row) {
        if (!BytePacker(scaling, layout).store_row_scale(row, packed))
          packer.store_row_scale(row, {}, std::identity());
      }
    });
    if (BytePacker(run, layout).pack_pair(pair, packed)) continue;
    with_packer(run, layout, packed, [&](const auto& packer) {
      packer.store_steps(pair, 0, layout.chunks() * quant::kChunkSteps, 1);
    });
  }
}

class CpuPacking final : public backend::Packing {
 public:
  [[nodiscard]] quant::Findings survey(std::span<const RowRun> runs, const Layout& layout,
                                       Stream /*stream*/) const override {
    quant::Findings all;
    std::mutex mutex;
    for_each_share(runs, layout, [&](const RowRun& run, i64 begin, i64 end) {
      quant::Findings own;
      WordPacker words(run, layout);
      with_packer(run, layout, nullptr, [&](const auto& packer) {
        for (i64 row = begin; row < end; ++row) {
          if (words.takes(row, 1)) {
            words.survey(row, own);
          } else if (!BytePacker(run, layout).survey(row)) {
            packer.survey(row, {}, std::identity(), own);
          }
        }
      });
      const std::scoped_lock lock(mutex);
      all = {all.bad_value | own.bad_value, all.wider_than_bfloat16 | own.wider_than_bfloat16,
             all.wider_than_float16 | own.wider_than_float16,
             all.differs_within_panel | own.differs_within_panel};
    });
    return all;
  }

  void pack(std::span<const RowRun> runs, const Layout& layout, u8* packed,
            Stream /*stream*/) const override {
    for_each_share(runs, layout, [&](const RowRun& run, i64 begin, i64 end) {
      RowQuantizer quantizer(run.source, layout);
      if (run.zeros || !quantizer.applies())
        return pack_share(run, run, layout, packed, begin, end);
      // A share lies within one matrix, whose padding follows its rows.
      const i64 row = begin % layout.padded_rows();
      const i64 first = begin / layout.padded_rows() * layout.rows + row;
      const i64 count = std::min(end - begin, layout.rows - row);
      const RowRun coded = {quantizer.quantize(run.source_first + first - run.first, count), 0,
                            first, count};
      // A dense row's scale is a bound, but under E4M3 scales it takes a search to find.
      pack_share(coded, layout.has_row_shifts() ? coded : run, layout, packed, begin, end);
    });
  }

  void find_maxima(const quant::RowSource& dense, i64 tiles, Stream /*stream*/) const override {
    auto* const maxima = reinterpret_cast<int*>(const_cast<u8*>(dense.scales.first.data));
    for_each_block(tiles, dense.scale_rows == 1 ? kPanelRows : 1, [&](i64 begin, i64 end) {
      for (i64 tile = begin; tile < end; ++tile) maxima[tile] = largest_in_tile(dense, tile, {});
    });
  }

  void dequantize(const quant::PackedWeight& weight, float* out, Stream /*stream*/) const override {
    const Layout& layout = weight.layout;
    for_each_block(layout.experts * layout.rows, kPanelRows, [&](i64 begin, i64 end) {
      quant::with_element(layout.encoding.element, [&]<Element kElement>() {
        for (i64 row = begin; row < end; ++row)
          quant::dequantize_row<kElement>(weight, row, {}, out);
      });
    });
  }
};

}  // namespace

const backend::Packing& packing() {
  static const auto* const kPacking = new CpuPacking;
  return *kPacking;
}

}  // namespace turnout::cpu
