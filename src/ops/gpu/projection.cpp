#include "ops/gpu/projection.hpp"

#include <algorithm>
#include <array>
#include <string>

#include "kernels/mix/params.cuh"
#include "ops/gpu/source.hpp"

namespace turnout::gpu {
namespace {

using format::Mixer;
using format::Projection;
using format::Target;

Epilogue epilogue_of(const format::ProjectionSteps& steps, std::size_t targets) {
  if (steps.kind == Projection::Kind::Add) return Epilogue::Add;
  if (steps.kind == Projection::Kind::SwiGlu) return Epilogue::SwiGlu;
  if (steps.mixer == Mixer::SwiGlu) return Epilogue::StoreFloat32;
  if (steps.mixer == Mixer::CausalConv) return Epilogue::SplitAndCausalConv;
  if (steps.mixer == Mixer::GroupedConv) return Epilogue::SplitAndGroupedConv;
  return targets > 1 ? Epilogue::Split : Epilogue::Store;
}

/// One launch, for targets of one encoding. Returns whether it has run the mixer too.
bool multiply(const KernelStore& store, const Rows& x, const format::ProjectionSteps& steps,
              std::span<const Target> targets, Stream stream) {
  format::Layout joined = targets[0].weight.layout;
  if (targets.size() > 1) {
    joined.rows = 0;
    for (const Target& target : targets) joined.rows += target.panels() * format::kPanelRows;
  }
  const Gemm& gemm =
      store.gemm({x.dtype, RowMap::Dense, epilogue_of(steps, targets.size())}, joined, x.count);
  launch(gemm,
         {.x = x,
          .weight = targets[0].weight,
          .out = targets[0].out,
          .further = targets.subspan(1),
          .mix = &steps.mix},
         store.hardware(), stream);
  return gemm.mixes;
}

}  // namespace

cuda::KernelSource mixer_source(Mixer mixer, DType dtype) {
  constexpr std::array kNames = {"", "CausalConvMixer", "GroupedConvMixer", "SwiGluMixer"};
  return kernel_source("turnout_mix", "mix/mix.cuh", kernels::kMixThreads, "MixKernelParams",
                       std::string("mix<format::") + kNames.at(static_cast<std::size_t>(mixer)) +
                           ", " + half_name(dtype) + ">");
}

void mix(const KernelStore& store, Mixer mixer, DType dtype, const format::MixParams& params,
         Stream stream) {
  // A long run reads its coefficients and its first neighbours once, but the card must be full.
  constexpr i64 kLongestRun = 32;
  constexpr i64 kBlocksPerSm = 8;
  const i64 run_blocks = ceil_div(i64{params.width}, kernels::kMixThreads * kernels::kMixWidth);
  const i64 run = std::clamp<i64>(
      params.tokens * run_blocks / (store.hardware().sms * kBlocksPerSm), 1, kLongestRun);
  const kernels::MixKernelParams launched = {params, static_cast<int>(run)};
  launch_dependent(store.kernel(mixer_source, mixer, dtype),
                   ceil_div(i64{params.tokens}, run) * run_blocks, kernels::kMixThreads, &launched,
                   stream);
}

void project(const KernelStore& store, const Rows& x, const Projection& projection,
             format::Call call) {
  const format::ProjectionSteps steps(projection, call.scratch);
  const std::span<const Target> targets = steps.targets();
  if (targets.front().weight.layout.encoding != targets.back().weight.layout.encoding) {
    // A kernel has one decoder.
    for (const Target& target : targets) multiply(store, x, steps, {&target, 1}, call.stream);
  } else if (!multiply(store, x, steps, targets, call.stream) && steps.mixer != Mixer::None) {
    mix(store, steps.mixer, x.dtype, steps.mix, call.stream);
  }
}

}  // namespace turnout::gpu
