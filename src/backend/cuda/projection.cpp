#include "backend/cuda/projection.hpp"

#include <algorithm>
#include <array>
#include <cstdint>
#include <numeric>
#include <optional>
#include <tuple>

#include "backend/cuda/kernels/post_op/params.cuh"
#include "backend/cuda/projection_gemvs.hpp"
#include "backend/cuda/source.hpp"

namespace turnout::gpu {
namespace {

using backend::PostOp;
using backend::Projection;
using backend::Target;

Epilogue epilogue_of(const backend::ProjectionSteps& steps, std::span<const Target> targets) {
  if (steps.epilogue != Epilogue::Split) return steps.epilogue;
  if (targets[0].out.dtype == DType::Float32) return Epilogue::StoreFloat32;
  return targets.size() > 1 || targets[0].first_row > 0 ? Epilogue::Split : Epilogue::Store;
}

/// One launch, for targets of one encoding and output type. Returns its main loop.
kernels::Loop multiply(const KernelStore& store, const Rows& x,
                       const backend::ProjectionSteps& steps, std::span<const Target> targets,
                       backend::Call call) {
  quant::Layout joined = targets[0].weight.layout;
  plan::TargetPanels panels = {};
  std::optional<i64> first_row;
  if (steps.epilogue == Epilogue::Split) {
    first_row = targets[0].first_row;
    std::ranges::transform(targets, panels.begin(), &Target::panels);
    joined.rows = std::reduce(panels.begin(), panels.end()) * quant::kPanelRows;
  }
  if (targets.size() == 1) panels = {};
  const Gemm& gemm =
      store.gemm({x.dtype, RowMap::Dense, epilogue_of(steps, targets)}, joined, x.count, panels);
  const auto is_another = [&](const Target& target) {
    return target.weight.data != targets[0].weight.data;
  };
  if (gemm.predecode != nullptr && std::ranges::any_of(targets, is_another)) {
    // The workspace holds one decoded weight.
    for (const Target& target : targets) multiply(store, x, steps, {&target, 1}, call);
    return gemm.plan.tiling.loop;
  }
  launch(gemm,
         {.x = x,
          .weight = targets[0].weight,
          .out = targets[0].out,
          .first_row = first_row,
          .further = targets.subspan(1)},
         store.hardware(), call);
  return gemm.plan.tiling.loop;
}

/// Whether every row that the post-op reads or writes is whole, aligned 16-byte pieces.
bool is_in_pieces(const backend::PostOpParams& params) {
  const backend::CausalConvInputs& causal = params.causal;
  std::uintptr_t addresses = 0;
  for (const void* data : std::initializer_list<const void*>{
           params.in, params.out, causal.taps.data, causal.state, params.grouped.base.data}) {
    addresses |= reinterpret_cast<std::uintptr_t>(data);
  }
  const i64 counts = params.width | params.in_stride | params.out_stride | causal.state_strides[0] |
                     causal.state_strides[1];
  return addresses % 16 == 0 && counts % kernels::kPostOpPiece == 0 &&
         (causal.state == nullptr || causal.state_strides[2] == 1);
}

}  // namespace

cuda::KernelSource PostOpKernel::source() const {
  constexpr std::array kNames = {"", "CausalConvOp", "GroupedConvOp", "SwiGluOp"};
  return kernel_source(
      "turnout_post_op", "post_op/post_op.cuh", kernels::kPostOpThreads, "PostOpKernelParams",
      concat("run_post_op<backend::", kNames.at(static_cast<std::size_t>(post_op)), ", ",
             half_name(dtype), float32_input ? ", float, " : ", u16, ", columns, ">"),
      0, 1);
}

void run_post_op(const KernelStore& store, PostOp post_op, DType dtype,
                 const backend::PostOpParams& params, Stream stream, bool follows_product,
                 bool launches_early) {
  // A long run reads its coefficients and its first neighbours once, but the card must be full.
  constexpr i64 kLongestRun = 32;
  constexpr i64 kBlocksPerSm = 3;
  const int columns = is_in_pieces(params) ? kernels::kPostOpPiece : 1;
  const i64 run_blocks = ceil_div(i64{params.width}, kernels::kPostOpThreads * columns);
  const i64 run = std::clamp<i64>(
      ceil_div(params.tokens * run_blocks, store.hardware().sms * kBlocksPerSm), 1, kLongestRun);
  const kernels::PostOpKernelParams launched = {params, static_cast<int>(run), follows_product,
                                                launches_early};
  launch_with_pdl(store.kernel(PostOpKernel{post_op, dtype, params.float32_input, columns}),
                  ceil_div(i64{params.tokens}, run) * run_blocks, kernels::kPostOpThreads,
                  &launched, stream);
}

void project(const KernelStore& store, const Rows& x, const Projection& projection,
             backend::Call call) {
  if (try_projection_gemv(store, x, projection, call.stream)) return;
  const backend::ProjectionSteps steps(projection, call.scratch);
  const std::span<const Target> targets = steps.targets();
  const auto kind = [](const Target& target) {
    return std::tuple(target.weight.layout.encoding, target.out.dtype, target.weight.order());
  };
  kernels::Loop loop{};
  if (std::ranges::count(targets, kind(targets[0]), kind) < std::ssize(targets)) {
    // A kernel has one decoder, one output type and one order of its input.
    for (const Target& target : targets) loop = multiply(store, x, steps, {&target, 1}, call);
  } else {
    loop = multiply(store, x, steps, targets, call);
  }
  if (steps.post_op == PostOp::None) return;
  // A GEMV that started beside the last one and the post-op would pile its blocks on a few SMs.
  const bool early = loop == kernels::Loop::Mma;
  run_post_op(store, steps.post_op, x.dtype, steps.step, call.stream, true, early);
}

}  // namespace turnout::gpu
