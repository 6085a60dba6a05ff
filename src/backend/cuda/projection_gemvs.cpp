#include "backend/cuda/projection_gemvs.hpp"

#include <algorithm>
#include <optional>

#include "backend/cuda/kernels/gemv/params.cuh"
#include "backend/cuda/kernels/post_op/params.cuh"
#include "backend/cuda/plan/gemv.hpp"
#include "backend/cuda/source.hpp"

namespace turnout::gpu {
namespace {

using backend::PostOp;

/// The plan for so many rows of `weight`, if it is a GEMV.
std::optional<plan::GemmPlan> gemv_plan(const KernelStore& store, const Rows& x,
                                        quant::Layout weight, i64 rows,
                                        Epilogue epilogue = Epilogue::Store) {
  if (weight.encoding.reordered) return std::nullopt;
  weight.rows = rows;
  plan::GemmProblem problem = problem_of({x.dtype, RowMap::Dense, epilogue}, weight, x.count);
  problem.numerics = store.numerics();
  const auto plan = plan::plan_gemv(problem, store.hardware());
  // With more tokens, the steps that follow need the registers.
  return plan && x.count > 2 ? plan::gemv_with(plan::kFewGemvWarps, problem, store.hardware())
                             : plan;
}

bool try_convolving(const KernelStore& store, const Rows& x, const backend::Projection& projection,
                    Stream stream) {
  const backend::Target& first = projection.targets[0];
  i64 panels = 0;
  for (const backend::Target& target : projection.targets) panels += target.panels();
  const auto plan = gemv_plan(store, x, first.weight.layout, panels * quant::kPanelRows);
  if (!plan || first.first_row > 0) return false;
  const ProjectionGemv gemv = {projection.conv, x.dtype, first.weight.layout.encoding,
                               plan->tiling};
  const GemmOperands operands = {.x = x,
                                 .weight = first.weight,
                                 .out = first.out,
                                 .first_row = 0,
                                 .further = projection.targets.subspan(1)};
  kernels::GemvConvParams params = {params_of(operands, *plan),
                                    between({}, projection.step, first.out)};
  params.gemm.targets[0].out_width = 0;
  const int threads = plan->tiling.consumer_threads() + gemv.conv_threads();
  cuda::launch(store.kernel(gemv),
               deal_items(params.gemm, first.weight, threads, 1, store.hardware()), &params,
               stream);
  return true;
}

/// In place of the gated GEMV, where the busiest SM then has fewer tiles.
bool try_gate_beside_up(const KernelStore& store, const Rows& x, const backend::Target& target,
                        Stream stream) {
  const quant::Layout& weight = target.weight.layout;
  const i64 sms = store.hardware().sms;
  if (!store.hardware().clusters || sms < 2 ||
      !gemv_plan(store, x, weight, weight.rows, Epilogue::SwiGlu))
    return false;
  const auto plan = gemv_plan(store, x, weight, weight.rows);
  const i64 pairs = target.out.width / quant::kTileRows;
  const i64 most = ceil_div(pairs, sms / 2);
  if (!plan || most > plan->tiling.items / 2 || most >= 2 * ceil_div(pairs, sms)) return false;
  kernels::GemmParams params = params_of({x, target.weight, target.out}, *plan);
  cuda::launch(
      store.kernel(ProjectionGemv{PostOp::SwiGlu, x.dtype, weight.encoding, plan->tiling}),
      deal_items(params, target.weight, plan->tiling.consumer_threads(), 2, store.hardware()),
      &params, stream);
  return true;
}

}  // namespace

int ProjectionGemv::conv_threads() const {
  // Two items at a time, or one where more warps would leave the GEMV's too few registers.
  const int lines = tiling.tokens > 4 ? tiling.tokens : 2 * std::max(tiling.tokens, 2);
  return step == PostOp::SwiGlu ? 0 : lines * quant::kTileRows;
}

cuda::KernelSource ProjectionGemv::source() const {
  const auto with = [&](const std::string& name, const char* params, const std::string& more,
                        Epilogue epilogue) {
    return kernel_source(
        "turnout_" + name, "post_op/" + name + ".cuh", tiling.consumer_threads() + conv_threads(),
        params, concat(name, "<Spec", more, '>'), kernels::gemv_shared_bytes(tiling, encoding),
        tiling.blocks_per_sm, spec_text({dtype, RowMap::Dense, epilogue}, encoding, tiling));
  };
  if (step == PostOp::SwiGlu) return with("gemv_swiglu", "GemmParams", "", Epilogue::Store);
  const char* const cells = step == PostOp::CausalConv ? "CausalCells" : "GroupedCells";
  return with("gemv_conv", "GemvConvParams", concat(", kernels::", cells, ", ", conv_threads()),
              Epilogue::Split);
}

bool try_projection_gemv(const KernelStore& store, const Rows& x,
                         const backend::Projection& projection, Stream stream) {
  if (projection.conv != PostOp::None) return try_convolving(store, x, projection, stream);
  return projection.epilogue == Epilogue::SwiGlu && projection.post_op() == PostOp::None &&
         try_gate_beside_up(store, x, projection.targets[0], stream);
}

}  // namespace turnout::gpu
