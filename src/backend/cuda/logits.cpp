#include "backend/cuda/logits.hpp"

#include <algorithm>

#include "backend/cuda/kernels/fused/params.cuh"
#include "backend/cuda/plan/planner.hpp"
#include "backend/cuda/source.hpp"

namespace turnout::gpu {
namespace {

i64 row_blocks(const quant::Layout& weight) { return ceil_div(weight.rows, kernels::kLogitRows); }

i64 logit_blocks(const quant::Layout& weight, i64 tokens, int pairs) {
  return row_blocks(weight) * ceil_div(tokens, 2 * pairs);
}

/// It starts and ends sooner than the GEMM, but each block reads whole rows of x and of the weight.
bool beats_the_gemm(const quant::Layout& weight, i64 tokens, const plan::Hardware& hardware) {
  constexpr i64 kMostColumnsAnSm = 4096;
  // A narrower block takes no less time.
  const i64 columns = std::max(weight.columns, kMostColumnsAnSm / 2);
  return logit_blocks(weight, tokens, kernels::kMaxLogitPairs) * columns <=
         kMostColumnsAnSm * hardware.sms;
}

}  // namespace

cuda::KernelSource LogitsKernel::source() const {
  return kernel_source("turnout_logits", "fused/logits.cuh", kernels::kFusedBound, "LogitsParams",
                       concat("logits_and_clear<", half_name(dtype), ", ", pairs, '>'),
                       kernels::kLogitSharedBytes, 1);
}

std::optional<LogitsKernel> logits_kernel(const KernelStore& store,
                                          const backend::LogitWeights& weights, DType dtype,
                                          i64 tokens) {
  const quant::Layout& layout = weights.weight.layout;
  tokens = plan::bucket(tokens);  // As a layer has them.
  if (store.numerics().batch_invariant || !kernels::is_fused_width(layout.columns) ||
      (tokens > kernels::kMaxFusedTokens && !beats_the_gemm(layout, tokens, store.hardware()))) {
    return std::nullopt;
  }
  LogitsKernel kernel = {dtype};
  while (kernel.pairs < kernels::kMaxLogitPairs && 2 * i64{kernel.pairs} < tokens &&
         logit_blocks(layout, tokens, kernel.pairs) > store.hardware().sms) {
    kernel.pairs *= 2;
  }
  return kernel;
}

void launch(const cuda::Kernel& kernel, const LogitsKernel& config, const LogitsOperands& operands,
            Stream stream) {
  constexpr std::size_t kMostClearers = 128;
  const auto& [weights, x, logits, cleared] = operands;
  constexpr std::size_t kBytesABlock = 16 << 10;
  kernels::LogitsParams params;
  if (weights != nullptr) {
    const quant::Layout& layout = weights->weight.layout;
    params = {.weight = weights->weight.data,
              .row_scales = row_scales_of(weights->weight),
              .bias = weights->bias,
              .chunks = static_cast<u32>(layout.chunks()),
              .rows = static_cast<u32>(layout.rows),
              .logit_blocks = static_cast<u32>(logit_blocks(layout, x.count, config.pairs)),
              .row_blocks = kernels::Divisor(static_cast<u32>(row_blocks(layout))),
              .borrowed_weight = weights->weight.borrowed,
              .x = static_cast<const u8*>(x.data),
              .x_stride_bytes = static_cast<u32>(x.stride * 2),
              .hidden = static_cast<u32>(x.width),
              .tokens = static_cast<u32>(x.count),
              .logits = static_cast<float*>(logits.data),
              .logits_stride = static_cast<u32>(logits.stride)};
  }
  params.cleared = cleared.data();
  params.cleared_pieces = static_cast<u32>(cleared.size() / 16);
  const auto clearers =
      static_cast<i64>(std::min(ceil_div(cleared.size(), kBytesABlock), kMostClearers));
  launch_with_pdl(kernel, params.logit_blocks + clearers, kernels::kLogitThreads, &params, stream);
}

}  // namespace turnout::gpu
