#include "backend/cuda/plan/gemv.hpp"

#include <algorithm>
#include <bit>
#include <cstdlib>

#include "backend/cuda/kernels/gemv/params.cuh"

namespace turnout::plan {
namespace {

int knob(const char* name, int value) {
  const char* text = std::getenv(name);
  return text ? std::atoi(text) : value;
}

/// CUDA keeps this much shared memory for each resident block.
constexpr int kReservedBytes = 1024;
/// Of all a block's warps together.
constexpr int kRingStages = 64;

/// Two blocks share an SM, so that each kernel loads weights while the one before it runs. A block
/// that takes just over half cannot share one with another of its own kernel, and leave one idle.
int budget(const Hardware& hardware, bool over_half) {
  return hardware.shared_bytes_per_sm / 2 + (over_half ? 1 : -1) * kReservedBytes - kReservedBytes;
}

std::optional<GemmPlan> fitted(const quant::Layout& weight, int inputs, int rows, int warps,
                               int items, int bytes) {
  const quant::Encoding& encoding = weight.encoding;
  if (weight.columns == 0 || weight.columns % quant::kChunkColumns != 0) return std::nullopt;
  kernels::Tiling tiling = {.loop = kernels::Loop::Gemv,
                            .tokens = rows,
                            .group_panels = inputs,
                            .k_groups = warps / quant::kPanelTiles,
                            .blocks_per_sm = 2,
                            .items = items};
  // Two pieces a stage halve the loop's overhead.
  for (const int chunks : {inputs == 1 && weight.chunks() % 2 == 0 ? 2 : 1, 1}) {
    tiling.group_chunks = chunks;
    for (tiling.stages = kRingStages / warps; tiling.stages > chunks; --tiling.stages) {
      if (kernels::gemv_shared_bytes(tiling, encoding) <= bytes) return GemmPlan{tiling};
    }
  }
  return std::nullopt;
}

/// Whether a GEMV's busiest block would take longer than the GEMM, by more than that takes to start
/// and to end. The constants are from an H200.
bool is_slower(const quant::Layout& weight, int inputs, int rows, const Hardware& hardware) {
  constexpr double kChunkCycles = 115;
  constexpr double kBytesPerCycle = 32;
  const bool narrow = weight.encoding.code_bits() < 8;
  const double streaming =
      static_cast<double>(weight.bytes()) / hardware.memory_bytes_per_second * hardware.clock_hertz;
  const i64 tiles = weight.panels() * quant::kPanelTiles;
  const double chunks =
      static_cast<double>(ceil_div(tiles / inputs, hardware.sms) * inputs * weight.chunks()) /
      quant::kPanelTiles;
  const int chunk_bytes = weight.encoding.chunk_bytes() +
                          quant::kPanelTiles * rows * kernels::kTokenChunkBytes / inputs;
  // Few blocks have more of L2 to themselves.
  const double feed = chunk_bytes / (kBytesPerCycle * (2 * tiles < hardware.sms ? 2 : 1));
  const double own =
      std::max(chunks * std::max(kChunkCycles, feed), streaming * (narrow ? 1 : 1.14));
  // The GEMM takes as long to start where it has to split K many ways. With wide codes it loads
  // more of its weights while the previous kernel runs.
  const double head_start = narrow || tiles <= hardware.sms ? 3500 : 800;
  return own > streaming + head_start;
}

}  // namespace

std::optional<GemmPlan> plan_gemv(const GemmProblem& problem, const Hardware& hardware) {
  constexpr i64 kMostForFewWarps = 12 << 20;
  const quant::Layout& weight = problem.weight;
  if (problem.numerics.batch_invariant || problem.rows > knob("DENSE", kernels::kFragmentTokens))
    return std::nullopt;
  const auto rows = static_cast<int>(std::bit_ceil(static_cast<u64>(problem.rows)));
  if (!knob("FORCE", 0) && is_slower(weight, problem.inputs, rows, hardware)) return std::nullopt;
  // Fewer warps start sooner, and more decode faster.
  const bool few =
      weight.encoding.code_bits() >= 8 || weight.bytes() < kMostForFewWarps || rows > 2;
  return fitted(weight, problem.inputs, rows, few ? 8 : 16, 16, budget(hardware, false));
}

std::optional<ExpertGemvs> plan_expert_gemvs(const backend::ExpertsOp& op, i64 tokens,
                                             const Numerics& numerics, const Hardware& hardware) {
  constexpr int kWarps = 16;
  constexpr i64 kMostSelected = 512;  // More logits do not fit a thread's registers.
  // Beyond this, the GEMMs' faster loop and their one read of each expert make up for their start.
  constexpr double kMostBytesAnSm = 750e3;
  const backend::PackedExperts& experts = op.experts;
  const i64 slots = tokens * op.token_slots();
  const double bytes =
      static_cast<double>(slots) *
      static_cast<double>(experts.first.layout.bytes() + experts.down.layout.bytes()) /
      static_cast<double>(std::max(op.global_experts, experts.count()));
  if (numerics.batch_invariant || !op.local() || tokens > knob("MOE", kWarps) ||
      slots > kernels::kMaxGemvSlots ||
      (!knob("FORCE", 0) && bytes > kMostBytesAnSm * hardware.sms) ||
      (op.with_shared && !experts.folds_shared()) ||
      (op.router != nullptr && experts.count() > kMostSelected)) {
    return std::nullopt;
  }
  const quant::Layout& weight = experts.first.layout;
  auto first =
      fitted(weight, traits_of(experts.activation).inputs, 1, kWarps, 32, budget(hardware, true));
  const auto down =
      fitted(experts.down.layout, 1, 1, kWarps, kernels::kMaxGemvSlots, budget(hardware, false));
  if (!first || !down) return std::nullopt;
  while (kernels::gemv_shared_bytes(first->tiling, weight.encoding) <=
         hardware.shared_bytes_per_sm / 2 - kReservedBytes) {
    ++first->tiling.items;
  }
  return ExpertGemvs{*first, *down};
}

}  // namespace turnout::plan
