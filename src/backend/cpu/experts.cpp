#include "backend/cpu/experts.hpp"

#include <algorithm>
#include <optional>
#include <span>

#include "backend/cpu/convert.hpp"
#include "backend/cpu/epilogues.hpp"
#include "backend/cpu/gemm.hpp"
#include "backend/cpu/huge_pages.hpp"
#include "backend/cpu/logits.hpp"
#include "backend/cpu/routing.hpp"
#include "backend/cpu/row_maps.hpp"
#include "backend/cpu/tasks.hpp"
#include "backend/cpu/vectorized.hpp"

namespace turnout::cpu {
namespace {

using backend::ExpertsOp;

Rows contiguous(void* data, DType dtype, i64 count, i64 width) {
  return {data, dtype, count, width, width};
}

/// A layer's bias, which may be null, as rows of `width`.
Rows bias_rows(const float* bias, i64 width) {
  return contiguous(const_cast<float*>(bias), DType::Float32, 0, width);
}

Staged input_of(KernelSource kernels, const quant::PackedWeight& weight, std::byte* memory,
                DType dtype) {
  return {memory, kernels(weight.layout.encoding, dtype), weight.layout.columns};
}

bool is_reordered(const quant::PackedWeight& weight) { return weight.layout.encoding.reordered; }

/// Stages a row for each of `rows`, in the column order of its expert.
void fill_in_order(const Staged& staged, const Rows& x, const GroupedRows& rows,
                   const quant::PackedWeight& weight) {
  share_out(rows.blocks(), x.count * x.width * i64{sizeof(float)}, [&](i64 index) {
    const Block block = rows.block(index);
    for (i64 row = block.first; row < block.first + block.count; ++row)
      staged.fill_row(row, x, rows.input(row), weight.order(block.expert));
  });
}

/// The scratch for the experts of one batch.
class ExpertsBatch {
 public:
  ExpertsBatch(Arena& arena, const ExpertsOp& op, i64 tokens)
      : op_(op),
        experts_(op.experts),
        sort_(arena, experts_.count(), tokens * op.top_k),
        staged_x_(Staged::take(arena, tokens * (is_reordered(experts_.first) ? op.top_k : 1),
                               experts_.hidden())),
        ids_(arena.take<int>(tokens * op.top_k)),
        weights_(arena.take<float>(tokens * op.top_k)),
        staged_hidden_(Staged::take(arena, tokens * op.top_k, experts_.intermediate())),
        results_(arena.take<float>(tokens * op.top_k * experts_.hidden())),
        factors_(arena.take<float>(tokens * op.top_k)),
        shared_hidden_(
            Staged::take(arena, tokens, op.with_shared ? experts_.shared->down.layout.columns : 0)),
        shared_results_(arena.take<float>(op.with_shared ? tokens * experts_.hidden() : 0)) {
    if (op.logits() != nullptr) logits_.emplace(arena, *op.logits(), tokens);
    if (is_reordered(experts_.down))
      float_hidden_ = Staged::take(arena, tokens * op.top_k, experts_.intermediate());
    if (op.with_shared && is_reordered(experts_.shared->down))
      shared_float_hidden_ = Staged::take(arena, tokens, experts_.shared->down.layout.columns);
  }

  void run(KernelSource kernels, const backend::ExpertsOperands& all, i64 first) {
    const Rows x = batch_of(all.x, first);
    const Rows logits = logits_ ? (*logits_)(kernels, x) : Rows{};
    Rows ids = contiguous(ids_, DType::Int32, x.count, op_.top_k);
    Rows weights = contiguous(weights_, DType::Float32, x.count, op_.top_k);
    if (op_.router != nullptr) {
      choose_experts(*op_.router, logits, ids, weights);
    } else {
      ids = batch_of(all.ids, first);
      weights = batch_of(all.weights, first);
    }
    sort_.sort(ids, {all.expert_map, all.expert_map + (op_.local() ? op_.global_experts : 0)});
    run_routed(kernels, x, weights);
    if (op_.with_shared) run_shared(kernels, x, *experts_.shared);
    combine(weights, logits, batch_of(all.out, first));
  }

 private:
  template <class RowMap>
  void first_gemm(const Staged& input, const quant::PackedWeight& weight, const RowMap& rows,
                  const ActivationArguments& arguments) const {
    if (traits_of(experts_.activation).inputs == 1)
      return gemm(input, weight, rows, Activate<1>{arguments});
    gemm(input, weight, rows, Activate<2>{arguments});
  }

  void run_routed(KernelSource kernels, const Rows& x, const Rows& weights) const {
    const Staged input = input_of(kernels, experts_.first, staged_x_, x.dtype);
    const Staged hidden = input_of(kernels, experts_.down, staged_hidden_, x.dtype);
    const Rows results =
        contiguous(results_, DType::Float32, x.count * op_.top_k, experts_.hidden());
    for (i64 slot = 0; experts_.weights_on_input && slot < results.count; ++slot) {
      if (sort_.row_of(slot) != ExpertSort::kSkipped)
        factors_[sort_.row_of(slot)] = any_floats(weights)[slot];
    }
    if (is_reordered(experts_.first)) {
      fill_in_order(input, x, sort_.from_tokens(), experts_.first);
    } else {
      input.fill(x);
    }
    const i64 width = experts_.intermediate();
    const Staged made = float_hidden_ != nullptr ? Staged::in_floats(float_hidden_, width) : hidden;
    first_gemm(
        input, experts_.first,
        is_reordered(experts_.first) ? sort_.from_sorted() : sort_.from_tokens(),
        {made, experts_.activation, experts_.clamp,
         bias_rows(experts_.first_bias, round_up(experts_.intermediate(), quant::kPanelRows)),
         experts_.weights_on_input ? factors_ : nullptr});
    if (float_hidden_ != nullptr)
      fill_in_order(hidden, made.floats(results.count, width), sort_.from_sorted(), experts_.down);
    gemm(hidden, experts_.down, sort_.from_sorted(),
         Store{results, bias_rows(experts_.down_bias, experts_.down.layout.padded_rows())});
  }

  void run_shared(KernelSource kernels, const Rows& x, const backend::SharedExpert& shared) const {
    const Staged input = input_of(kernels, shared.first, staged_x_, x.dtype);
    const Staged hidden = input_of(kernels, shared.down, shared_hidden_, x.dtype);
    const i64 width = shared.down.layout.columns;
    const Staged made =
        shared_float_hidden_ != nullptr ? Staged::in_floats(shared_float_hidden_, width) : hidden;
    input.fill(x, shared.first.order());
    first_gemm(input, shared.first, DenseRows{x.count},
               {made, experts_.activation, experts_.clamp});
    if (shared_float_hidden_ != nullptr)
      hidden.fill(made.floats(x.count, width), shared.down.order());
    gemm(hidden, shared.down, DenseRows{x.count},
         Store{contiguous(shared_results_, DType::Float32, x.count, experts_.hidden())});
  }

  void combine(const Rows& weights, const Rows& logits, const Rows& out) const {
    // Other cores wrote the results, so even one token's take long to read.
    constexpr i64 kColumns = 256;
    const int top_k = op_.top_k;
    const bool gated = op_.with_shared && experts_.shared->gate;
    const i64 strips = ceil_div(out.width, kColumns);
    share_out(
        out.count * strips, out.count * top_k * out.width * i64{sizeof(float)}, [&](i64 task) {
          const i64 token = task / strips;
          const i64 column = task % strips * kColumns;
          float shares[backend::kMaxTopK];
          read_floats(weights, token, 0, shares);
          if (experts_.weights_on_input) std::ranges::fill(shares, 1.0F);
          const float gate =
              gated ? sigmoid(any_floats(logits)[token * logits.stride + op_.logits()->count - 1])
                    : 1;
          const i64 count = std::min(kColumns, out.width - column);
          alignas(kCacheLineBytes) float sums[kColumns];
          const auto add = [&](float share, const float* result) {
            for (i64 i = 0; i < count; ++i) sums[i] += share * result[column + i];
          };
          vectorized([&] {
            std::ranges::fill(sums, 0.0F);
            for (int rank = 0; rank < top_k; ++rank) {
              const int row = sort_.row_of(token * top_k + rank);
              if (row != ExpertSort::kSkipped) add(shares[rank], results_ + row * out.width);
            }
            if (op_.with_shared) add(gate, shared_results_ + token * out.width);
          });
          write_floats(out, token, column, sums);
        });
  }

  const ExpertsOp& op_;
  const backend::PackedExperts& experts_;
  ExpertSort sort_;
  std::optional<LogitsBatch> logits_;
  std::byte* staged_x_;
  int* ids_;
  float* weights_;
  // These have a row for each choice of each token, in sorted order.
  std::byte* staged_hidden_;
  float* results_;
  float* factors_;
  // These have a row for each token.
  std::byte* shared_hidden_;
  float* shared_results_;
  // The hidden rows before they take the order of a reordered down weight.
  std::byte* float_hidden_ = nullptr;
  std::byte* shared_float_hidden_ = nullptr;
};

}  // namespace

std::size_t route_scratch_bytes(const backend::PackedRouter& router, i64 tokens) {
  Arena counter;
  const LogitsBatch batch(counter, router.logits, std::min(tokens, kBatchTokens));
  return counter.used();
}

void route(KernelSource kernels, const Rows& x, const backend::PackedRouter& router,
           const Rows& ids, const Rows& weights, Arena scratch) {
  const LogitsBatch logits(scratch, router.logits, std::min(x.count, kBatchTokens));
  for (i64 first = 0; first < x.count; first += kBatchTokens) {
    choose_experts(router, logits(kernels, batch_of(x, first)), batch_of(ids, first),
                   batch_of(weights, first));
  }
}

std::size_t experts_scratch_bytes(const ExpertsOp& op, i64 tokens) {
  Arena counter;
  const ExpertsBatch batch(counter, op, std::min(tokens, kBatchTokens));
  return counter.used();
}

void experts(KernelSource kernels, const ExpertsOp& op, backend::ExpertsOperands operands,
             Arena scratch) {
  if (!op.local()) {
    const int count = *operands.arrivals.count;
    operands.x.count = operands.out.count = operands.ids.count = operands.weights.count = count;
    for (const int id :
         std::span(static_cast<const int*>(operands.ids.data), i64{count} * op.top_k))
      operands.arrivals.totals[std::max(id, 0)] += id >= 0 ? 1 : 0;
  }
  auto* const begin = scratch.take<std::byte>(0);
  ExpertsBatch batch(scratch, op, std::min(operands.x.count, kBatchTokens));
  prefer_huge_pages(begin, scratch.take<std::byte>(0));
  for (i64 first = 0; first < operands.x.count; first += kBatchTokens)
    batch.run(kernels, operands, first);
}

}  // namespace turnout::cpu
