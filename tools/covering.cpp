#include "covering.hpp"

#include <algorithm>
#include <array>
#include <numeric>

#include "backend/common/layer.hpp"
#include "backend/cuda/copy.hpp"
#include "backend/cuda/gather.hpp"
#include "backend/cuda/gemm.hpp"
#include "backend/cuda/kernels/post_op/params.cuh"
#include "backend/cuda/lookup.hpp"
#include "backend/cuda/moe_kernels.hpp"
#include "backend/cuda/packing.hpp"
#include "backend/cuda/plan/candidates.hpp"
#include "backend/cuda/projection.hpp"
#include "comm/collectives.hpp"
#include "comm/tokens/token_exchange.hpp"

namespace turnout::gpu {
namespace {

using quant::Element;
using quant::ScaleType;

constexpr auto kEncodings = std::to_array<quant::Encoding>({
    {Element::E2M1, ScaleType::E4M3, 4},
    {Element::Int8, ScaleType::Float16, 2},
    {Element::Int8, ScaleType::BFloat16, 1},
    {Element::Int8, ScaleType::Float32, 2},
    {Element::Int8, ScaleType::None, 0},
    {Element::E2M1, ScaleType::E8M0, 2},
    {Element::Int4, ScaleType::BFloat16, 1},
    {Element::Int4, ScaleType::Float32, 2, true},
    {Element::E4M3, ScaleType::BlockFloat32, 1},
    {Element::BFloat16, ScaleType::None, 0},
    {Element::Float16, ScaleType::None, 0},
    {Element::E4M3, ScaleType::E8M0, 2},
    {Element::Float32, ScaleType::None, 0},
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
     true},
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
                           Weights::Packed, {.bias = true},   true};
    const auto accumulators = [](const kernels::Tiling& tiling) {
      return tiling.tokens * tiling.group_panels;
    };
    variants.push_back(
        {kind, kEncodings[0],
         std::ranges::max(tilings_of(kind, kEncodings[0], true, hardware), {}, accumulators)});
  }
  return variants;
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
      copy_source(),
      SortKernel{16, backend::RowSource::Windows}.source(),
      SortKernel{backend::kMaxExperts, backend::RowSource::Received}.source(),
      CombineKernel{DType::BFloat16, 8, true}.source()};
  for (const cuda::KernelSource& source : comm::token_sources()) sources.push_back(source);
  sources.push_back(comm::collective_sources(false).at(1));
  sources.push_back(comm::collective_sources(true).at(2));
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
  sources.push_back(MaximaKernel().source());
  for (std::size_t turn = 0; turn < kEncodings.size(); ++turn) {
    const quant::Encoding& encoding = kEncodings.at(turn);
    const std::size_t first = traits_of(encoding.element).is_quantized() ? 0 : 1;
    const auto kind = quant::RowSource::Kind(first + turn % (3 - first));
    const int group = encoding.chunk_scales == 0 ? 0 : quant::kChunkColumns / encoding.chunk_scales;
    const auto values = kind == quant::RowSource::Kind::Dense ? quant::NumberType::BFloat16
                                                              : quant::NumberType::UInt8;
    sources.push_back(PackKernel{{encoding, group, values, quant::NumberType::Float32,
                                  encoding.scale, true, encoding.zero_points, turn % 2 == 0},
                                 kind}
                          .source());
  }
  sources.push_back(LookupKernel{Element::E2M1}.source());
  sources.push_back(DequantizeKernel{Element::E2M1}.source());
  for (const GemmVariant& variant : covering_gemms(hardware_of(device))) {
    sources.push_back(gemm_source(variant.kind, variant.encoding, variant.tiling));
  }
  sources.push_back(SortKernel{.experts = 16, .maps_ids = true}.source());
  sources.push_back(SortKernel{backend::kMaxExperts, {}, true, true}.source());
  return sources;
}

}  // namespace turnout::gpu
