#include "ops/gpu/gemm.hpp"

#include <array>
#include <limits>
#include <sstream>

#include "base/fail.hpp"
#include "kernels/sources.hpp"
#include "ops/gpu/gemm_types.hpp"

namespace turnout::gpu {
namespace {

constexpr std::array kLoops = {"MmaLoop", "WgmmaLoop"};
constexpr std::array kDecoders = {"Nvfp4Decoder", "Int8Decoder", "UnquantizedDecoder",
                                  "UnquantizedDecoder"};
constexpr std::array kRowMaps = {"DenseRows", "GroupedRows", "GatheredRows"};
constexpr std::array kEpilogues = {"Store", "StoreFloat32", "SwiGlu"};

template <class Enum>
std::size_t number(Enum value) {
  return static_cast<std::size_t>(value);
}

/// Kernels count rows, columns and pieces of work in 32 bits; only addresses take 64.
int narrow(i64 value, const char* what) {
  constexpr i64 kLimit = std::numeric_limits<int>::max() - (1 << 16);
  if (value > kLimit) {
    fail(ErrorCode::InvalidArgument, "one call on the GPU takes at most ", kLimit, ' ', what,
         ", but this one has ", value, "; split it");
  }
  return static_cast<int>(value);
}

cuda::BoxedTensor boxed(const Rows& x, const format::Layout& weight, const format::Tiling& tiling) {
  return {x.data,
          {format::kChunkColumns, static_cast<u64>(x.count), static_cast<u64>(weight.chunks())},
          {static_cast<u64>(x.stride * 2), format::kTokenChunkBytes},
          {format::kChunkColumns, static_cast<u32>(tiling.tokens),
           static_cast<u32>(tiling.stage_chunks())}};
}

}  // namespace

plan::Hardware hardware_of(const cuda::Capabilities& capabilities) {
  return {.sms = capabilities.sm_count,
          .shared_bytes_per_sm = capabilities.shared_bytes_per_sm,
          .memory_bytes_per_second = capabilities.memory_bytes_per_second,
          .clock_hertz = capabilities.clock_hertz,
          .wgmma = capabilities.wgmma,
          .clusters = capabilities.clusters,
          .tensor_copy = capabilities.bulk_copy};
}

plan::GemmProblem problem_of(const GemmKind& kind, const format::Layout& weight, i64 rows) {
  return {weight,
          rows,
          kind.row_map != RowMap::Dense,
          kind.epilogue == Epilogue::SwiGlu ? 2 : 1,
          kind.row_map == RowMap::Gathered,
          kind.epilogue == Epilogue::StoreFloat32};
}

cuda::KernelSource gemm_source(const GemmKind& kind, const format::Encoding& encoding,
                               const format::Tiling& tiling) {
  std::ostringstream text;
  text << "#include \"kernels/gemm/gemm.cuh\"\n"
       << "using namespace turnout;\n"
       << "struct Spec {\n"
       << "  static constexpr format::Tiling kTiling = {format::Loop(" << number(tiling.loop)
       << ")";
  for (const int field :
       {tiling.tokens, tiling.token_step, tiling.row_groups, tiling.group_panels, tiling.k_groups,
        tiling.group_chunks, tiling.batch_steps, tiling.stages, tiling.blocks_per_sm}) {
    text << ", " << field;
  }
  text << ", format::Feed(" << number(tiling.feed) << "), " << tiling.staged << "};\n"
       << "  static constexpr format::Encoding kEncoding = {format::CodeType("
       << number(encoding.code) << "), format::ScaleType(" << number(encoding.scale) << "), "
       << encoding.chunk_scales << "};\n"
       << "  using Half = " << half_name(kind.dtype) << ";\n"
       << "  using Decoder = kernels::" << kDecoders.at(number(encoding.code))
       << "<Half, kEncoding>;\n"
       << "  using RowMap = kernels::" << kRowMaps.at(number(kind.row_map)) << ";\n"
       << "  using Epilogue = kernels::" << kEpilogues.at(number(kind.epilogue)) << ";\n"
       << "};\n"
       << "extern \"C\" __global__ void __launch_bounds__(" << tiling.threads() << ", "
       << tiling.blocks_per_sm << ")\n"
       << "turnout_gemm(const __grid_constant__ kernels::GemmParams params) {\n"
       << "  kernels::Gemm<Spec, kernels::" << kLoops.at(number(tiling.loop)) << ">::run(params);\n"
       << "}\n";
  return {"turnout_gemm", text.str(), kernels::sources(), tiling.shared_bytes(encoding)};
}

void launch(const Gemm& gemm, const GemmOperands& operands, const plan::Hardware& hardware,
            Stream stream) {
  const format::Layout& layout = operands.weight.layout;
  const format::Tiling& tiling = gemm.plan.tiling;
  const plan::GemmProblem problem = {.weight = layout, .rows = operands.out.count};
  const i64 row_blocks = plan::row_blocks(problem, tiling);
  narrow(plan::max_tiles(problem, tiling.tokens) * row_blocks * gemm.plan.cluster, "tiles");

  kernels::GemmParams params = {
      .x_map = {},
      .weight = operands.weight.data,
      .row_scales =
          reinterpret_cast<const float*>(operands.weight.data + layout.row_scale_offset(0, 0)),
      .panels = static_cast<int>(layout.panels()),
      .chunks = static_cast<int>(layout.chunks()),
      .x = static_cast<const u8*>(operands.x.data),
      .x_stride_bytes = static_cast<u32>(operands.x.stride * 2),
      .columns = narrow(layout.columns, "input columns"),
      .tokens = narrow(operands.out.count, "rows"),
      .sorted = operands.sorted,
      .bias = any_floats(operands.bias),
      .out = operands.out.data,
      .out_stride = operands.out.stride,
      .out_width = narrow(operands.out.width, "output columns"),
      .row_blocks = static_cast<int>(row_blocks),
      .rank_chunks = static_cast<int>(ceil_div(layout.chunks(), gemm.plan.cluster))};
  if (tiling.feed != format::Feed::Threads) {
    cuda::encode_tensor_map(*gemm.kernel, boxed(operands.x, layout, tiling), params.x_map);
  }
  cuda::launch(*gemm.kernel,
               {.blocks = static_cast<unsigned>(plan::grid_blocks(problem, gemm.plan, hardware)),
                .threads = static_cast<unsigned>(tiling.threads()),
                .cluster = static_cast<unsigned>(gemm.plan.cluster),
                .dependent = true},
               &params, stream);
}

}  // namespace turnout::gpu
