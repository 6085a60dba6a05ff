#include "turnout/linear.hpp"

#include "base/fail.hpp"
#include "ops/checks.hpp"
#include "ops/invocation.hpp"
#include "ops/linear.hpp"

namespace turnout {
namespace {

void check_bias(const Tensor& bias, i64 outputs, const ops::Checks& check) {
  check.float_dtype("bias", bias.dtype());
  if (bias.rank() != 1 || bias.shape()[0] != outputs) {
    fail(ErrorCode::InvalidArgument, check.operation, ": bias has shape ", bias.shape(),
         ", but must be [", outputs, "]");
  }
}

}  // namespace

std::size_t ops::Linear::run(const Tensor& out, const Request& request) const {
  const Checks check{kName, w.device()};
  const quant::PackedWeight matrix = check.matrix(w);
  const i64 tokens = check.activations(x, matrix.layout.columns);
  check.dtype("out", out.dtype(), {x.dtype()});
  check.row_per_token("out", out, x, matrix.layout.rows);
  if (bias) check_bias(*bias, matrix.layout.rows, check);

  static constexpr Rows kNoBias;
  const backend::Backend& backend = check.backend(request.context.numerics);
  Invocation invocation(check);
  const Rows& x_rows = invocation.read("x", x, {backend.input_alignment()});
  const Rows& bias_row = bias ? invocation.read("bias", *bias) : kNoBias;
  const Rows& out_rows = invocation.write("out", out);
  if (tokens == 0 || matrix.layout.rows == 0) return 0;
  return invocation.run(
      backend.linear_scratch_bytes(matrix.layout, tokens), request.launch_context(),
      [&](backend::Call call) { backend.linear(x_rows, matrix, bias_row, out_rows, call); });
}

void linear(const Tensor& x, const Weight& weight, const std::optional<Tensor>& bias,
            const Tensor& out, const Context& context) {
  ops::launch(ops::Linear{x, weight, bias}, out, context);
}

std::size_t linear_workspace_bytes(const Weight& weight, std::int64_t max_tokens,
                                   const Numerics& numerics) {
  const ops::Checks check{"linear_workspace_bytes", weight.device()};
  const quant::Layout layout = check.matrix(weight).layout;
  check.token_count(max_tokens);
  const backend::Backend& backend = check.backend(numerics);
  if (max_tokens == 0 || layout.rows == 0) return 0;
  return ops::with_alignment_slack(
      ops::activation_staging_bytes(check.device, max_tokens, layout.columns, layout.rows) +
      ops::staging_bytes(1, layout.rows, DType::Float32) +
      backend.linear_scratch_bytes(layout, max_tokens));
}

void prepare_linear(const Weight& weight, DType dtype, std::int64_t max_tokens,
                    const Numerics& numerics) {
  const ops::Checks check{"prepare_linear", weight.device()};
  const quant::Layout layout = check.matrix(weight).layout;
  check.activation_dtype("dtype", dtype);
  check.token_count(max_tokens);
  const backend::Backend& backend = check.backend(numerics);
  if (max_tokens == 0 || layout.rows == 0) return;
  backend.prepare_linear(layout, dtype, max_tokens);
}

}  // namespace turnout
