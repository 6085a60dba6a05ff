#include "ops/gpu/covering.hpp"

#include <algorithm>
#include <array>

#include "format/layer.hpp"
#include "ops/gpu/copy.hpp"
#include "ops/gpu/gemm.hpp"
#include "ops/gpu/moe_kernels.hpp"
#include "ops/gpu/quantize.hpp"
#include "plan/candidates.hpp"

namespace turnout::gpu {
namespace {

using format::CodeType;
using format::ScaleType;

constexpr auto kEncodings = std::to_array<format::Encoding>({
    {CodeType::E2M1, ScaleType::E5M3, 4},
    {CodeType::Int8, ScaleType::Float16, 2},
    {CodeType::Int8, ScaleType::BFloat16, 1},
    {CodeType::Int8, ScaleType::Float32, 2},
    {CodeType::Int8, ScaleType::None, 0},
    {CodeType::BFloat16, ScaleType::None, 0},
    {CodeType::Float16, ScaleType::None, 0},
});

constexpr auto kKinds = std::to_array<GemmKind>({
    {DType::BFloat16, RowMap::Dense, Epilogue::Store},
    {DType::BFloat16, RowMap::Gathered, Epilogue::SwiGlu},
    {DType::Float16, RowMap::Grouped, Epilogue::Store},
    {DType::BFloat16, RowMap::Grouped, Epilogue::Store},
    {DType::Float16, RowMap::Dense, Epilogue::StoreFloat32},
});

}  // namespace

std::vector<GemmVariant> covering_gemms(const plan::Hardware& hardware) {
  // Kinds and encodings take turns as the tilings go by. Their counts have no common factor, so
  // the pairs vary too.
  std::vector<GemmVariant> variants;
  for (std::size_t turn = 0;; ++turn) {
    const GemmKind kind = kKinds.at(turn % kKinds.size());
    const format::Encoding encoding = kEncodings.at(turn % kEncodings.size());
    const std::vector<format::Tiling> tilings =
        plan::tilings(problem_of(kind, {encoding}, 0), hardware);
    variants.push_back({kind, encoding, tilings.at(turn % tilings.size())});
    if (turn + 1 >= std::max(kEncodings.size(), plan::tilings({}, hardware).size()))
      return variants;
  }
}

std::vector<cuda::KernelSource> covering_kernels(const cuda::Capabilities& device) {
  std::vector<cuda::KernelSource> sources = {
      select_source(format::kMaxExperts), sort_source(format::kMaxExperts),
      select_and_sort_source(128), combine_source(DType::BFloat16, 8),
      combine_source(DType::Float16, format::kMaxTopK)};
  sources.push_back(copy_source());
  for (const cuda::KernelSource& source : quantize_sources()) sources.push_back(source);
  for (const GemmVariant& variant : covering_gemms(hardware_of(device))) {
    sources.push_back(gemm_source(variant.kind, variant.encoding, variant.tiling));
  }
  return sources;
}

}  // namespace turnout::gpu
