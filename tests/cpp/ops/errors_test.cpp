// Bad input gets an error that names the cause, and nothing is written.
#include "ops/calls.hpp"
#include "support/checks.hpp"
#include "support/devices.hpp"
#include "turnout/linear.hpp"

namespace turnout::test {
namespace {

constexpr ErrorCode kArgument = ErrorCode::InvalidArgument;
constexpr ErrorCode kType = ErrorCode::InvalidType;

using Words = std::initializer_list<std::string_view>;

Fenced tensor(const Dims& shape, Device device, DType dtype = kBFloat16) {
  return {dtype, shape, device};
}

void expect_linear_error(ErrorCode code, Words words, const Tensor& x, const Weight& weight,
                         const Fenced& out, const std::optional<Tensor>& bias = std::nullopt) {
  const Workspace workspace(1 << 16, weight.device());
  EXPECT_TRUE(fails_with(code, words, [&] { linear(x, weight, bias, out, workspace.context()); }));
  EXPECT_TRUE(out.untouched());
}

void expect_constructor_error(ErrorCode code, Words words, const Tensor& router,
                              const Weight& gate_up, const Weight& down, int top_k) {
  EXPECT_TRUE(fails_with(code, words, [&] { MoE(router, gate_up, down, {top_k}); }));
}

Weight weight(const Dims& shape, Device device) {
  return Random(1).weight(kNvfp4, shape).pack(device);
}

TURNOUT_SUITE_ON_BOTH_DEVICES(Errors);

TEST_P(Errors, LinearShapes) {
  const Weight w = weight({8, 32}, device());
  const Fenced x = tensor({2, 32}, device());
  const Fenced out = tensor({2, 8}, device());
  expect_linear_error(kArgument, {"linear", "[2, 48]", "32"}, tensor({2, 48}, device()), w, out);
  expect_linear_error(kArgument, {"x has shape []"}, tensor({}, device()), w, out);
  expect_linear_error(kArgument, {"out", "[3, 8]", "[2, 8]"}, x, w, tensor({3, 8}, device()));
  expect_linear_error(kArgument, {"out", "[16]", "[2, 8]"}, x, w, tensor({16}, device()));
  expect_linear_error(kArgument, {"bias", "[9]", "[8]"}, x, w, out, tensor({9}, device()));
  expect_linear_error(kArgument, {"stack", "[2, 8, 32]"}, x, weight({2, 8, 32}, device()), out);
  expect_linear_error(kArgument, {"x", "null"}, {nullptr, kBFloat16, {2, 32}, device()}, w, out);
}

TEST_P(Errors, LinearTypes) {
  const Weight w = weight({8, 32}, device());
  const Fenced x = tensor({2, 32}, device());
  const Fenced out = tensor({2, 8}, device());
  expect_linear_error(kType, {"x is int32"}, tensor({2, 32}, device(), DType::Int32), w, out);
  expect_linear_error(kType, {"out is float16", "bfloat16"}, x, w,
                      tensor({2, 8}, device(), kFloat16));
  expect_linear_error(kType, {"bias is float64"}, x, w, out, tensor({8}, device(), DType::Float64));
  EXPECT_TRUE(
      fails_with(kType, {"prepare_linear", "int8"}, [&] { prepare_linear(w, DType::Int8, 1); }));
}

TEST_P(Errors, OverlappingMemory) {
  const Weight w = weight({32, 32}, device());
  const Fenced x = tensor({2, 32}, device());
  const Fenced out = tensor({2, 32}, device());
  expect_linear_error(kArgument, {"out overlaps x"}, x, w, x);
  expect_linear_error(kArgument, {"overlaps itself"}, x, w,
                      {kBFloat16, {2, 32}, {16, 1}, device()});
  EXPECT_TRUE(fails_with(kArgument, {"workspace overlaps"},
                         [&] { linear(x, w, std::nullopt, out, {nullptr, out.data(), 1 << 20}); }));
}

TEST_P(Errors, TooSmallAWorkspace) {
  const Layer layer(kNvfp4, {}, device());
  const Fenced x = tensor({2, 256}, device());
  const Fenced out = tensor({2, 256}, device());
  const Workspace small(100, device());
  EXPECT_TRUE(fails_with(kArgument, {"MoE", "has 100 bytes", "needs"},
                         [&] { layer.moe(x, out, small.context()); }));
  EXPECT_TRUE(fails_with(kArgument, {"has 0 bytes"},
                         [&] { layer.moe(x, out, {nullptr, nullptr, 1 << 20}); }));
  EXPECT_TRUE(out.untouched());
}

TEST_P(Errors, TokenCounts) {
  const MoE layer = Layer(kNvfp4, {}, device()).moe;
  const Weight w = weight({8, 32}, device());
  EXPECT_TRUE(fails_with(kArgument, {"-1 tokens"},
                         [&] { static_cast<void>(linear_workspace_bytes(w, -1)); }));
  EXPECT_TRUE(fails_with(kArgument, {"-1 tokens"}, [&] { layer.prepare(kBFloat16, -1); }));
  EXPECT_TRUE(fails_with(kArgument, {"1073741824 tokens"},
                         [&] { static_cast<void>(layer.workspace_bytes(1 << 30)); }));
}

TEST_P(Errors, MakingALayer) {
  const Array router = Random(1).array(kFloat32, {4, 32}, device());
  const Weight gate_up = weight({4, 32, 32}, device());
  const Weight down = weight({4, 32, 16}, device());
  expect_constructor_error(kArgument, {"top_k is 0", "1 to 4"}, router, gate_up, down, 0);
  expect_constructor_error(kArgument, {"top_k is 5", "1 to 4"}, router, gate_up, down, 5);
  expect_constructor_error(kArgument, {"router", "[3, 32]", "[4, 32]"}, slice(router, 0, 0, 3),
                           gate_up, down, 2);
  expect_constructor_error(kType, {"router is int32"}, tensor({4, 32}, device(), DType::Int32),
                           gate_up, down, 2);
  expect_constructor_error(kArgument, {"router[0, 0]", "finite"}, tensor({4, 32}, device()),
                           gate_up, down, 2);
  expect_constructor_error(kArgument, {"gate_up", "[4, 32, 16]", "[4, 32, 32]"}, router, down, down,
                           2);
  expect_constructor_error(kArgument, {"down", "[32, 16]"}, router, gate_up,
                           weight({32, 16}, device()), 2);
}

TEST_P(Errors, CallingALayer) {
  const Layer layer(kNvfp4, {}, device());
  const Workspace workspace(layer.moe.workspace_bytes(3), device());
  const Context context = workspace.context();
  const Fenced x = tensor({3, 256}, device());
  const Fenced out = tensor({3, 256}, device());
  const Fenced ids = tensor({3, 2}, device(), DType::Int32);
  const Fenced weights = tensor({3, 2}, device(), kFloat32);
  const MoE& moe = layer.moe;
  EXPECT_TRUE(fails_with(kArgument, {"MoE", "[3, 255]", "256"},
                         [&] { moe(slice(x, 1, 0, 255), out, context); }));
  EXPECT_TRUE(fails_with(kArgument, {"out overlaps x"}, [&] { moe(x, x, context); }));
  EXPECT_TRUE(fails_with(kType, {"MoE.route", "ids is float32"},
                         [&] { moe.route(x, weights, weights, context); }));
  EXPECT_TRUE(fails_with(kArgument, {"MoE.route", "[2, 2]", "[3, 2]"},
                         [&] { moe.route(x, ids, slice(weights, 0, 0, 2), context); }));
  EXPECT_TRUE(fails_with(kType, {"MoE.experts", "weights is int32"},
                         [&] { moe.experts(x, ids, ids, out, context); }));
  EXPECT_TRUE(fails_with(kArgument, {"MoE.experts", "[3, 1]", "[3, 2]"},
                         [&] { moe.experts(x, slice(ids, 1, 0, 1), weights, out, context); }));
  for (const Fenced& written : {x, out, ids, weights}) EXPECT_TRUE(written.untouched());
  EXPECT_TRUE(LayerCall(layer, kBFloat16, 3).check());
}

TEST(CpuErrors, AGpuTensorIsNeverComputedOnTheCpu) {
  const Fenced memory = tensor({2, 32}, {});
  const Tensor x(memory.data(), kBFloat16, {2, 32}, Device::cuda());
  expect_linear_error(kArgument, {"x is on cuda:0", "cpu"}, x, weight({8, 32}, {}),
                      tensor({2, 8}, {}));
}

TEST(GpuErrors, MixedDevicesAndFloat32) {
  TURNOUT_SKIP_WITHOUT_GPU();
  const Device gpu = Device::cuda();
  const Weight w = weight({8, 32}, gpu);
  expect_linear_error(kArgument, {"out is on cpu", "cuda:0"}, tensor({2, 32}, gpu), w,
                      tensor({2, 8}, {}));
  expect_linear_error(kType, {"float32", "only the CPU"}, tensor({2, 32}, gpu, kFloat32), w,
                      tensor({2, 8}, gpu, kFloat32));
  expect_constructor_error(kArgument, {"gate_up is on cpu", "cuda:0"},
                           Random(1).array(kFloat32, {4, 32}), weight({4, 32, 32}, {}),
                           weight({4, 32, 16}, gpu), 2);
}

}  // namespace
}  // namespace turnout::test
