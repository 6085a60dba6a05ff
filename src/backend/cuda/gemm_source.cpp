// The few lines of source that put one GEMM together from its parts.
#include <array>
#include <sstream>
#include <string>

#include "backend/cuda/gemm.hpp"
#include "backend/cuda/kernels/gemv/params.cuh"
#include "backend/cuda/source.hpp"
#include "base/fail.hpp"

namespace turnout::gpu {
namespace {

constexpr std::array kLoops = {"MmaLoop", "WgmmaLoop"};
constexpr std::array kRowMaps = {"DenseRows", "GroupedRows", "GatheredRows", "ScatteredRows",
                                 "ReturnedRows"};

template <class Enum>
std::size_t number(Enum value) {
  return static_cast<std::size_t>(value);
}

std::string decoder_name(const GemmKind& kind) {
  if (kind.weights == Weights::AlongK) return "StridedDecoder<true>";
  if (kind.weights == Weights::AlongN) return "StridedDecoder<false>";
  return "PackedDecoder<Half, kEncoding>";
}

const char* row_map_name(RowMap map, const kernels::Tiling& tiling) {
  // Rows are gathered as they are quantized.
  if (tiling.operand == kernels::Operand::Fp8) {
    if (map == RowMap::Gathered) map = RowMap::Grouped;
    if (map == RowMap::Scattered) map = RowMap::Returned;
  }
  return kRowMaps.at(number(map));
}

const char* operand_name(const quant::Encoding& encoding, const kernels::Tiling& tiling) {
  if (tiling.operand == kernels::Operand::Half) return "HalfOperand";
  return kernels::is_fp8_operand(encoding) ? "DirectOperand" : "NarrowedOperand";
}

std::string epilogue_name(const GemmKind& kind) {
  std::string name = concat("Finish<backend::Epilogue(", number(kind.epilogue), ")>");
  const auto [bias, row_factors, shared] = kind.experts;
  if (!bias && !row_factors && !shared) return name;
  for (const bool flag : {bias, row_factors, shared}) name += flag ? ", true" : ", false";
  return "ForExperts<kernels::" + name + ">";
}

}  // namespace

std::string spec_text(const GemmKind& kind, const quant::Encoding& encoding,
                      const kernels::Tiling& tiling) {
  std::ostringstream text;
  text << "struct Spec {\n"
       << "  static constexpr kernels::Tiling kTiling = {kernels::Loop(" << number(tiling.loop)
       << ")";
  for (const int field :
       {tiling.tokens, tiling.token_step, tiling.row_groups, tiling.group_panels, tiling.k_groups,
        tiling.group_chunks, tiling.batch_steps, tiling.stages, tiling.blocks_per_sm}) {
    text << ", " << field;
  }
  text << ", kernels::Feed(" << number(tiling.feed) << "), " << tiling.staged
       << ", kernels::Operand(" << number(tiling.operand) << "), " << tiling.items << "};\n"
       << "  static constexpr auto kEncoding = " << encoding_name(encoding) << ";\n"
       << "  using Half = "
       << half_name(tiling.operand == kernels::Operand::Half ? kind.dtype : DType::Float16) << ";\n"
       << "  using Output = " << half_name(kind.output.value_or(kind.dtype)) << ";\n"
       << "  using Decoder = kernels::" << decoder_name(kind) << ";\n"
       << "  using Epilogue = kernels::" << epilogue_name(kind) << ";\n";
  if (tiling.loop != kernels::Loop::Gemv) {
    text << "  template <class Gemm> using WeightProducer = kernels::"
         << (kind.weights == Weights::Packed ? "Packed" : "Strided") << "Producer<Gemm>;\n"
         << "  template <class Gemm> using OperandOf = kernels::" << operand_name(encoding, tiling)
         << "<Gemm>;\n"
         << "  using RowMap = kernels::" << row_map_name(kind.row_map, tiling) << ";\n";
  }
  return text.str() + "};\n";
}

namespace {

cuda::KernelSource gemv_source(const GemmKind& kind, const quant::Encoding& encoding,
                               const kernels::Tiling& tiling, const std::string& header,
                               const std::string& params, const std::string& function) {
  return kernel_source("turnout_gemv", header, tiling.consumer_threads(), params, function,
                       kernels::gemv_shared_bytes(tiling, encoding), tiling.blocks_per_sm,
                       spec_text(kind, encoding, tiling));
}

}  // namespace

cuda::KernelSource gemm_source(const GemmKind& kind, const quant::Encoding& encoding,
                               const kernels::Tiling& tiling) {
  if (tiling.loop == kernels::Loop::Gemv)
    return gemv_source(kind, encoding, tiling, "gemv/gemv.cuh", "GemmParams", "dense_gemv<Spec>");
  return kernel_source("turnout_gemm", "gemm/gemm.cuh", tiling.threads(), "GemmParams",
                       concat("Gemm<Spec, kernels::", kLoops.at(number(tiling.loop)), ">::run"),
                       tiling.shared_bytes(encoding), tiling.blocks_per_sm,
                       spec_text(kind, encoding, tiling));
}

}  // namespace turnout::gpu
