// Sizes that only a GPU gets through quickly, and offsets that pass 2^31.
// Each test takes up to 6 GB of GPU memory.
#include "ops/calls.hpp"
#include "ops/linear.hpp"
#include "support/checks.hpp"
#include "support/devices.hpp"
#include "turnout/linear.hpp"

namespace turnout::test {
namespace {

using std::int64_t;

constexpr Device kGpu = Device::cuda();
constexpr int64_t kPeriod = 70;

/// `rows` again and again, made on the GPU.
Array repeated(const Tensor& rows, int64_t tokens) {
  const int64_t width = rows.shape()[1];
  const Array source = copy_to(kGpu, rows);
  Array all(rows.dtype(), {tokens, width}, kGpu);
  const Dims shape{tokens / kPeriod, kPeriod, width};
  copy({source.data(), rows.dtype(), shape, {0, width, 1}, kGpu},
       {all.data(), rows.dtype(), shape, kGpu});
  synchronize(kGpu);
  return all;
}

/// A stack whose expert e starts e rows into `rows`, so that no two experts are alike.
Tensor sliding_stack(const Tensor& rows, int64_t experts) {
  const int64_t width = rows.shape()[1];
  return {rows.data(),
          rows.dtype(),
          {experts, rows.shape()[0] - experts + 1, width},
          {width, width, 1},
          rows.device()};
}

TEST(GpuLarge, ManyTokensThroughALayer) {
  TURNOUT_SKIP_WITHOUT_GPU();
  constexpr int64_t kTokens = 52'430;
  const Layer layer(kNvfp4, {.experts = 12, .hidden = 4096, .intermediate = 64, .top_k = 10}, kGpu);
  const Array rows = Random(1).array(kBFloat16, {kPeriod, 4096}, {}, 0.5);
  const Array x = repeated(rows, kTokens);
  const Fenced out(kBFloat16, x.shape(), kGpu);
  const std::size_t bytes = layer.moe.workspace_bytes(kTokens);
  const Fenced workspace(DType::UInt8, {static_cast<int64_t>(bytes)}, kGpu);
  layer.moe(x, out, {nullptr, workspace.data(), bytes});

  const ExpectedRouting routing = reference_route(rows, layer.router, layer.moe.options());
  const Expected expected = reference_experts(
      rows, layer.gate_up, layer.down, make_array(DType::Int32, {kPeriod, 10}, routing.ids),
      make_array(DType::Float64, {kPeriod, 10}, routing.weights));
  for (const int64_t first : {int64_t{0}, 400 * kPeriod, kTokens - kPeriod}) {
    EXPECT_TRUE(matches_moe(slice(out, 0, first, first + kPeriod), expected))
        << "from token " << first;
  }
}

// Their rows are permuted into sorted order first.
TEST(GpuLarge, WideExperts) {
  TURNOUT_SKIP_WITHOUT_GPU();
  const Layer layer(kNvfp4, {.experts = 4, .hidden = 1024, .intermediate = 4096}, Device::cuda());
  EXPECT_TRUE(LayerCall(layer, kBFloat16, 6000).check());
  const CallOptions skipping = {
      .inputs = Placement::PaddedRows,
      .expert_of = [](Random& random, int64_t, int) { return random.integer(-1, 3); }};
  EXPECT_TRUE(ExpertsCall(layer, kFloat16, 6000, skipping).check());
}

TEST(GpuLarge, ManyTokensThroughLinear) {
  TURNOUT_SKIP_WITHOUT_GPU();
  constexpr int64_t kTokens = 7'500 * kPeriod;
  for (const Dims& shape : {Dims{64, 4096}, Dims{4096, 64}}) {
    const Matrix matrix(kNvfp4, shape, kGpu);
    const Array rows = Random(1).array(kBFloat16, {kPeriod, shape[1]});
    const Array x = repeated(rows, kTokens);
    const Fenced out(kBFloat16, {kTokens, shape[0]}, kGpu);
    const std::size_t bytes = ops::Linear{x, matrix.packed, {}}.run(out, {.computes = false});
    const Fenced workspace(DType::UInt8, {static_cast<int64_t>(bytes)}, kGpu);
    linear(x, matrix.packed, std::nullopt, out, {nullptr, workspace.data(), bytes});
    EXPECT_TRUE(matches_linear(slice(out, 0, kTokens - kPeriod, kTokens),
                               reference_linear(rows, matrix.plain)))
        << to_string(shape);
  }
}

TEST(GpuLarge, OutputRowsFourGigabytesApart) {
  TURNOUT_SKIP_WITHOUT_GPU();
  constexpr int64_t kStride = (int64_t{1} << 31) + 64;
  const Matrix matrix(kNvfp4, {64, 96}, kGpu);
  const Array x = Random(1).array(kBFloat16, {2, 96}, kGpu);
  const Array memory(kBFloat16, {kStride + 64}, kGpu);
  const Tensor out(memory.data(), kBFloat16, {2, 64}, {kStride, 1}, kGpu);
  const std::size_t bytes = linear_workspace_bytes(matrix.packed, 2);
  const Fenced workspace(DType::UInt8, {static_cast<int64_t>(bytes)}, kGpu);
  linear(x, matrix.packed, std::nullopt, out, {nullptr, workspace.data(), bytes});
  const Expected expected = reference_linear(x, matrix.plain);
  EXPECT_TRUE(matches_linear(copy_to(kGpu, out), expected));
}

TEST(GpuLarge, TheLastOf512Experts) {
  TURNOUT_SKIP_WITHOUT_GPU();
  const Array gate_up = Random(1).array(kBFloat16, {2048 + 511, 4096}, kGpu, 1.0 / 64);
  const Array down = Random(2).array(kBFloat16, {4096 + 511, 1024}, kGpu, 1.0 / 32);
  const MoE layer(Random(3).array(kBFloat16, {512, 4096}),
                  quantize(sliding_stack(gate_up, 512), Format::Nvfp4),
                  quantize(sliding_stack(down, 512), Format::Nvfp4), {1});
  const auto last_expert = [](const Tensor& rows) {
    const Array dense = copy_to(Device::cpu(), slice(sliding_stack(rows, 512), 0, 511, 512));
    return PlainWeight{Format::Nvfp4, quantize(dense, Format::Nvfp4).to_codes()};
  };
  const Array x = Random(4).array(kBFloat16, {1, 4096});
  const Array one = make_array(kFloat32, {1, 1}, {1});
  EXPECT_TRUE(matches_moe(run_experts(x, layer, make_array(DType::Int32, {1, 1}, {511}), one),
                          reference_experts(x, last_expert(gate_up), last_expert(down),
                                            make_array(DType::Int32, {1, 1}, {0}), one)));
}

}  // namespace
}  // namespace turnout::test
