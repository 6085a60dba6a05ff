#include "backend/cuda/quantize.hpp"

#include <algorithm>
#include <bit>

#include "backend/cuda/source.hpp"

namespace turnout::gpu {
namespace {

/// The most steps of a row that a thread keeps in registers.
constexpr int kHeldSteps = 4;
/// Padded, so that a record is whole 16-byte pieces.
constexpr int kScaleBytes = 16;

}  // namespace

kernels::Fp8Rows take_fp8_rows(Arena& arena, i64 rows, i64 width) {
  const i64 stride = round_up(width, kernels::kTokenChunkBytes);
  return {arena.take<u8>(rows * stride), stride, static_cast<int>(stride), arena.take<float>(rows)};
}

i64 fp8_record_bytes(i64 width) { return round_up(width, kernels::kTokenChunkBytes) + kScaleBytes; }

kernels::Fp8Rows fp8_records(const Rows& bytes) {
  auto* const codes = static_cast<u8*>(bytes.data);
  const auto width = static_cast<int>(bytes.width - kScaleBytes);
  return {codes, bytes.stride, width, reinterpret_cast<float*>(codes + width),
          bytes.stride / static_cast<i64>(sizeof(float))};
}

QuantizeKernel::QuantizeKernel(DType dtype, i64 width) : dtype(dtype) {
  const auto warps =
      static_cast<u64>(ceil_div(width, kernels::kWarpThreads * kHeldSteps * quant::kStepColumns));
  row_warps = static_cast<int>(
      std::min<u64>(std::bit_ceil(warps), kernels::kQuantizeThreads / kernels::kWarpThreads));
  held_steps = static_cast<int>(std::clamp<i64>(
      ceil_div(width, row_warps * kernels::kWarpThreads * quant::kStepColumns), 1, kHeldSteps));
}

cuda::KernelSource QuantizeKernel::source() const {
  return kernel_source(
      "turnout_quantize", "quantize/quantize.cuh", kernels::kQuantizeThreads, "QuantizeParams",
      dtype == DType::UInt8
          ? concat("gather_records<", row_warps, '>')
          : concat("RowQuantizer<", half_name(dtype), ", ", row_warps, ", ", held_steps, ">::run"));
}

void launch_quantize(const cuda::Kernel& kernel, const Rows& x, i64 width, const RowOrder& order,
                     const kernels::Fp8Rows& out, Stream stream) {
  const kernels::QuantizeParams params = {
      .x = static_cast<const u8*>(x.data),
      .x_stride_bytes = x.stride * static_cast<i64>(size_of(x.dtype)),
      .steps = static_cast<int>(width / quant::kStepColumns),
      .rows = narrow(x.count, "rows"),
      .out = out,
      .sorted = order.sorted,
      .positions = order.positions,
      .token_slots = order.token_slots};
  const int block_rows =
      kernels::kQuantizeThreads / kernels::kWarpThreads / QuantizeKernel(x.dtype, width).row_warps;
  // Where only the device can count the rows, most blocks of a larger grid might have none.
  constexpr i64 kMostBlocks = 4096;
  launch_with_pdl(kernel, std::min(ceil_div(x.count, block_rows), kMostBlocks),
                  kernels::kQuantizeThreads, &params, stream);
}

quant::Layout predecoded(const quant::Layout& weight) {
  return {.encoding = kernels::kPredecoded, .rows = weight.rows, .columns = weight.columns};
}

cuda::KernelSource predecode_source(const quant::Encoding& encoding) {
  return kernel_source("turnout_predecode", "quantize/predecode.cuh", kernels::kGroupThreads,
                       "PredecodeParams", concat("predecode<", encoding_name(encoding), '>'));
}

quant::PackedWeight launch_predecode(const cuda::Kernel& kernel, const quant::PackedWeight& weight,
                                     Arena& scratch, Stream stream) {
  const quant::Layout& from = weight.layout;
  const quant::Layout to = predecoded(from);
  u8* const out = scratch.take<u8>(to.bytes());
  const kernels::PredecodeParams params = {
      .weight = weight.data,
      .row_scales = row_scales_of(weight),
      .chunks = from.panels() * from.chunks(),
      .rows = from.padded_rows(),
      .out = out,
      .out_scales = reinterpret_cast<float*>(out + to.row_scale_offset(0, 0))};
  launch_with_pdl(kernel, ceil_div(params.chunks, kernels::kPredecodedChunks),
                  kernels::kGroupThreads, &params, stream);
  return {out, to};
}

}  // namespace turnout::gpu
