// Makes a Python function of an operator's struct, which ops/operator.hpp describes.
#pragma once

#include <array>
#include <optional>
#include <span>
#include <tuple>
#include <type_traits>
#include <vector>

#include "arguments.hpp"
#include "call.hpp"
#include "ops/operator.hpp"
#include "types.hpp"

namespace turnout::python::operators {

namespace operand = ops::operand;

/// Turns the arguments of one call into its operator's fields.
struct Fields {
  Tensor operator()(operand::Input input, TensorArg tensor) {
    return call.input(input.name, tensor);
  }
  Tensor operator()(operand::Residual residual, LikeArg tensor) {
    if (!out.is_none() && !out.is(tensor)) return call.input(residual.name, tensor);
    in_place = tensor;
    return call.updated(residual.name, tensor);
  }
  std::optional<Tensor> operator()(operand::OptionalInput input, TensorArg tensor) {
    return call.optional_input(input.name, tensor);
  }
  std::optional<Tensor> operator()(operand::Parameter parameter, TensorArg tensor) {
    return call.optional_input(parameter.name, tensor, Use::Stored);
  }
  std::optional<Tensor> operator()(operand::State state, TensorArg tensor) {
    return call.optional_input(state.name, tensor, Use::Write);
  }
  const Weight& operator()(operand::Packed packed, WeightArg weight) const {
    return instance<Weight>(weight, {operation, packed.name}, "Weight");
  }
  Dims operator()(operand::Widths widths, IntsArg sizes) const {
    return to_dims(sizes, {operation, widths.name});
  }
  bool operator()(operand::Flag /*flag*/, bool value) const { return value; }

  const char* operation;
  Call& call;
  nb::handle out;
  nb::handle in_place = {};  ///< The residual, if it is also the output.
};

template <class Kind, class... Kinds>
constexpr bool kIsAny = (std::is_same_v<Kind, Kinds> || ...);

template <class Kind>
using ArgOf = std::conditional_t<
    kIsAny<Kind, operand::Packed>, WeightArg,
    std::conditional_t<
        kIsAny<Kind, operand::Widths>, IntsArg,
        std::conditional_t<kIsAny<Kind, operand::Residual>, LikeArg,
                           std::conditional_t<kIsAny<Kind, operand::Flag>, bool, TensorArg>>>>;

template <class Kind>
auto keyword_of(Kind kind) {
  if constexpr (kIsAny<Kind, operand::Flag>) {
    return nb::arg(kind.name) = false;
  } else if constexpr (kIsAny<Kind, operand::OptionalInput, operand::Parameter, operand::State>) {
    return nb::arg(kind.name) = nb::none();
  } else if constexpr (kIsAny<Kind, operand::Widths>) {
    return nb::arg(kind.name);
  } else {
    return nb::arg(kind.name).none();
  }
}

template <class Op>
concept HasShape = requires(const Op& op) { op.shape(); };
template <class Op>
concept HasWidths = requires(const Op& op) { op.widths(); };

/// The Python type of the result and of `out`.
template <class Op>
constexpr auto result_type() {
  if constexpr (HasWidths<Op>) {
    using Widths = decltype(std::declval<Op>().widths());
    if constexpr (kIsAny<Widths, std::array<std::int64_t, 2>>) {
      return TypeText("tuple[_T, _T]");
    } else if constexpr (kIsAny<Widths, std::array<std::int64_t, 3>>) {
      return TypeText("tuple[_T, _T, _T]");
    } else {
      return TypeText("tuple[_T, ...]");
    }
  } else {
    return TypeText("_T");
  }
}

/// Allocates what `out` does not give, and calls `run` with the output or outputs.
template <class Op, class Run>
nb::object produce(const Op& op, Fields& fields, const Run& run) {
  Call& call = fields.call;
  if constexpr (HasWidths<Op>) {
    const auto widths = op.widths();
    const std::vector<Result> results =
        call.outputs(fields.out, Dims(std::span(widths.begin(), widths.end())));
    std::vector<Tensor> tensors;
    tensors.reserve(results.size());
    for (const Result& result : results) tensors.push_back(result.tensor);
    run(tensors);
    return call.finish(results);
  } else if constexpr (HasShape<Op>) {
    const Result result = call.output(fields.out, call.x().dtype(), op.shape());
    run(result.tensor);
    return call.finish(result);
  } else if (fields.in_place.is_valid()) {
    run(op.residual);
    return nb::borrow(fields.in_place);
  } else {
    run(call.updated("out", fields.out));
    return nb::borrow(fields.out);
  }
}

/// `Options` are the types of the fields of Numerics, for an operator that takes them.
template <class Op, class... Options, class... Kinds>
auto function_of(operand::Input first, Kinds... kinds) {
  using First = std::conditional_t<HasShape<Op> || HasWidths<Op>, LikeArg, TensorArg>;
  using Out = Arg<result_type<Op>()>;
  return [=](First x, ArgOf<Kinds>... arguments, Out out, StreamArg stream, TensorArg workspace,
             Options... options) -> Returns<result_type<Op>()> {
    Call call(Op::kName, x, stream, first.name);
    Fields fields{Op::kName, call, out};
    const Op op{call.x(), fields(kinds, arguments)...};
    const Numerics numerics{options...};
    return produce(op, fields, [&](const auto& outputs) {
      call.request(workspace, numerics,
                   [&](const ops::Request& request) { return op.run(outputs, request); });
    });
  };
}

template <class Op, class... Kinds>
void bind_with(nb::module_& module, Kinds... kinds) {
  if constexpr (kIsAny<operand::Packed, Kinds...>) {
    define_packed_operator(module, Op::kName, function_of<Op, int, bool>(kinds...), Op::kDoc,
                           keyword_of(kinds)...);
  } else {
    define_operator(module, Op::kName, function_of<Op>(kinds...), Op::kDoc, keyword_of(kinds)...);
  }
}

/// Binds each operator of a tuple type.
template <class... Ops>
void bind_all(nb::module_& module, std::type_identity<std::tuple<Ops...>> /*operators*/) {
  (std::apply([&](auto... kinds) { bind_with<Ops>(module, kinds...); }, Ops::kOperands), ...);
}

}  // namespace turnout::python::operators
