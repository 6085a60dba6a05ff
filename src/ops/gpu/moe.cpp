#include "ops/gpu/moe.hpp"

#include "ops/gpu/moe_kernels.hpp"
#include "plan/planner.hpp"

namespace turnout::gpu {
namespace {

using format::PackedLayer;

/// A call's intermediate results.
struct Scratch {
  Rows logits;
  Rows ids;
  Rows weights;
  kernels::SortedSlots sorted;
  int* positions;
  Rows hidden;
  Rows expert_out;

  Scratch(Arena& arena, const PackedLayer& layer, i64 tokens, DType dtype) {
    const i64 slots = tokens * layer.top_k;
    const auto rows = [&](DType type, i64 count, i64 width) {
      return Rows{arena.take<u8>(count * width * static_cast<i64>(size_of(type))), type, count,
                  width, width};
    };
    // Widths are padded to what the kernels store whole.
    logits = rows(DType::Float32, tokens, round_up(layer.router.layout.rows, 2));
    ids = rows(DType::Int32, tokens, layer.top_k);
    weights = rows(DType::Float32, tokens, layer.top_k);
    sorted.tile_count = arena.take<int>(1);
    sorted.tiles = arena.take<kernels::TokenTile>(
        plan::max_tiles(plan::expert_problems(layer, tokens).down, format::kFragmentTokens));
    sorted.sources = arena.take<int>(slots);
    positions = arena.take<int>(slots);
    hidden = rows(dtype, slots, layer.gate_up.layout.rows / 2);
    expert_out = rows(dtype, slots, round_up(layer.hidden(), kernels::kCombineColumns));
  }
};

struct Plans {
  plan::GemmPlan router;
  plan::ExpertPlans experts;

  Plans(const plan::Hardware& hardware, const PackedLayer& layer, i64 tokens)
      : router(plan::plan_gemm(
            {.weight = layer.router.layout, .rows = tokens, .float32_output = true}, hardware)),
        experts(plan::plan_experts(plan::expert_problems(layer, tokens), hardware)) {}
};

}  // namespace

/// One call's steps.
class MoeKernels::Run {
 public:
  Run(const MoeKernels& kernels, const Rows& x, const PackedLayer& layer, format::Call& call)
      : scratch(call.scratch, layer, x.count, x.dtype),
        kernels_(kernels),
        x_(x),
        layer_(layer),
        stream_(call.stream) {}

  void logits() const { gemm(kernels_.router_, {x_, layer_.router, scratch.logits}); }

  void select(const Rows& ids, const Rows& weights) const {
    launch(*kernels_.select_, select_params(ids, weights), stream_);
  }

  void sort(const Rows& ids) const {
    launch(*kernels_.sort_, sort_params(ids), kernels_.hardware_, stream_);
  }

  void select_and_sort() const {
    if (kernels_.select_and_sort_ == nullptr) {
      select(scratch.ids, scratch.weights);
      sort(scratch.ids);
    } else {
      launch(*kernels_.select_and_sort_,
             {select_params(scratch.ids, scratch.weights), sort_params(scratch.ids)}, stream_);
    }
  }

  void experts(const Rows& weights, const Rows& out) const {
    gemm(kernels_.gate_up_, {kernels_.spread_ == nullptr ? x_ : spread(),
                             layer_.gate_up,
                             scratch.hidden,
                             {},
                             scratch.sorted});
    gemm(kernels_.down_, {scratch.hidden, layer_.down, scratch.expert_out, {}, scratch.sorted});
    const kernels::CombineParams params = {
        .rows = static_cast<const u16*>(scratch.expert_out.data),
        .row_pieces = static_cast<int>(scratch.expert_out.stride / kernels::kCombineColumns),
        .positions = scratch.positions,
        .weights = any_floats(weights),
        .tokens = static_cast<int>(x_.count),
        .out = static_cast<u16*>(out.data),
        .out_stride = out.stride,
        .width = static_cast<int>(out.width)};
    launch(*kernels_.combine_, params, stream_);
  }

  const Scratch scratch;

 private:
  void gemm(const Gemm& gemm, const GemmOperands& operands) const {
    launch(gemm, operands, kernels_.hardware_, stream_);
  }

  /// The sorted rows borrow the memory of the experts' results, which come later.
  [[nodiscard]] Rows spread() const {
    const Rows& rows = scratch.expert_out;
    const kernels::SpreadParams params = {
        .x = static_cast<const u16*>(x_.data),
        .x_stride = x_.stride,
        .positions = scratch.positions,
        .tokens = static_cast<int>(x_.count),
        .top_k = layer_.top_k,
        .rows = static_cast<u16*>(rows.data),
        .row_pieces = static_cast<int>(rows.stride / kernels::kCombineColumns)};
    launch(*kernels_.spread_, params, stream_);
    return rows;
  }

  [[nodiscard]] kernels::SelectParams select_params(const Rows& ids, const Rows& weights) const {
    return {.logits = static_cast<const float*>(scratch.logits.data),
            .logits_stride = scratch.logits.stride,
            .parts = layer_.router_parts,
            .experts = static_cast<int>(layer_.experts()),
            .tokens = static_cast<int>(x_.count),
            .top_k = layer_.top_k,
            .renormalize = layer_.renormalize,
            .ids = static_cast<int*>(ids.data),
            .weights = static_cast<float*>(weights.data)};
  }

  [[nodiscard]] kernels::SortParams sort_params(const Rows& ids) const {
    const format::Tiling& tiling = kernels_.gate_up_.plan.tiling;
    return {.ids = ids.data,
            .wide_ids = ids.dtype == DType::Int64,
            .slots = static_cast<int>(x_.count * layer_.top_k),
            .top_k = layer_.top_k,
            .experts = static_cast<int>(layer_.experts()),
            .tile_tokens = tiling.tokens,
            .token_step = tiling.token_step,
            .sorted = scratch.sorted,
            .positions = scratch.positions};
  }

  const MoeKernels& kernels_;
  const Rows& x_;
  const PackedLayer& layer_;
  Stream stream_;
};

std::size_t moe_scratch_bytes(const PackedLayer& layer, i64 tokens) {
  Arena counter;
  const Scratch scratch(counter, layer, tokens, DType::BFloat16);
  return counter.used();
}

std::vector<cuda::KernelSource> MoeKernels::sources(const plan::Hardware& hardware,
                                                    const PackedLayer& layer, DType dtype,
                                                    i64 tokens) {
  const Plans plans(hardware, layer, tokens);
  const RowMap input = plans.experts.spreads ? RowMap::Grouped : RowMap::Gathered;
  std::vector<cuda::KernelSource> sources = {
      gemm_source({dtype, RowMap::Dense, Epilogue::StoreFloat32}, layer.router.layout.encoding,
                  plans.router.tiling),
      gemm_source({dtype, input, Epilogue::SwiGlu}, layer.gate_up.layout.encoding,
                  plans.experts.gate_up.tiling),
      gemm_source({dtype, RowMap::Grouped, Epilogue::Store}, layer.down.layout.encoding,
                  plans.experts.down.tiling),
      select_source(layer.experts()),
      sort_source(layer.experts()),
      combine_source(dtype, layer.top_k)};
  if (plans.experts.spreads) sources.push_back(spread_source());
  if (selects_in_sort(layer.experts(), tokens, hardware)) {
    sources.push_back(select_and_sort_source(layer.experts()));
  }
  return sources;
}

MoeKernels::MoeKernels(int device, const plan::Hardware& hardware, const PackedLayer& layer,
                       DType dtype, i64 tokens)
    : hardware_(hardware) {
  const std::vector<cuda::KernelSource> all = sources(hardware, layer, dtype, tokens);
  cuda::preload(device, all);
  auto source = all.begin();
  const auto next = [&] { return source == all.end() ? nullptr : &cuda::load(device, *source++); };
  const Plans plans(hardware, layer, tokens);
  router_ = {plans.router, next()};
  gate_up_ = {plans.experts.gate_up, next()};
  down_ = {plans.experts.down, next()};
  select_ = next();
  sort_ = next();
  combine_ = next();
  if (plans.experts.spreads) spread_ = next();
  select_and_sort_ = next();
}

void MoeKernels::route(const Rows& x, const PackedLayer& layer, const Rows& ids,
                       const Rows& weights, format::Call call) const {
  const Run run(*this, x, layer, call);
  run.logits();
  run.select(ids, weights);
}

void MoeKernels::experts(const Rows& x, const PackedLayer& layer, const Rows& ids,
                         const Rows& weights, const Rows& out, format::Call call) const {
  const Run run(*this, x, layer, call);
  run.sort(ids);
  run.experts(weights, out);
}

void MoeKernels::moe(const Rows& x, const PackedLayer& layer, const Rows& out,
                     format::Call call) const {
  const Run run(*this, x, layer, call);
  run.logits();
  run.select_and_sort();
  run.experts(run.scratch.weights, out);
}

}  // namespace turnout::gpu
