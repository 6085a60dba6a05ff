#include "turnout/projections.hpp"

#include <algorithm>
#include <array>
#include <cstdint>
#include <vector>

#include "arguments.hpp"
#include "bindings.hpp"
#include "call.hpp"
#include "ops/operators.hpp"

namespace turnout::python {
namespace {

using namespace nb::literals;

const Weight& weight_of(nb::handle w, std::string_view operation, std::string_view name = "w") {
  return instance<Weight>(w, {operation, name}, "Weight");
}

/// Checked before the results are allocated from them.
Dims parse_sizes(nb::handle sizes, std::string_view operation, const Weight& weight, int fewest) {
  constexpr int kMost = 4;
  const Name name = {operation, "sizes"};
  const Dims values = to_dims(sizes, name);
  const std::int64_t rows = weight.shape()[-2];
  std::int64_t left = rows;
  for (const std::int64_t size : values) left = size < 0 || size > left ? -1 : left - size;
  if (values.size() < fewest || values.size() > kMost || left != 0) {
    raise(PyExc_ValueError, name, " is ", to_string(values), ", but must be ",
          fewest == kMost ? "4" : "1 to 4", " widths that add up to the rows of w, ",
          to_string(weight.shape()));
  }
  return values;
}

std::vector<Tensor> tensors_of(const std::vector<Result>& results) {
  std::vector<Tensor> tensors;
  tensors.reserve(results.size());
  for (const Result& result : results) tensors.push_back(result.tensor);
  return tensors;
}

/// Calls `op(residual, out, context)`. Without `out`, the residual itself is the result.
template <class Operator>
nb::object accumulate(Call& call, nb::handle residual, nb::handle out, nb::handle workspace,
                      const Operator& op) {
  const bool in_place = out.is_none() || out.is(residual);
  const Tensor start =
      in_place ? call.updated("residual", residual) : call.input("residual", residual);
  const Tensor end = in_place ? start : call.updated("out", out);
  const bool same = end.data() == start.data() && end.shape() == start.shape() &&
                    end.strides() == start.strides() && end.dtype() == start.dtype();
  call.run(workspace,
           [&](const Context* context) { return op(start, same ? start : end, context); });
  return nb::borrow(in_place ? residual : out);
}

nb::object linear_add(nb::handle x, nb::handle w, nb::handle residual, nb::handle out,
                      nb::handle stream, nb::handle workspace) {
  const Weight& weight = weight_of(w, "linear_add");
  Call call("linear_add", x, stream);
  return accumulate(call, residual, out, workspace,
                    [&](const Tensor& start, const Tensor& end, const Context* context) {
                      return ops::linear_add(call.x(), weight, start, end, context);
                    });
}

nb::object linear_dynamic_grouped_conv_add(nb::handle x, nb::handle w, nb::handle base,
                                           nb::handle delta, nb::handle residual, nb::handle out,
                                           nb::handle stream, nb::handle workspace) {
  constexpr std::string_view kName = "linear_dynamic_grouped_conv_add";
  const Weight& weight = weight_of(w, kName);
  Call call(kName, x, stream);
  const Tensor bases = call.input("base", base);
  const Tensor deltas = call.input("delta", delta);
  return accumulate(call, residual, out, workspace,
                    [&](const Tensor& start, const Tensor& end, const Context* context) {
                      return ops::linear_dynamic_grouped_conv_add(call.x(), weight, bases, deltas,
                                                                  start, end, context);
                    });
}

nb::tuple linear_pair(nb::handle x, nb::handle w0, nb::handle w1, nb::handle out, nb::handle stream,
                      nb::handle workspace) {
  const Weight& first = weight_of(w0, "linear_pair", "w0");
  const Weight& second = weight_of(w1, "linear_pair", "w1");
  Call call("linear_pair", x, stream);
  const std::vector<Result> y = call.outputs(out, {first.shape()[-2], second.shape()[-2]});
  call.run(workspace, [&](const Context* context) {
    return ops::linear_pair(call.x(), first, second, y[0].tensor, y[1].tensor, context);
  });
  return call.finish(y);
}

/// For the transformers layer, whose q, k and v stay modules of their own.
nb::tuple linear_three(nb::handle x, const Weight& q, const Weight& k, const Weight& v) {
  Call call("linear", x, nb::none());
  const std::vector<Result> y =
      call.outputs(nb::none(), {q.shape()[-2], k.shape()[-2], v.shape()[-2]});
  const std::vector<Tensor> tensors = tensors_of(y);
  const std::array weights = {q, k, v};
  call.run(nb::none(), [&](const Context* context) {
    return ops::linear_each("linear", call.x(), weights, tensors, context);
  });
  return call.finish(y);
}

nb::object linear_swiglu(nb::handle x, nb::handle w, nb::handle out, nb::handle stream,
                         nb::handle workspace) {
  const Weight& weight = weight_of(w, "linear_swiglu");
  Call call("linear_swiglu", x, stream);
  const Result y = call.output(out, call.x().dtype(), weight.shape()[-2] / 2);
  call.run(workspace, [&](const Context* context) {
    return ops::linear_swiglu(call.x(), weight, y.tensor, context);
  });
  return call.finish(y);
}

nb::tuple attn_input_proj(nb::handle x, nb::handle w, nb::handle sizes, nb::handle out,
                          nb::handle stream, nb::handle workspace) {
  const Weight& weight = weight_of(w, "attn_input_proj");
  const Dims widths = parse_sizes(sizes, "attn_input_proj", weight, 1);
  Call call("attn_input_proj", x, stream);
  const std::vector<Result> y = call.outputs(out, widths);
  const std::vector<Tensor> tensors = tensors_of(y);
  call.run(workspace, [&](const Context* context) {
    return ops::attn_input_proj(call.x(), weight, tensors, context);
  });
  return call.finish(y);
}

nb::tuple gdn_input_proj(nb::handle x, nb::handle w, nb::handle sizes, nb::handle conv,
                         nb::handle state, nb::handle state_slots, nb::handle seq_offsets,
                         nb::handle out, nb::handle stream, nb::handle workspace) {
  const Weight& weight = weight_of(w, "gdn_input_proj");
  const Dims widths = parse_sizes(sizes, "gdn_input_proj", weight, 4);
  Call call("gdn_input_proj", x, stream);
  std::optional<CausalConv> causal;
  if (!conv.is_none()) {
    causal = {call.input("conv", conv), std::nullopt,
              call.optional_input("state_slots", state_slots),
              call.optional_input("seq_offsets", seq_offsets)};
    if (!state.is_none()) causal->state = call.updated("state", state);
  } else if (!state.is_none() || !state_slots.is_none() || !seq_offsets.is_none()) {
    raise(PyExc_ValueError,
          "gdn_input_proj: state, state_slots and seq_offsets belong to the convolution, but conv "
          "is None");
  }
  const std::vector<Result> y = call.outputs(out, {widths[0] + widths[1] + widths[2], widths[3]});
  call.run(workspace, [&](const Context* context) {
    return ops::gdn_input_proj(call.x(), weight, causal, y[0].tensor, y[1].tensor, context);
  });
  return call.finish(y);
}

nb::object dynamic_grouped_conv(nb::handle u, nb::handle base, nb::handle delta, nb::handle out,
                                nb::handle stream, nb::handle workspace) {
  Call call("dynamic_grouped_conv", u, stream, "u");
  const Tensor bases = call.input("base", base);
  const Tensor deltas = call.input("delta", delta);
  const Result y = call.output(out, call.x().dtype(), call.x().shape());
  call.run(workspace, [&](const Context* context) {
    return ops::dynamic_grouped_conv(call.x(), bases, deltas, y.tensor, context);
  });
  return call.finish(y);
}

}  // namespace

void bind_projections(nb::module_& module) {
  const auto x = "x"_a.none();
  const auto w = "w"_a.none();
  define_operator(module, "linear_add", linear_add,
                  "residual += x w^T, in place unless out is given.", x, w, "residual"_a.none());
  define_operator(module, "linear_pair", linear_pair, "(x w0^T, x w1^T).", x, "w0"_a.none(),
                  "w1"_a.none());
  module.def("linear_three", linear_three, x, "q"_a, "k"_a, "v"_a);
  define_operator(module, "linear_swiglu", linear_swiglu,
                  "silu(gate) * up, for the two halves of x w^T.", x, w);
  define_operator(module, "attn_input_proj", attn_input_proj,
                  "x w^T, cut into up to four tensors of these widths.", x, w, "sizes"_a);
  define_operator(module, "gdn_input_proj", gdn_input_proj,
                  "(qkv, z) of x w^T, whose rows are q, k, v and z. With conv, qkv is silu of its "
                  "causal convolution.",
                  x, w, "sizes"_a, "conv"_a = nb::none(), "state"_a = nb::none(),
                  "state_slots"_a = nb::none(), "seq_offsets"_a = nb::none());
  define_operator(
      module, "dynamic_grouped_conv", dynamic_grouped_conv,
      "Two taps over u [B, T, H], whose coefficients are base [2, H] plus delta [B, T, 2, H / 16].",
      "u"_a.none(), "base"_a.none(), "delta"_a.none());
  define_operator(
      module, "linear_dynamic_grouped_conv_add", linear_dynamic_grouped_conv_add,
      "residual += dynamic_grouped_conv(x w^T, base, delta), in place unless out is given.", x, w,
      "base"_a.none(), "delta"_a.none(), "residual"_a.none());
  module.def("projection_workspace_bytes", projection_workspace_bytes, "w"_a, "max_tokens"_a,
             "Enough workspace for any fused projection of w with up to max_tokens rows.");
}

}  // namespace turnout::python
