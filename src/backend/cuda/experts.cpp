#include "backend/cuda/experts.hpp"

#include <algorithm>

#include "backend/cuda/moe_kernels.hpp"
#include "backend/cuda/plan/planner.hpp"
#include "backend/cuda/reorder.hpp"
#include "backend/cuda/router.hpp"
#include "backend/cuda/source.hpp"

namespace turnout::gpu {
namespace {

using backend::ExpertsOp;
using backend::ExpertsOperands;
using backend::PackedExperts;
using backend::RowSource;

bool runs_shared_apart(const ExpertsOp& op) { return op.with_shared && !op.experts.folds_shared(); }

/// A call's intermediate results. Widths are padded to what the kernels store whole.
struct Scratch {
  Scratch(Arena& arena, const ExpertsOp& op, i64 tokens) {
    const PackedExperts& experts = op.experts;
    const i64 slots = tokens * op.token_slots();
    const bool in_windows = op.source == RowSource::Windows;
    if (op.logits() != nullptr) logits = take_logits(arena, *op.logits(), tokens);
    if (op.router != nullptr) ids = take_rows(arena, DType::Int32, tokens, op.token_slots());
    if (op.router != nullptr || op.with_shared)
      weights = take_rows(arena, DType::Float32, tokens, op.token_slots());

    plan::GemmProblem problem = {.weight = experts.down.layout, .rows = slots};
    problem.weight.experts = experts.grouped();
    const i64 tiles = plan::max_tiles(problem, kernels::kFragmentTokens);
    sorted.row_count = arena.take<int>(1);
    sorted.tile_count = arena.take<int>(1);
    sorted.tiles = arena.take<kernels::TokenTile>(tiles);
    down_tiles.count = arena.take<int>(1);
    down_tiles.tiles = arena.take<kernels::TokenTile>(tiles);
    sorted.sources = arena.take<int>(slots);
    if (experts.weights_on_input) sorted.factors = arena.take<float>(slots);
    if (in_windows) sorted.slots = arena.take<int>(slots);
    positions = arena.take<int>(slots);
    if (op.local() && counts_first(slots))
      block_counts = take_block_counts(arena, slots, experts.grouped());

    const auto take_hidden = [&](i64 rows, const quant::PackedWeight& down) {
      return take_rows(arena, kIntermediateType, rows,
                       round_up(down.layout.columns, quant::kPanelRows));
    };
    hidden = take_hidden(slots, experts.down);
    if (runs_shared_apart(op)) shared_hidden = take_hidden(tokens, experts.shared->down);
    results = take_rows(arena, kIntermediateType, in_windows ? 0 : slots,
                        round_up(experts.hidden(), kernels::kCombineColumns));
  }

  Rows logits;
  Rows ids;
  Rows weights;
  kernels::SortedSlots sorted;
  kernels::TileCut down_tiles;
  int* positions;
  kernels::BlockCounts block_counts;
  Rows hidden;
  Rows shared_hidden;
  Rows results;
};

}  // namespace

/// One call's steps.
class ExpertKernels::Run {
 public:
  Run(const ExpertKernels& kernels, const ExpertsOp& op, const ExpertsOperands& operands,
      backend::Call& call)
      : kernels_(kernels),
        op_(op),
        experts_(op.experts),
        operands_(operands),
        x_(operands.x),
        stream_(call.stream),
        scratch_(call.scratch, op, x_.count),
        gemm_scratch_(call.scratch) {}

  void logits(const backend::LogitWeights& weights) const {
    if (const auto& few = kernels_.few_logits_)
      return launch(*kernels_.logits_.kernel, *few, {&weights, x_, scratch_.logits}, stream_);
    gemm(kernels_.logits_, {x_, weights.weight, scratch_.logits, floats_at(weights.bias)});
  }

  void select_and_sort(const backend::PackedRouter& router) const {
    const kernels::SelectParams select =
        select_params(router, scratch_.logits, scratch_.ids, scratch_.weights);
    if (kernels_.select_and_sort_ != nullptr) {
      return launch(*kernels_.select_and_sort_,
                    {select, sort_params(scratch_.ids, scratch_.weights)}, stream_);
    }
    launch(*kernels_.select_, select, stream_);
    sort(scratch_.ids, scratch_.weights);
  }

  void sort(const Rows& ids, const Rows& weights) const {
    kernels::SortParams sort = sort_params(ids, weights);
    if (op_.source == RowSource::Windows) return operands_.arrivals.sort(sort);
    const auto start = [&](int blocks, const auto& params) {
      launch_with_pdl(*kernels_.sort_, blocks, kernels::kSortThreads, &params, stream_);
    };
    if (const backend::Arrivals& arrivals = operands_.arrivals; !op_.local()) {
      return start(sort_blocks(arrivals.expected_tokens * op_.top_k, kernels_.hardware_),
                   kernels::ReceivedSortParams{sort, arrivals.count});
    }
    sort.blocks = scratch_.block_counts;
    const int blocks = share_slots(sort, kernels_.hardware_);
    const SortKernel kernel = sort_kernel(op_);
    const auto start_local = [&] {
      if (!kernel.maps_ids && !kernel.adds_shared_slot) return start(blocks, sort);
      start(blocks, routing_params(sort));
    };
    if (sort.blocks.counts != nullptr) start_local();
    sort.blocks.ready = true;
    start_local();
  }

  void grouped_gemms() const {
    gemm(kernels_.first_, first_operands(kernels_.permute_ == nullptr ? x_ : permute()));
    Rows results = op_.source == RowSource::Windows ? operands_.out : scratch_.results;
    results.count = scratch_.hidden.count;
    gemm(kernels_.down_, down_operands(results));
  }

  void shared_gemms(const backend::SharedExpert& shared) const {
    gemm(kernels_.shared_first_,
         {.x = x_, .weight = shared.first, .out = scratch_.shared_hidden, .clamp = experts_.clamp});
    gemm(kernels_.shared_down_, {scratch_.shared_hidden, shared.down, shared_results()});
  }

  void fused(const FusedExperts& layer) const {
    const bool apart = runs_shared_apart(op_);
    if (apart) shared_gemms(*experts_.shared);
    layer.run(op_, operands_, apart ? shared_results() : Rows{}, {stream_, gemm_scratch_});
  }

  void combine() const {
    const Rows& out = operands_.out;
    const bool own_weights = op_.router != nullptr || op_.with_shared;
    const kernels::CombineParams params = {
        .rows = static_cast<const u16*>(scratch_.results.data),
        .row_pieces = row_pieces(),
        .positions = scratch_.positions,
        .weights = any_floats(own_weights ? scratch_.weights : operands_.weights),
        .factored_slots = factored_slots(),
        .tokens = static_cast<int>(op_.local() ? out.count : operands_.arrivals.expected_tokens),
        .out = static_cast<u16*>(out.data),
        .out_stride = out.stride,
        .width = static_cast<int>(out.width),
        .counted_tokens = operands_.arrivals.count};
    launch(*kernels_.combine_, params, stream_);
  }

 private:
  void gemm(const Gemm& gemm, const GemmOperands& operands) const {
    launch(gemm, operands, kernels_.gemm_hardware_, {stream_, gemm_scratch_});
  }

  [[nodiscard]] GemmOperands first_operands(const Rows& x) const {
    return {.x = x,
            .weight = experts_.first,
            .out = scratch_.hidden,
            .bias = floats_at(experts_.first_bias),
            .sorted = scratch_.sorted,
            .clamp = experts_.clamp,
            .shared = experts_.folds_shared() ? &experts_.shared->first : nullptr,
            .order = input_order()};
  }

  [[nodiscard]] GemmOperands down_operands(const Rows& out) const {
    const kernels::SortedSlots& sorted = scratch_.sorted;
    const kernels::TileCut second = down_tiles();
    return {.x = scratch_.hidden,
            .weight = experts_.down,
            .out = out,
            .bias = floats_at(experts_.down_bias),
            .sorted = second.tokens == 0
                          ? sorted
                          : kernels::SortedSlots{second.count, second.tiles, nullptr, sorted.slots},
            .shared = experts_.folds_shared() ? &experts_.shared->down : nullptr,
            .order = {{.tile_count = sorted.tile_count,
                       .tiles = sorted.tiles,
                       .row_count = sorted.row_count}}};
  }

  [[nodiscard]] kernels::GivenSortParams routing_params(const kernels::SortParams& sort) const {
    return gpu::routing_params(op_, operands_, sort, scratch_.logits, scratch_.weights);
  }

  [[nodiscard]] int factored_slots() const { return experts_.weights_on_input ? op_.top_k : 0; }
  [[nodiscard]] int row_pieces() const {
    return static_cast<int>(scratch_.results.stride / kernels::kCombineColumns);
  }
  /// The first result row of a shared expert with GEMMs of its own. It follows all the sorted rows.
  [[nodiscard]] int spare_row() const { return static_cast<int>(x_.count * op_.top_k); }

  [[nodiscard]] Rows shared_results() const {
    Rows spare = scratch_.results;
    spare.data = static_cast<u16*>(spare.data) + spare_row() * spare.stride;
    spare.count = x_.count;
    return spare;
  }

  [[nodiscard]] kernels::TileCut down_tiles() const {
    const kernels::Tiling& down = kernels_.down_.plan.tiling;
    return {down.tokens == kernels_.first_.plan.tiling.tokens ? 0 : down.tokens, down.token_step,
            scratch_.down_tiles.count, scratch_.down_tiles.tiles};
  }

  /// A local token is read once, and written to each of its slots' rows.
  [[nodiscard]] RowOrder input_order() const {
    if (!op_.local() || experts_.first.layout.encoding.reordered) return {scratch_.sorted};
    return {{.factors = scratch_.sorted.factors}, scratch_.positions, op_.token_slots()};
  }

  /// The sorted rows borrow the memory of the experts' results, which come later.
  [[nodiscard]] Rows permute() const {
    const kernels::PermuteParams params = {.x = static_cast<const u16*>(x_.data),
                                           .x_stride = x_.stride,
                                           .positions = scratch_.positions,
                                           .tokens = static_cast<int>(x_.count),
                                           .token_slots = op_.token_slots(),
                                           .rows = static_cast<u16*>(scratch_.results.data),
                                           .row_pieces = row_pieces()};
    launch(*kernels_.permute_, params, stream_);
    return scratch_.results;
  }

  [[nodiscard]] kernels::SortParams sort_params(const Rows& ids, const Rows& weights) const {
    const kernels::Tiling& tiling = kernels_.first_.plan.tiling;
    return {.ids = ids.data,
            .wide_ids = ids.dtype == DType::Int64,
            .slots = static_cast<int>(x_.count * op_.token_slots()),
            .token_slots = op_.token_slots(),
            .experts = static_cast<int>(op_.with_shared ? experts_.grouped() : experts_.count()),
            .tile_tokens = tiling.tokens,
            .token_step = tiling.token_step,
            .sorted = scratch_.sorted,
            .second = down_tiles(),
            .positions = scratch_.positions,
            .spare_row = op_.with_shared ? spare_row() : -1,
            .weights = any_floats(weights),
            .factored_slots = factored_slots(),
            .totals = operands_.arrivals.totals};
  }

  const ExpertKernels& kernels_;
  const ExpertsOp& op_;
  const PackedExperts& experts_;
  const ExpertsOperands& operands_;
  const Rows& x_;
  Stream stream_;
  Scratch scratch_;
  Arena gemm_scratch_;
};

std::size_t experts_scratch_bytes(const ExpertsOp& op, i64 tokens, const Numerics& numerics) {
  Arena counter;
  const Scratch scratch(counter, op, tokens);
  // A plan is for the tokens' bucket, whose slots may be enough for 8 bits where these are not.
  // Rows from other ranks may be in 8 bits however few they are.
  const i64 planned = std::max(plan::bucket(tokens), op.local() ? 0 : plan::kFewestQuantizedRows);
  const PackedExperts& experts = op.experts;
  const i64 shared_width = runs_shared_apart(op) ? experts.shared->down.layout.columns : 0;
  std::size_t reordered = 0;
  for (const quant::PackedWeight* weight : {&experts.first, &experts.down})
    reordered =
        std::max(reordered, reorder_scratch_bytes(weight->layout, tokens * op.token_slots()));
  if (runs_shared_apart(op)) {
    for (const quant::PackedWeight* weight : {&experts.shared->first, &experts.shared->down})
      reordered =
          std::max(reordered, reorder_scratch_bytes(weight->layout, tokens) +
                                  predecode_scratch_bytes(numerics, weight->layout, tokens));
  }
  const std::size_t quantized =
      std::max(gemm_scratch_bytes(numerics, planned * op.token_slots(),
                                  std::max(experts.hidden(), experts.intermediate())),
               gemm_scratch_bytes(numerics, planned, shared_width));
  return counter.used() +
         std::max(reordered + quantized, fused_scratch_bytes(op, tokens, numerics));
}

ExpertsKey::ExpertsKey(const ExpertsOp& op, const BatchKind& batch)
    : batch(batch),
      first(op.experts.first.layout),
      down(op.experts.down.layout),
      activation(op.experts.activation),
      source(op.source),
      top_k(op.top_k),
      global_experts(op.global_experts),
      with_shared(op.with_shared),
      weights_on_input(op.experts.weights_on_input),
      first_bias(op.experts.first_bias != nullptr),
      down_bias(op.experts.down_bias != nullptr) {
  if (op.experts.shared) {
    shared_first = WeightKey(op.experts.shared->first.layout);
    shared_down = WeightKey(op.experts.shared->down.layout);
  }
  if (op.logits() != nullptr) logits = WeightKey(op.logits()->weight.layout);
  if (op.router != nullptr) scoring = op.router->gating.scoring;
}

ExpertKernels::ExpertKernels(const KernelStore& store, const ExpertsOp& op, const BatchKind& batch,
                             const KernelOf& kernel_of)
    : hardware_(store.hardware()), gemm_hardware_(hardware_) {
  const PackedExperts& experts = op.experts;
  const auto dense = [&](const GemmKind& kind, const quant::PackedWeight& weight) {
    return make_gemm(kind, weight.layout, store.plan_for(kind, weight.layout, batch.tokens),
                     kernel_of);
  };
  GemmKind first = {batch.dtype, RowMap::Dense,    experts.activation, Weights::Packed,
                    {},          kIntermediateType};
  GemmKind down = {kIntermediateType, RowMap::Dense, Epilogue::Store};
  if (runs_shared_apart(op)) {
    shared_first_ = dense(first, experts.shared->first);
    shared_down_ = dense(down, experts.shared->down);
  }
  if (op.logits() != nullptr)
    few_logits_ = logits_kernel(store, *op.logits(), batch.dtype, batch.tokens);
  if (const auto fused = plan::plan_fused(op, batch.tokens, store.numerics(), hardware_)) {
    fused_.emplace(op, batch.out_dtype, *fused, few_logits_.value_or(LogitsKernel{batch.dtype}),
                   kernel_of);
    return;
  }

  if (few_logits_) {
    logits_.kernel = kernel_of(few_logits_->source());
  } else if (op.logits() != nullptr) {
    logits_ = dense(logits_kind(batch.dtype), op.logits()->weight);
  }
  first.row_map = RowMap::Gathered;
  first.experts = {experts.first_bias != nullptr, experts.weights_on_input, experts.folds_shared()};
  down.row_map = RowMap::Grouped;
  down.experts = {experts.down_bias != nullptr, false, experts.folds_shared()};
  const bool reorders_first = experts.first.layout.encoding.reordered;
  plan::ExpertProblems problems = plan::expert_problems(op, batch.tokens, store.numerics());
  if (batch.dtype == DType::UInt8) problems.first.operand = kernels::Operand::Fp8;
  const plan::ExpertPlans plans = plan::plan_experts(problems, hardware_);
  const bool in_windows = op.source == RowSource::Windows;
  if (plans.permutes) first.row_map = RowMap::Grouped;
  if (in_windows) down.row_map = RowMap::Returned;
  first_ = make_gemm(first, experts.first.layout, plans.first, kernel_of);
  down_ = make_gemm(down, experts.down.layout, plans.down, kernel_of);

  if (op.router != nullptr) {
    const SelectKernel select = select_kernel(op);
    if (selects_in_sort(experts.count(), batch.tokens, hardware_)) {
      select_and_sort_ = kernel_of(SelectAndSortKernel{select, experts.grouped()}.source());
    } else {
      select_ = kernel_of(select.source());
    }
  }
  if (!in_windows &&
      (op.router == nullptr || !selects_in_sort(experts.count(), batch.tokens, hardware_)))
    sort_ = kernel_of(sort_kernel(op).source());
  if (plans.permutes && !reorders_first) permute_ = kernel_of(PermuteKernel::source());
  if (!in_windows)
    combine_ = kernel_of(CombineKernel{batch.out_dtype, op.token_slots(), !op.local()}.source());
}

std::vector<cuda::KernelSource> ExpertKernels::sources(const KernelStore& store,
                                                       const ExpertsOp& op,
                                                       const BatchKind& batch) {
  std::vector<cuda::KernelSource> sources;
  const ExpertKernels unloaded(store, op, batch, listing(sources));
  return sources;
}

ExpertKernels ExpertKernels::load(const KernelStore& store, const ExpertsOp& op,
                                  const BatchKind& batch) {
  const int device = store.device();
  // Kernels for received rows are already loaded. Loading now could stall a waiting rank.
  if (op.local()) cuda::preload(device, sources(store, op, batch));
  ExpertKernels loaded(store, op, batch, loading(device));
  // These blocks wait for no other rank, so they may exceed a share of the GPU. With twice as many,
  // the SMs of a rank that has little to do help one that has much.
  if (!op.local())
    loaded.gemm_hardware_.sms =
        std::min(2 * store.hardware().sms, cuda::capabilities(device).sm_count);
  return loaded;
}

void ExpertKernels::run(const ExpertsOp& op, const ExpertsOperands& operands,
                        backend::Call call) const {
  const Run run(*this, op, operands, call);
  if (fused_) return run.fused(*fused_);
  if (op.logits() != nullptr) run.logits(*op.logits());
  if (op.router != nullptr) {
    run.select_and_sort(*op.router);
  } else {
    run.sort(operands.ids, operands.weights);
  }
  run.grouped_gemms();
  if (runs_shared_apart(op)) run.shared_gemms(*op.experts.shared);
  if (combine_ != nullptr) run.combine();
}

}  // namespace turnout::gpu
