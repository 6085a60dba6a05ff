#pragma once

#include <algorithm>
#include <array>
#include <initializer_list>
#include <span>
#include <string_view>

#include "ops/invocation.hpp"
#include "ops/operator.hpp"

namespace turnout::ops {

/// `sizes` is from `fewest` to four widths that add up to the weight's rows.
void check_sizes(std::string_view operation, const Dims& sizes, const Weight& weight, int fewest);

/// What the projections share: the input, and the outputs among which the weight's rows are split.
class ProjectionCall {
 public:
  using Names = std::array<std::string_view, backend::kMaxTargets>;
  static constexpr Names kNumbered = {"out[0]", "out[1]", "out[2]", "out[3]"};

  ProjectionCall(std::string_view operation, const Tensor& x, const Weight& weight,
                 const Request& request);

  /// The next output, which starts as `initial` if that is given.
  void output(std::string_view name, const Tensor& out, i64 width, const Tensor* initial = nullptr);
  /// The only output. `out` is either `residual` itself, or separate memory that gets the sum.
  void accumulate(const Tensor& residual, const Tensor& out);
  /// All the outputs, whose widths must add up to the weight's rows.
  void split(std::span<const Tensor> outs, const Names& names = kNumbered);
  /// All the outputs, one for each weight.
  void output_each(std::initializer_list<const Weight*> weights, std::span<const Tensor> outs);

  /// `conv_params()` is called once the tensors are staged.
  template <class ConvParams = backend::PostOpParams (*)()>
  std::size_t run(
      backend::Epilogue epilogue, backend::PostOp conv = backend::PostOp::None,
      const ConvParams& conv_params = [] { return backend::PostOpParams{}; }) {
    if (tokens == 0 || count_ == 0) return 0;
    backend::Projection projection = {epilogue, {targets_.data(), count_}, conv};
    Arena counter;
    const backend::ProjectionSteps steps(projection, counter);
    std::size_t scratch = 0;
    for (const backend::Target& target : projection.targets)
      scratch = std::max(scratch, backend_.linear_scratch_bytes(target.weight.layout, tokens));
    scratch += counter.used();
    return invocation.run(scratch, request_.launch_context(), [&](backend::Call call) {
      for (std::size_t i = 0; i < count_; ++i) targets_.at(i).out = *outputs_.at(i);
      projection.step = conv_params();
      backend_.project(x_rows_, projection, call);
    });
  }

  const Checks check;
  Invocation invocation;
  quant::PackedWeight matrix;
  const i64 tokens;

 private:
  void check_like_output(std::string_view name, const Tensor& tensor, i64 width) const;

  const Request& request_;
  const backend::Backend& backend_;
  const Tensor& x_;
  const Rows& x_rows_;
  std::array<backend::Target, backend::kMaxTargets> targets_;
  std::array<const Rows*, backend::kMaxTargets> outputs_{};
  std::size_t count_ = 0;
  i64 next_row_ = 0;
};

}  // namespace turnout::ops
