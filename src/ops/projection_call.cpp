#include "ops/projection_call.hpp"

#include <string>

#include "base/fail.hpp"

namespace turnout::ops {

void check_sizes(std::string_view operation, const Dims& sizes, const Weight& weight, int fewest) {
  i64 left = weight.shape()[-2];
  for (const i64 size : sizes) left = size < 0 || size > left ? -1 : left - size;
  if (sizes.size() >= fewest && sizes.size() <= backend::kMaxTargets && left == 0) return;
  fail(ErrorCode::InvalidArgument, operation, ": sizes is ", sizes, ", but must be ",
       fewest < backend::kMaxTargets ? std::to_string(fewest) + " to " : "", backend::kMaxTargets,
       " widths that add up to the rows of w, ", weight.shape());
}

ProjectionCall::ProjectionCall(std::string_view operation, const Tensor& x, const Weight& weight,
                               const Request& request)
    : check{operation, weight.device()},
      invocation(check),
      matrix(check.matrix(weight)),
      tokens(check.activations(x, matrix.layout.columns)),
      request_(request),
      backend_(check.backend(request.context.numerics)),
      x_(x),
      x_rows_(invocation.read("x", x, {backend_.input_alignment()})) {}

void ProjectionCall::output(std::string_view name, const Tensor& out, i64 width,
                            const Tensor* initial) {
  check_like_output(name, out, width);
  const Rows& rows =
      initial == nullptr ? invocation.write(name, out) : invocation.update(name, out, *initial);
  if (width > 0) {
    outputs_.at(count_) = &rows;
    targets_.at(count_++) = {matrix, next_row_, rows};
  }
  next_row_ += width;
}

void ProjectionCall::accumulate(const Tensor& residual, const Tensor& out) {
  check_like_output("residual", residual, matrix.layout.rows);
  const bool in_place =
      &out == &residual || (out.data() == residual.data() && out.device() == residual.device() &&
                            out.dtype() == residual.dtype() && out.shape() == residual.shape() &&
                            out.strides() == residual.strides());
  output(in_place ? "residual" : "out", in_place ? residual : out, matrix.layout.rows, &residual);
}

void ProjectionCall::split(std::span<const Tensor> outs, const Names& names) {
  if (outs.empty() || outs.size() > names.size()) {
    fail(ErrorCode::InvalidArgument, check.operation, ": there are ", outs.size(),
         " outputs, but must be from 1 to ", names.size());
  }
  for (std::size_t i = 0; i < outs.size(); ++i) {
    output(names.at(i), outs[i], outs[i].rank() == 0 ? 0 : outs[i].shape()[-1]);
  }
  if (next_row_ == matrix.layout.rows) return;
  std::string shapes;
  for (const Tensor& out : outs) shapes += (shapes.empty() ? "" : ", ") + to_string(out.shape());
  fail(ErrorCode::InvalidArgument, check.operation, ": the outputs ", shapes, " have ", next_row_,
       " columns in all, but the weight has ", matrix.layout.rows, " rows");
}

void ProjectionCall::output_each(std::initializer_list<const Weight*> weights,
                                 std::span<const Tensor> outs) {
  for (std::size_t i = 0; i < weights.size(); ++i) {
    const Weight& weight = *weights.begin()[i];
    const quant::PackedWeight next = check.matrix(weight);
    if (weight.device() != check.device || next.layout.columns != matrix.layout.columns) {
      fail(ErrorCode::InvalidArgument, check.operation, ": the weights are ",
           Dims{matrix.layout.rows, matrix.layout.columns}, " on ", check.device, " and ",
           weight.shape(), " on ", weight.device(), "; they need the same K and device");
    }
    matrix = next;
    next_row_ = 0;
    output(kNumbered.at(i), outs[i], matrix.layout.rows);
  }
}

void ProjectionCall::check_like_output(std::string_view name, const Tensor& tensor,
                                       i64 width) const {
  check.memory(name, tensor);
  check.dtype(name, tensor.dtype(), {x_.dtype()});
  check.row_per_token(name, tensor, x_, width);
}

}  // namespace turnout::ops
