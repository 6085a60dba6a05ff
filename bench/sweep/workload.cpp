#include "workload.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>

#include "backend/cuda/moe_kernels.hpp"
#include "backend/cuda/quantize.hpp"
#include "backend/cuda/source.hpp"
#include "base/arena.hpp"
#include "base/float_bits.hpp"
#include "runtime/memory.hpp"
#include "turnout/linear.hpp"
#include "weight/weight_data.hpp"

namespace turnout::sweep {
namespace {

constexpr Device kGpu = Device::cuda();
/// Inputs repeat after this many rows, a prime so that no tile size hides a misplaced row.
constexpr i64 kPatternRows = 37;

double rotation_bytes() { return 4.0 * static_cast<double>(cuda::capabilities(0).l2_bytes); }

Array random_matrix(i64 rows, i64 columns, float deviation) {
  std::mt19937 engine(static_cast<u32>(rows + columns));
  std::normal_distribution<float> normal(0, deviation);
  std::vector<u16> pool(1000003);
  std::ranges::generate(pool, [&] { return float_to_bf16(normal(engine)); });
  Array matrix(DType::BFloat16, {rows, columns});
  for (i64 done = 0; done < rows * columns; done += std::ssize(pool)) {
    std::copy_n(pool.begin(), std::min(std::ssize(pool), rows * columns - done),
                static_cast<u16*>(matrix.data()) + done);
  }
  return matrix;
}

/// Fills `total` bytes of GPU memory with repeats of `bytes` host bytes.
void upload_repeated(void* destination, i64 total, const void* source, i64 bytes) {
  cuda::upload(0, destination, source, std::min(bytes, total), nullptr);
  for (; bytes < total; bytes *= 2) {
    cuda::copy_within(0, static_cast<u8*>(destination) + bytes, destination,
                      std::min(bytes, total - bytes), nullptr);
  }
  cuda::synchronize(0, nullptr);
}

Rows rows_of(const Array& matrix) {
  return {matrix.data(), matrix.dtype(), matrix.shape()[0], matrix.shape()[1], matrix.shape()[1]};
}

int inputs_of(const Shape& shape) { return shape.kind.epilogue == gpu::Epilogue::SwiGlu ? 2 : 1; }

}  // namespace

Weights::Weights(const Shape& shape)
    : matrix_(quantize(random_matrix(shape.rows, shape.columns,
                                     1 / std::sqrt(static_cast<float>(shape.columns))),
                       shape.format)) {
  const quant::PackedWeight one = detail::WeightData::of(matrix_).packed();
  layout_ = one.layout;
  layout_.experts = shape.experts;
  const i64 one_codes = one.layout.row_scale_offset(0, 0);
  const i64 codes = layout_.row_scale_offset(0, 0);
  const i64 copies = std::min<i64>(64, std::ceil(rotation_bytes() / layout_.bytes()));
  while (std::ssize(copies_) < copies) {
    auto* data =
        static_cast<u8*>(copies_.emplace_back(DType::UInt8, Dims{layout_.bytes()}, kGpu).data());
    upload_repeated(data, codes, one.data, one_codes);
    const i64 shifts = layout_.row_shift_offset(0, 0);
    upload_repeated(data + codes, shifts - codes, one.data + one_codes, 4 * layout_.padded_rows());
    if (!layout_.has_row_shifts()) continue;
    upload_repeated(data + shifts, layout_.bytes() - shifts,
                    one.data + one.layout.row_shift_offset(0, 0), layout_.padded_rows());
  }
}

quant::PackedWeight Weights::for_call(int call) const {
  return {static_cast<const u8*>(copies_[call % copies_.size()].data()), layout_};
}

Workload::Workload(const Shape& shape, const Weights& weights, i64 tokens, Stream stream)
    : shape_(shape),
      weights_(weights),
      slots_(tokens * shape.top_k),
      stream_(stream),
      hardware_(gpu::hardware_of(cuda::capabilities(0))),
      pattern_(random_matrix(kPatternRows, shape.columns, 1)),
      x_(DType::BFloat16,
         {shape.kind.row_map == gpu::RowMap::Grouped ? slots_ : tokens, shape.columns}, kGpu),
      out_(DType::BFloat16, {slots_, shape.rows / inputs_of(shape)}, kGpu),
      expected_(kPatternRows) {
  upload_repeated(x_.data(), x_.element_count() * 2, pattern_.data(), pattern_.element_count() * 2);
  if (shape.operand == kernels::Operand::Fp8) quantize_input();
  const i64 call_bytes = weights.layout().bytes() / shape.experts * std::min(shape.experts, slots_);
  rotation_ = std::min<int>(64, std::ceil(rotation_bytes() / call_bytes));
  if (shape.kind.row_map == gpu::RowMap::Dense) return;
  for (int i = 0; i < std::max(rotation_, 4); ++i) routings_.push_back(random_routing(i));
}

void Workload::quantize_input() {
  const Rows x = rows_of(x_);
  Arena counter;
  static_cast<void>(gpu::take_fp8_rows(counter, x.count, x.width));
  Arena arena(codes_.emplace(DType::UInt8, Dims{static_cast<i64>(counter.used())}, kGpu).data());
  quantized_ = gpu::take_fp8_rows(arena, x.count, x.width);
  gpu::launch_quantize(cuda::load(0, gpu::QuantizeKernel(x.dtype, x.width).source()), x, x.width,
                       {}, quantized_, stream_);
}

Workload::Routed Workload::random_routing(u64 seed) const {
  std::mt19937 engine(seed);
  std::vector<int> experts(shape_.experts);
  std::iota(experts.begin(), experts.end(), 0);
  std::vector<int> ids;
  while (std::ssize(ids) < slots_) {
    std::ranges::sample(experts, std::back_inserter(ids), shape_.top_k, engine);
  }
  const i64 tiles = plan::max_tiles(problem(), kernels::kFragmentTokens);
  Routed routed = {Array(DType::Int32, {slots_}, kGpu),
                   Array(DType::Int32, {4 * tiles + 2 * slots_ + 256}, kGpu),
                   {},
                   nullptr};
  copy(Tensor(ids.data(), DType::Int32, {slots_}), routed.ids);
  Arena arena(routed.memory.data());
  routed.sorted = {arena.take<int>(1), arena.take<kernels::TokenTile>(tiles),
                   arena.take<int>(slots_)};
  routed.sorted.row_count = arena.take<int>(1);
  routed.positions = arena.take<int>(slots_);
  return routed;
}

plan::GemmProblem Workload::problem() const { return problem_of(shape_, slots_ / shape_.top_k); }

void Workload::prepare(const kernels::Tiling& tiling) {
  if (tiling.tokens == sorted_for_.tokens && tiling.token_step == sorted_for_.token_step) return;
  sorted_for_ = tiling;
  for (const Routed& routed : routings_) {
    kernels::SortParams params = {.ids = routed.ids.data(),
                                  .slots = static_cast<int>(slots_),
                                  .token_slots = static_cast<int>(shape_.top_k),
                                  .experts = static_cast<int>(shape_.experts),
                                  .tile_tokens = tiling.tokens,
                                  .token_step = tiling.token_step,
                                  .sorted = routed.sorted,
                                  .positions = routed.positions};
    const int blocks = gpu::share_slots(params, hardware_);
    gpu::launch_with_pdl(cuda::load(0, gpu::SortKernel{shape_.experts}.source()), blocks,
                         kernels::kSortThreads, &params, stream_);
  }
  cuda::synchronize(0, stream_);
}

void Workload::launch(const gpu::Gemm& gemm, int call) const {
  gpu::GemmOperands operands = {rows_of(x_), weights_.for_call(call), rows_of(out_)};
  if (!routings_.empty()) operands.sorted = routings_[call % routings_.size()].sorted;
  operands.quantized = quantized_;
  gpu::launch(gemm, operands, hardware_, {stream_, {}});
}

std::vector<float> Workload::expected(i64 input_row) const {
  std::vector<float>& row = expected_[input_row % kPatternRows];
  if (!row.empty()) return row;
  const u16* input =
      static_cast<const u16*>(pattern_.data()) + input_row % kPatternRows * shape_.columns;
  std::vector<float> x(shape_.columns);
  std::transform(input, input + shape_.columns, x.begin(), bf16_to_float);
  row.resize(shape_.rows);
  std::vector<u8> workspace(linear_workspace_bytes(weights_.on_cpu(), 1));
  linear(Tensor(x.data(), DType::Float32, {shape_.columns}), weights_.on_cpu(), std::nullopt,
         Tensor(row.data(), DType::Float32, {shape_.rows}),
         {nullptr, workspace.data(), workspace.size()});
  if (shape_.kind.epilogue == gpu::Epilogue::SwiGlu) {
    const std::size_t half = row.size() / 2;
    for (std::size_t i = 0; i < half; ++i)
      row[i] = row[i] / (1 + std::exp(-row[i])) * row[half + i];
    row.resize(half);
  }
  return row;
}

double Workload::error(const gpu::Gemm& gemm) const {
  const i64 width = out_.shape()[1];
  cuda::fill(0, out_.data(), 0xff, out_.element_count() * 2, stream_);
  launch(gemm, 0);
  double worst = 0;
  for (const i64 slot : {i64{0}, slots_ / 3, slots_ * 5 / 7, slots_ - 1}) {
    int position = static_cast<int>(slot);
    if (!routings_.empty()) cuda::download(0, &position, routings_[0].positions + slot, 4, stream_);
    std::vector<u16> actual(width);
    cuda::download(0, actual.data(), static_cast<u16*>(out_.data()) + position * width, width * 2,
                   stream_);
    const std::vector<float> wanted =
        expected(shape_.kind.row_map == gpu::RowMap::Gathered ? slot / shape_.top_k : position);
    double difference = 0;
    double norm = 0;
    for (i64 i = 0; i < width; ++i) {
      difference += std::pow(bf16_to_float(actual[i]) - wanted[i], 2);
      norm += std::pow(wanted[i], 2);
    }
    const double error = std::sqrt(difference / norm);
    if (std::isnan(error)) return error;
    worst = std::max(worst, error);
  }
  return worst;
}

}  // namespace turnout::sweep
