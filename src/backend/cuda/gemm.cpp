#include "backend/cuda/gemm.hpp"

#include <algorithm>
#include <array>

#include "backend/common/layer.hpp"
#include "backend/cuda/plan/planner.hpp"
#include "backend/cuda/reorder.hpp"
#include "backend/cuda/source.hpp"

namespace turnout::gpu {
namespace {

kernels::GemmTarget target_of(const backend::Target& target, i64 panels,
                              const GemmOperands& operands) {
  const u8* data = target.weight.data;
  const quant::Layout& layout = target.weight.layout;
  kernels::GemmTarget result = {.panels = static_cast<int>(panels),
                                .skipped_rows = static_cast<int>(target.skipped_rows()),
                                .out_width = narrow(target.out.width, "output columns"),
                                .out = target.out.data,
                                .out_stride = target.out.stride};
  if (operands.strides) {
    result.weight = data + operands.first_expert * operands.strides->matrix_bytes;
  } else {
    result.weight = data + layout.chunk_offset(operands.first_expert, target.first_panel(), 0);
    result.row_scales = reinterpret_cast<const float*>(
        data +
        layout.row_scale_offset(operands.first_expert, target.first_panel() * quant::kPanelRows));
  }
  return result;
}

/// Each target has warpgroups of its own.
void set_targets(kernels::GemmParams& params, const GemmOperands& operands,
                 const kernels::Tiling& tiling) {
  const backend::Target first = {operands.weight, operands.first_row.value_or(0), operands.out};
  const bool whole = operands.further.empty() && !operands.first_row;
  params.targets[0] =
      target_of(first, whole ? first.weight.layout.panels() : first.panels(), operands);
  for (std::size_t i = 0; i < operands.further.size(); ++i) {
    params.targets[i + 1] = target_of(operands.further[i], operands.further[i].panels(), operands);
  }
  int places = 0;
  for (kernels::GemmTarget& target : params.targets) {
    target.first_place = places;
    places += round_up(target.panels, tiling.group_panels);
  }
  params.row_blocks = ceil_div(places, tiling.panels());
  if (operands.shared != nullptr) {
    params.shared_expert = static_cast<int>(first.weight.layout.experts);
    params.targets[1] =
        target_of({*operands.shared, 0, operands.out}, params.targets[0].panels, operands);
  }
}

/// TMA moves 8-bit activations as pairs.
cuda::BoxedTensor boxed(const Rows& x, const quant::Layout& weight, const kernels::Tiling& tiling) {
  return {x.data,
          {quant::kChunkColumns, static_cast<u64>(x.count),
           static_cast<u64>(ceil_div(weight.chunks(), tiling.operand_steps()))},
          {static_cast<u64>(x.stride) * size_of(x.dtype), kernels::kTokenChunkBytes},
          {quant::kChunkColumns, static_cast<u32>(tiling.tokens),
           static_cast<u32>(tiling.stage_tiles())}};
}

kernels::Fp8Rows quantized_rows(const Gemm& gemm, const GemmOperands& operands,
                                backend::Call call) {
  if (gemm.quantize == nullptr) return operands.quantized;
  const i64 columns = operands.weight.layout.columns;
  const kernels::Fp8Rows rows = take_fp8_rows(call.scratch, operands.out.count, columns);
  Rows x = operands.x;
  if (operands.order.positions == nullptr) x.count = operands.out.count;
  launch_quantize(*gemm.quantize, x, columns, operands.order, rows, call.stream);
  return rows;
}

cuda::BoxedTensor boxed_weights(const GemmOperands& operands, const WeightStrides& strides,
                                const u8* first) {
  const quant::Layout& layout = operands.weight.layout;
  const auto rows = static_cast<u64>(layout.rows);
  const auto columns = static_cast<u64>(layout.columns);
  return {first,
          {strides.along_k ? columns : rows, strides.along_k ? rows : columns,
           static_cast<u64>(layout.experts - operands.first_expert)},
          {strides.line_bytes, static_cast<u64>(strides.matrix_bytes)},
          {quant::kChunkColumns, quant::kPanelRows, 1}};
}

}  // namespace

plan::Hardware hardware_of(const cuda::Capabilities& capabilities) {
  return {.sms = capabilities.sm_count,
          .shared_bytes_per_sm = capabilities.shared_bytes_per_sm,
          .memory_bytes_per_second = capabilities.memory_bytes_per_second,
          .clock_hertz = capabilities.clock_hertz,
          .wgmma = capabilities.wgmma,
          .clusters = capabilities.clusters,
          .tma = capabilities.tma};
}

plan::GemmProblem problem_of(const GemmKind& kind, const quant::Layout& weight, i64 rows) {
  return {weight,
          rows,
          kind.row_map != RowMap::Dense,
          traits_of(kind.epilogue).inputs,
          kind.row_map == RowMap::Gathered || kind.row_map == RowMap::Scattered,
          traits_of(kind.epilogue).float32};
}

KernelOf loading(int device) {
  return [device](const cuda::KernelSource& source) { return &cuda::load(device, source); };
}

KernelOf listing(std::vector<cuda::KernelSource>& sources) {
  return [&sources](const cuda::KernelSource& source) -> const cuda::Kernel* {
    sources.push_back(source);
    return nullptr;
  };
}

Gemm make_gemm(const GemmKind& kind, const quant::Layout& weight, const plan::GemmPlan& plan,
               const KernelOf& kernel_of) {
  const quant::Encoding& encoding = plan.predecodes ? kernels::kPredecoded : weight.encoding;
  Gemm gemm = {plan, kernel_of(gemm_source(kind, encoding, plan.tiling))};
  if (plan.predecodes) gemm.predecode = kernel_of(predecode_source(weight.encoding));
  if (plan.tiling.operand == kernels::Operand::Fp8)
    gemm.quantize = kernel_of(QuantizeKernel(kind.dtype, weight.columns).source());
  if (weight.encoding.reordered) gemm.reorder = kernel_of(reorder_source());
  return gemm;
}

std::size_t gemm_scratch_bytes(const Numerics& numerics, i64 rows, i64 columns) {
  Arena counter;
  if (plan::may_quantize(numerics, rows)) static_cast<void>(take_fp8_rows(counter, rows, columns));
  return counter.used();
}

std::size_t predecode_scratch_bytes(const Numerics& numerics, const quant::Layout& weight,
                                    i64 rows) {
  Arena counter;
  if (plan::may_predecode(numerics, weight.encoding, rows))
    counter.take<u8>(predecoded(weight).bytes());
  return counter.used();
}

kernels::GemmParams params_of(const GemmOperands& operands, const plan::GemmPlan& plan) {
  const quant::Layout& layout = operands.weight.layout;
  kernels::GemmParams params = {
      .x_map = {},
      .weight_map = {},
      .chunks = static_cast<int>(layout.chunks()),
      .rank_chunks = static_cast<int>(ceil_div(layout.chunks(), plan.cluster)),
      .borrowed_weights =
          operands.weight.borrowed ||
          std::ranges::any_of(operands.further,
                              [](const backend::Target& target) { return target.weight.borrowed; }),
      .items = {},
      .x = static_cast<const u8*>(operands.x.data),
      .x_stride_bytes = static_cast<u32>(operands.x.stride * 2),
      .columns = narrow(layout.columns, "input columns"),
      .tokens = narrow(operands.out.count, "rows"),
      .cut = {},
      .sorted = operands.sorted,
      .bias = any_floats(operands.bias),
      .clamp = operands.clamp,
      .targets = {},
      .matrix_stride_bytes = operands.strides ? operands.strides->matrix_bytes : 0,
      .line_stride_bytes = operands.strides ? operands.strides->line_bytes : 0};
  set_targets(params, operands, plan.tiling);
  return params;
}

cuda::LaunchShape deal_items(kernels::GemmParams& params, const quant::PackedWeight& weight,
                             unsigned threads, int cluster, const plan::Hardware& hardware) {
  const int items = narrow(i64{params.row_blocks} * quant::kPanelTiles / cluster, "tiles");
  const int shares = std::clamp(items, 1, hardware.sms / cluster);
  params.items = kernels::EvenShares::of(items, shares);
  return {static_cast<unsigned>(shares * cluster),
          threads,
          static_cast<unsigned>(cluster),
          true,
          {weight.data, static_cast<std::size_t>(weight.layout.bytes())}};
}

void launch(const Gemm& gemm, const GemmOperands& operands, const plan::Hardware& hardware,
            backend::Call call) {
  if (gemm.reorder != nullptr) {
    const GemmOperands in_order = reordered(gemm, operands, call);
    return launch({gemm.plan, gemm.kernel, gemm.quantize, nullptr, gemm.predecode}, in_order,
                  hardware, call);
  }
  if (gemm.predecode != nullptr) {
    // The kernel that quantizes comes between, so the GEMM may still load its weights early.
    GemmOperands decoded = operands;
    decoded.weight = launch_predecode(*gemm.predecode, operands.weight, call.scratch, call.stream);
    std::array<backend::Target, backend::kMaxTargets> further;
    std::ranges::copy(operands.further, further.begin());
    for (backend::Target& target : further) target.weight = decoded.weight;
    decoded.further = {further.data(), operands.further.size()};
    return launch({gemm.plan, gemm.kernel, gemm.quantize}, decoded, hardware, call);
  }
  const quant::Layout& layout = operands.weight.layout;
  const kernels::Tiling& tiling = gemm.plan.tiling;
  kernels::GemmParams params = params_of(operands, gemm.plan);
  if (tiling.loop == kernels::Loop::Gemv) {
    return cuda::launch(*gemm.kernel,
                        deal_items(params, operands.weight, tiling.consumer_threads(), 1, hardware),
                        &params, call.stream);
  }

  plan::GemmProblem problem = {
      .weight = layout, .rows = operands.out.count, .grouped = operands.sorted.tiles != nullptr};
  problem.weight.experts = std::clamp<i64>(layout.experts + (operands.shared != nullptr ? 1 : 0), 1,
                                           backend::kMaxExperts);
  problem.weight.rows = i64{params.row_blocks} * tiling.panels() * quant::kPanelRows;
  if (!problem.grouped) params.cut = plan::cut_rows(problem, gemm.plan, hardware);
  const i64 tiles = problem.grouped ? plan::max_tiles(problem, tiling.tokens) : params.cut.tiles;
  narrow(tiles * params.row_blocks * gemm.plan.cluster, "tiles");
  Rows x = operands.x;
  if (tiling.operand == kernels::Operand::Fp8) {
    const kernels::Fp8Rows rows = quantized_rows(gemm, operands, call);
    x = {rows.codes, DType::UInt8, operands.out.count, layout.columns, rows.stride};
    params.token_scales = rows.scales;
  }
  if (tiling.feed != kernels::Feed::Threads)
    cuda::encode_tensor_map(*gemm.kernel, boxed(x, layout, tiling), params.x_map);
  if (operands.strides && hardware.tma) {
    cuda::encode_tensor_map(*gemm.kernel,
                            boxed_weights(operands, *operands.strides, params.targets[0].weight),
                            params.weight_map);
  }
  const auto blocks = static_cast<unsigned>(plan::grid_blocks(problem, gemm.plan, hardware));
  params.one_tile_a_matrix = problem.rows <= tiling.tokens * problem.weight.experts;
  params.without_bands = i64{params.row_blocks} * tiling.band_tiles() * gemm.plan.cluster <=
                         hardware.sms * tiling.blocks_per_sm;
  params.tile_stride = gemm.plan.splits_k() ? 1U << 31 : blocks;
  cuda::launch(*gemm.kernel,
               {.blocks = blocks,
                .threads = static_cast<unsigned>(tiling.threads()),
                .cluster = static_cast<unsigned>(gemm.plan.cluster),
                .pdl = true},
               &params, call.stream);
}

}  // namespace turnout::gpu
