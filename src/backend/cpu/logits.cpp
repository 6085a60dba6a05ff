#include "backend/cpu/logits.hpp"

#include <algorithm>

#include "backend/cpu/staged.hpp"
#include "backend/cpu/tasks.hpp"

namespace turnout::cpu {
namespace {

constexpr i64 kLogitTasks = 16;
constexpr i64 kFewestSplitChunks = 4;
constexpr i64 kLogitTokens = 96;

}  // namespace

LogitsBatch::LogitsBatch(Arena& arena, const backend::LogitWeights& weights, i64 tokens)
    : weights_(weights),
      splits_(std::min(ceil_div(kLogitTasks, weights.weight.layout.panels()),
                       ceil_div(weights.weight.layout.chunks(), kFewestSplitChunks))),
      staged_x_(Staged::take(arena, tokens, weights.weight.layout.columns)),
      sums_(arena.take<PanelSums>(tokens * weights.weight.layout.panels() * splits_)),
      logits_(arena.take<float>(tokens * weights.weight.layout.padded_rows())) {}

Rows LogitsBatch::operator()(KernelSource kernels, const Rows& x) const {
  const quant::Layout& layout = weights_.weight.layout;
  const Staged input(staged_x_, kernels(layout.encoding, x.dtype), layout.columns);
  input.fill(x);
  const i64 pieces = layout.panels() * splits_;
  share_out(ceil_div(x.count, kLogitTokens) * pieces, x.count * layout.bytes(), [&](i64 task) {
    const i64 piece = task % pieces;
    const i64 begin = piece % splits_ * layout.chunks() / splits_;
    const i64 end = (piece % splits_ + 1) * layout.chunks() / splits_;
    const i64 first = task / pieces * kLogitTokens;
    const i64 count = std::min(kLogitTokens, x.count - first);
    const std::byte* tokens[kLogitTokens];
    for (i64 i = 0; i < count; ++i)
      tokens[i] = input.row(first + i) + begin * input.kernel().staged_chunk_bytes;
    input.kernel().multiply({weights_.weight.data + layout.chunk_offset(0, piece / splits_, begin),
                             end - begin,
                             {tokens, tokens + count},
                             sums_ + piece * x.count + first});
  });
  for_each_row(x.count, pieces * quant::kPanelRows, [&](i64 token) {
    add_up(sums_ + token, x.count, logits_ + token * layout.padded_rows());
  });
  return {logits_, DType::Float32, x.count, layout.rows, layout.padded_rows()};
}

void LogitsBatch::add_up(const PanelSums* sums, i64 stride, float* logits) const {
  const quant::Layout& layout = weights_.weight.layout;
  const auto* row_scales =
      reinterpret_cast<const float*>(weights_.weight.data + layout.row_scale_offset(0, 0));
  for (i64 first = 0; first < layout.rows; first += quant::kPanelRows) {
    PanelSums total = {};
    for (i64 split = 0; split < splits_; ++split, sums += stride) {
      for (int i = 0; i < quant::kPanelRows; ++i) total[i] += (*sums)[i];
    }
    for (int i = 0; i < quant::kPanelRows; ++i)
      logits[first + i] = total[i] * row_scales[first + i];
  }
  for (i64 i = 0; weights_.bias != nullptr && i < layout.rows; ++i) logits[i] += weights_.bias[i];
  for (i64 part = weights_.count; part < layout.rows; part += weights_.count) {
    for (i64 i = 0; i < weights_.count; ++i) logits[i] += logits[part + i];
  }
}

}  // namespace turnout::cpu
