#include "turnout/linear.hpp"

#include "base/fail.hpp"
#include "ops/checks.hpp"
#include "ops/invocation.hpp"
#include "ops/weight_data.hpp"
#include "ops/workspace.hpp"

namespace turnout {
namespace {

format::PackedWeight matrix_of(const Weight& weight, const ops::Checks& check) {
  const detail::WeightData& data = detail::WeightData::of(weight);
  if (data.stacked) {
    fail(ErrorCode::InvalidArgument, check.operation, ": the weight is a stack of shape ",
         weight.shape(), ", but must be a matrix [N, K]");
  }
  return data.packed();
}

void check_bias(const Tensor& bias, i64 outputs, const ops::Checks& check) {
  check.float_dtype("bias", bias.dtype());
  if (bias.rank() != 1 || bias.shape()[0] != outputs) {
    fail(ErrorCode::InvalidArgument, check.operation, ": bias has shape ", bias.shape(),
         ", but must be [", outputs, "]");
  }
}

/// Returns the workspace that the call needs, and makes the call if there is a `context`.
std::size_t invoke_linear(const Tensor& x, const Weight& weight, const std::optional<Tensor>& bias,
                          const Tensor& out, const Context* context) {
  const ops::Checks check{"linear", weight.device()};
  const format::PackedWeight matrix = matrix_of(weight, check);
  const i64 tokens = check.activations(x, matrix.layout.columns);
  check.dtype("out", out.dtype(), {x.dtype()});
  check.row_per_token("out", out, x, matrix.layout.rows);
  if (bias) check_bias(*bias, matrix.layout.rows, check);

  static constexpr Rows kNoBias;
  const format::Backend& backend = ops::backend_of(check.device);
  ops::Invocation invocation(check);
  const Rows& x_rows = invocation.read("x", x, {backend.input_alignment()});
  const Rows& bias_row = bias ? invocation.read("bias", *bias) : kNoBias;
  const Rows& out_rows = invocation.write("out", out);
  if (tokens == 0 || matrix.layout.rows == 0) return 0;
  return invocation.run(
      backend.linear_scratch_bytes(matrix.layout, tokens), context,
      [&](format::Call call) { backend.linear(x_rows, matrix, bias_row, out_rows, call); });
}

}  // namespace

void linear(const Tensor& x, const Weight& weight, const std::optional<Tensor>& bias,
            const Tensor& out, const Context& context) {
  invoke_linear(x, weight, bias, out, &context);
}

std::size_t ops::workspace_for_linear(const Tensor& x, const Weight& weight,
                                      const std::optional<Tensor>& bias, const Tensor& out) {
  return invoke_linear(x, weight, bias, out, nullptr);
}

std::size_t linear_workspace_bytes(const Weight& weight, std::int64_t max_tokens) {
  const ops::Checks check{"linear_workspace_bytes", weight.device()};
  const format::Layout layout = matrix_of(weight, check).layout;
  check.token_count(max_tokens);
  if (max_tokens == 0 || layout.rows == 0) return 0;
  return ops::with_alignment_slack(
      ops::activation_staging_bytes(check.device, max_tokens, layout.columns, layout.rows) +
      ops::staging_bytes(1, layout.rows, DType::Float32) +
      ops::backend_of(check.device).linear_scratch_bytes(layout, max_tokens));
}

void prepare_linear(const Weight& weight, DType dtype, std::int64_t max_tokens) {
  const ops::Checks check{"prepare_linear", weight.device()};
  const format::Layout layout = matrix_of(weight, check).layout;
  check.activation_dtype("dtype", dtype);
  check.token_count(max_tokens);
  if (max_tokens == 0 || layout.rows == 0) return;
  ops::backend_of(check.device).prepare_linear(layout, dtype, max_tokens);
}

}  // namespace turnout
