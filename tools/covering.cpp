#include "covering.hpp"

#include <algorithm>
#include <array>
#include <numeric>
#include <utility>

#include "backend/common/layer.hpp"
#include "backend/cuda/copy.hpp"
#include "backend/cuda/fused_experts.hpp"
#include "backend/cuda/gather.hpp"
#include "backend/cuda/gemm.hpp"
#include "backend/cuda/kernels/post_op/params.cuh"
#include "backend/cuda/lookup.hpp"
#include "backend/cuda/moe_kernels.hpp"
#include "backend/cuda/packing.hpp"
#include "backend/cuda/plan/candidates.hpp"
#include "backend/cuda/plan/gemv.hpp"
#include "backend/cuda/projection.hpp"
#include "backend/cuda/projection_gemvs.hpp"
#include "backend/cuda/reorder.hpp"
#include "comm/collectives.hpp"
#include "comm/messages/rings.hpp"
#include "comm/tokens/token_exchange.hpp"
#include "moe/parallel/window_sort.hpp"
#include "quant/formats.hpp"

namespace turnout::gpu {
namespace {

using quant::Element;
using quant::Offset;
using quant::ScaleType;

constexpr auto kEncodings = std::to_array<quant::Encoding>({
    {Element::E2M1, ScaleType::E4M3, 4},
    {Element::Int8, ScaleType::Float16, 2},
    {Element::Int8, ScaleType::BFloat16, 1},
    {Element::Int8, ScaleType::Float32, 2},
    {Element::Int8, ScaleType::None, 0},
    {Element::E2M1, ScaleType::E8M0, 2},
    {Element::Int4, ScaleType::BFloat16, 1},
    {Element::Int4, ScaleType::Float32, 2, Offset::ZeroPoint},
    {Element::E4M3, ScaleType::BlockFloat32, 1},
    {Element::BFloat16, ScaleType::None, 0},
    {Element::Float16, ScaleType::None, 0},
    {Element::E4M3, ScaleType::E8M0, 2},
    {Element::Float32, ScaleType::None, 0},
});

/// Each width once, and between them each way to apply a scale and an offset.
constexpr auto kAffine = std::to_array<std::pair<quant::Encoding, DType>>({
    {{Element::UInt2, ScaleType::Float16, 1, Offset::ZeroPoint}, DType::BFloat16},
    {{Element::UInt3, ScaleType::BFloat16, 2, Offset::Bias}, DType::BFloat16},
    {{Element::UInt4, ScaleType::Float16, 1, Offset::Bias}, DType::Float16},
    {{Element::UInt5, ScaleType::BFloat16, 2, Offset::Bias}, DType::Float16},
    {{Element::UInt6, ScaleType::Float32, 2, Offset::Bias}, DType::BFloat16},
    {{Element::UInt8, ScaleType::Float32, 2, Offset::Bias}, DType::Float16},
});

constexpr auto kKinds = std::to_array<GemmKind>({
    {DType::BFloat16, RowMap::Dense, Epilogue::Store},
    {DType::BFloat16, RowMap::Gathered, Epilogue::SwiGlu},
    {DType::Float16, RowMap::Grouped, Epilogue::SwiGlu},
    {DType::BFloat16, RowMap::Grouped, Epilogue::Store},
    {DType::Float16, RowMap::Dense, Epilogue::StoreFloat32},
    {DType::Float16, RowMap::Dense, Epilogue::Add},
    {DType::Float16, RowMap::Dense, Epilogue::Split},
    {DType::Float16, RowMap::Scattered, Epilogue::Store},
    {DType::BFloat16, RowMap::Scattered, Epilogue::Store, Weights::AlongK},
    {DType::Float16, RowMap::Scattered, Epilogue::Store, Weights::AlongN},
    {DType::BFloat16, RowMap::Dense, Epilogue::SwiGlu},
    {DType::BFloat16, RowMap::Gathered, Epilogue::ClampedSwiGlu, Weights::Packed, {.bias = true}},
    {DType::Float16,
     RowMap::Gathered,
     Epilogue::SwiGlu,
     Weights::Packed,
     {.row_factors = true, .shared = true},
     DType::BFloat16},
    {DType::BFloat16,
     RowMap::Grouped,
     Epilogue::Store,
     Weights::Packed,
     {.bias = true, .shared = true}},
});

static_assert(std::gcd(kKinds.size(), kEncodings.size()) == 1, "their turns would fall into step");

std::vector<kernels::Tiling> tilings_of(const GemmKind& kind, const quant::Encoding& encoding,
                                        bool whole_chunks, const plan::Hardware& hardware) {
  const quant::Layout weight = {.encoding = encoding,
                                .columns = whole_chunks ? quant::kChunkColumns : 1};
  return plan::tilings(problem_of(kind, weight, 0), hardware);
}

struct GemmVariant {
  GemmKind kind;
  quant::Encoding encoding;
  kernels::Tiling tiling;
};

std::vector<GemmVariant> covering_gemms(const plan::Hardware& hardware) {
  std::vector<GemmVariant> variants;
  // Every decoder in both types, on the smallest wgmma tile, which keeps the most in flight.
  for (const quant::Encoding& encoding : kEncodings) {
    for (const DType dtype : {DType::BFloat16, DType::Float16}) {
      const GemmKind kind = {dtype, RowMap::Dense, Epilogue::Store};
      const std::vector<kernels::Tiling> tilings = tilings_of(kind, encoding, true, hardware);
      const auto tiling = std::ranges::find(tilings, kernels::Loop::Wgmma, &kernels::Tiling::loop);
      if (tiling != tilings.end()) variants.push_back({kind, encoding, *tiling});
    }
  }
  // The epilogue store warp has few registers for a scatter.
  const GemmKind returning = {DType::BFloat16, RowMap::Returned, Epilogue::Store};
  for (const kernels::Tiling& tiling : tilings_of(returning, kEncodings[0], true, hardware)) {
    if (tiling.tokens >= 144 || (tiling.tokens == 16 && tiling.row_groups == 2))
      variants.push_back({returning, kEncodings[0], tiling});
  }
  // Plain weights with rows that are in order.
  const GemmKind in_order = {DType::BFloat16, RowMap::Grouped, Epilogue::Store, Weights::AlongN};
  for (const kernels::Tiling& tiling : tilings_of(in_order, {}, true, hardware)) {
    if (tiling.tokens == 256 && tiling.staged) variants.push_back({in_order, {}, tiling});
  }
  // Kinds, encodings and feeds take turns as the tilings go by. Their counts have no common factor,
  // so their combinations vary too.
  const std::size_t turns =
      std::max(kKinds.size(), tilings_of(kKinds[0], kEncodings[0], true, hardware).size());
  for (std::size_t turn = 0; turn < turns; ++turn) {
    const GemmKind kind = kKinds.at(turn % kKinds.size());
    const quant::Encoding encoding = kind.weights == Weights::Packed
                                         ? kEncodings.at(turn % kEncodings.size())
                                         : quant::Encoding{};
    const std::vector<kernels::Tiling> tilings =
        tilings_of(kind, encoding, turn % 3 != 0, hardware);
    variants.push_back({kind, encoding, tilings.at(turn % tilings.size())});
  }
  // Each further activation, on the tiling with the most accumulators.
  for (const Epilogue activation :
       {Epilogue::GeGlu, Epilogue::GeGluTanh, Epilogue::Relu2, Epilogue::SoftcappedSwiGlu}) {
    const GemmKind kind = {DType::BFloat16, RowMap::Gathered, activation,
                           Weights::Packed, {.bias = true},   DType::BFloat16};
    const auto accumulators = [](const kernels::Tiling& tiling) {
      return tiling.tokens * tiling.group_panels;
    };
    variants.push_back(
        {kind, kEncodings[0],
         std::ranges::max(tilings_of(kind, kEncodings[0], true, hardware), {}, accumulators)});
  }
  if (!hardware.wgmma) return variants;
  // Each kind with an 8-bit operand, whose store warps have the most to do, on each tiling in turn.
  std::size_t turn = 0;
  for (const GemmKind& kind : kKinds) {
    plan::GemmProblem problem = problem_of(kind, {.columns = quant::kChunkColumns}, 0);
    problem.operand = kernels::Operand::Fp8;
    do {
      problem.weight.encoding = kEncodings.at(turn++ % kEncodings.size());
    } while (!kernels::has_fp8_operand(problem.weight.encoding));
    if (kind.weights != Weights::Packed || !plan::has_fp8_tilings(problem, hardware)) continue;
    const std::vector<kernels::Tiling> tilings = plan::tilings(problem, hardware);
    variants.push_back({kind, problem.weight.encoding, tilings.at(3 * turn % tilings.size())});
  }
  plan::GemmProblem ahead =
      problem_of(kKinds[0], predecoded({.encoding = {}, .columns = quant::kChunkColumns}), 0);
  ahead.operand = kernels::Operand::Fp8;
  variants.push_back(
      {kKinds[0], kernels::kPredecoded,
       std::ranges::max(plan::tilings(ahead, hardware), {}, &kernels::Tiling::tokens)});
  return variants;
}

void add_gemvs(const plan::Hardware& hardware, std::vector<cuda::KernelSource>& sources) {
  constexpr std::array kEpilogues = {Epilogue::Store, Epilogue::SwiGlu, Epilogue::Split,
                                     Epilogue::Add, Epilogue::StoreFloat32};
  for (std::size_t turn = 0; turn < kEncodings.size(); ++turn) {
    const quant::Encoding& encoding = kEncodings.at(turn);
    const quant::Layout weight = {.encoding = encoding, .rows = 128, .columns = 128};
    const DType dtype = turn % 2 == 0 ? DType::BFloat16 : DType::Float16;
    const GemmKind dense = {dtype, RowMap::Dense, kEpilogues.at(turn % kEpilogues.size())};
    const int warps = turn % 3 == 0 ? plan::kManyGemvWarps : plan::kFewGemvWarps;
    if (const auto plan =
            plan::gemv_with(warps, problem_of(dense, weight, 1 << turn % 5), hardware))
      sources.push_back(gemm_source(dense, encoding, plan->tiling));
  }
}

/// With each source of slots and each feature, as the encodings go by. Each decoder is scheduled
/// differently, so each needs the check of its machine code.
void add_fused_layers(const plan::Hardware& hardware, std::vector<cuda::KernelSource>& sources) {
  static constexpr float kBias = 0;
  constexpr std::array kScorings = {backend::Scoring::Softmax, backend::Scoring::SigmoidGroups,
                                    backend::Scoring::SigmoidInput};
  std::vector<quant::Encoding> encodings(kEncodings.begin(), kEncodings.end());
  encodings.push_back(kAffine[1].first);
  for (std::size_t turn = 0; turn < encodings.size(); ++turn) {
    const bool odd = turn % 2 == 1;
    const i64 count = odd ? 512 : 128;
    const i64 width = odd ? 4096 : 128;
    const quant::Encoding& encoding = encodings[turn];
    const backend::PackedExperts experts = {
        .first = {nullptr, {encoding, 0, count, 2 * width, 128}},
        .down = {nullptr, {encoding, 0, count, 128, width}},
        .weights_on_input = turn == 2,
        .first_bias = odd ? &kBias : nullptr,
        .down_bias = odd ? &kBias : nullptr};
    const backend::PackedRouter router = {{{nullptr, {.rows = count, .columns = 128}}, count},
                                          count,
                                          1,
                                          {.scoring = kScorings.at(turn % 3)}};
    const backend::ExpertsOp op = {experts, 1, false, turn % 5 < 4 ? &router : nullptr, count};
    const DType dtype = odd ? DType::Float16 : DType::BFloat16;
    if (const auto plan = plan::plan_fused(op, 1 + turn % 4 * 2, {}, hardware))
      const FusedExperts unloaded(op, dtype, *plan, {dtype, 1 << turn % 3}, listing(sources));
  }
}

/// Each step with one and two whole fragments of tokens, and with the most warps.
void add_projection_gemvs(const plan::Hardware& hardware,
                          std::vector<cuda::KernelSource>& sources) {
  const quant::Layout weight = {.encoding = kEncodings[0], .rows = 128, .columns = 128};
  for (const backend::PostOp step :
       {backend::PostOp::CausalConv, backend::PostOp::GroupedConv, backend::PostOp::SwiGlu}) {
    if (step == backend::PostOp::SwiGlu && !hardware.clusters) continue;
    for (const auto& [dtype, tokens] :
         {std::pair(DType::BFloat16, 8), {DType::BFloat16, 16}, {DType::Float16, 1}}) {
      const auto plan = plan::gemv_with(
          tokens == 1 ? plan::kManyGemvWarps : plan::kFewGemvWarps,
          problem_of({dtype, RowMap::Dense, Epilogue::Store}, weight, tokens), hardware);
      if (!plan) continue;
      sources.push_back(ProjectionGemv{step, dtype, weight.encoding, plan->tiling}.source());
    }
  }
}

}  // namespace

std::vector<cuda::KernelSource> covering_kernels(const cuda::Capabilities& device) {
  std::vector<cuda::KernelSource> sources = {
      SelectKernel{backend::kMaxExperts, backend::Scoring::Softmax}.source(),
      SelectKernel{32, backend::Scoring::SigmoidInput}.source(),
      SortKernel{backend::kMaxExperts}.source(),
      SelectAndSortKernel{{256, backend::Scoring::SigmoidGroups}, 257}.source(),
      CombineKernel{DType::BFloat16, 8}.source(),
      CombineKernel{DType::Float16, backend::kMaxTopK + 1}.source(),
      PermuteKernel::source(),
      reorder_source(),
      copy_source(),
      ops::WindowSort::source(backend::kMaxExperts),
      SortKernel{backend::kMaxExperts, backend::RowSource::Received}.source(),
      CombineKernel{DType::BFloat16, 8, true}.source()};
  for (const cuda::KernelSource& source : comm::token_sources()) sources.push_back(source);
  sources.push_back(comm::message_source());
  sources.push_back(comm::collective_sources(false).at(1));
  sources.push_back(comm::collective_sources(true).at(2));
  sources.push_back(comm::collective_sources(false).at(6));
  sources.push_back(comm::collective_sources(true).at(5));
  sources.push_back(GatherSortKernel{backend::kMaxExperts, false}.source());
  sources.push_back(GatherSortKernel{32, true}.source());
  sources.push_back(StridedProductKernel{DType::BFloat16, true, false}.source());
  sources.push_back(StridedProductKernel{DType::Float32, false, true}.source());
  for (const auto post_op :
       {backend::PostOp::CausalConv, backend::PostOp::GroupedConv, backend::PostOp::SwiGlu}) {
    sources.push_back(
        PostOpKernel{post_op, DType::BFloat16, false, kernels::kPostOpPiece}.source());
    sources.push_back(PostOpKernel{post_op, DType::Float16, true, kernels::kPostOpPiece}.source());
  }
  sources.push_back(PostOpKernel{backend::PostOp::CausalConv, DType::Float16, true, 1}.source());
  if (device.wgmma) {
    sources.push_back(QuantizeKernel(DType::BFloat16, 128).source());
    sources.push_back(QuantizeKernel(DType::Float16, 32768).source());
    sources.push_back(QuantizeKernel(DType::UInt8, 4096).source());
    sources.push_back(predecode_source(kEncodings[0]));
    sources.push_back(predecode_source(kEncodings[7]));
  }
  add_gemvs(hardware_of(device), sources);
  add_fused_layers(hardware_of(device), sources);
  add_projection_gemvs(hardware_of(device), sources);
  sources.push_back(MaximaKernel().source());
  for (std::size_t turn = 0; turn < kEncodings.size(); ++turn) {
    const quant::Encoding& encoding = kEncodings.at(turn);
    const std::size_t first = traits_of(encoding.element).is_quantized() ? 0 : 1;
    const auto kind = quant::RowSource::Kind(first + turn % (3 - first));
    const int group = encoding.chunk_scales == 0 ? 0 : quant::kChunkColumns / encoding.chunk_scales;
    const auto values = kind == quant::RowSource::Kind::Dense ? quant::NumberType::BFloat16
                                                              : quant::NumberType::UInt8;
    sources.push_back(
        PackKernel{{encoding, group, values, quant::NumberType::Float32, encoding.scale, true,
                    encoding.offset != Offset::None, quant::NumberType::Int8, turn % 2 == 0},
                   kind}
            .source());
  }
  for (const Format format : {Format::Nvfp4, Format::W8, Format::Affine})
    sources.push_back(LookupKernel{quant::info_of(format).encoding()}.source());
  sources.push_back(DequantizeKernel{Element::E2M1}.source());
  for (const GemmVariant& variant : covering_gemms(hardware_of(device))) {
    sources.push_back(gemm_source(variant.kind, variant.encoding, variant.tiling));
  }
  sources.push_back(SortKernel{.experts = 16, .maps_ids = true}.source());
  sources.push_back(SortKernel{backend::kMaxExperts, {}, true, true}.source());
  for (const auto& [encoding, dtype] : kAffine) {
    const GemmKind kind = {dtype, RowMap::Dense, Epilogue::Store};
    const std::vector<kernels::Tiling> tilings =
        tilings_of(kind, encoding, true, hardware_of(device));
    const auto wgmma = std::ranges::find(tilings, kernels::Loop::Wgmma, &kernels::Tiling::loop);
    sources.push_back(gemm_source(kind, encoding, wgmma == tilings.end() ? tilings[0] : *wgmma));
  }
  for (const auto kind : {quant::RowSource::Kind::Coded, quant::RowSource::Kind::Dense}) {
    using quant::NumberType;
    const bool coded = kind == quant::RowSource::Kind::Coded;
    sources.push_back(PackKernel{
        {kAffine[1].first, 32, coded ? NumberType::Words : NumberType::BFloat16,
         NumberType::Float32, ScaleType::BFloat16, true, coded, NumberType::Float32, !coded},
        kind}
                          .source());
  }
  return sources;
}

}  // namespace turnout::gpu
