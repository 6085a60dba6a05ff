#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/fail.hpp"
#include "bindings.hpp"
#include "exporter.hpp"
#include "gil.hpp"
#include "operands.hpp"
#include "ops/operator.hpp"
#include "pytorch.hpp"

namespace turnout::python {

/// An operator's output.
struct Result {
  Tensor tensor;
  nb::object object;
  bool needs_conversion = false;
};

/// One call of an operator on activations `x`: its results, its workspace and its stream.
class Call {
 public:
  Call(std::string_view operation, nb::handle x, nb::handle stream, std::string_view x_name = "x")
      : operands_({operation, x_name}, x, Use::Read, stream), x_object_(x) {}
  ~Call();
  Call(const Call&) = delete;
  Call& operator=(const Call&) = delete;

  [[nodiscard]] const Tensor& x() const { return operands_.first(); }
  [[nodiscard]] Tensor input(std::string_view name, nb::handle tensor) {
    return operands_.add(name, tensor, Use::Read);
  }
  [[nodiscard]] std::optional<Tensor> optional_input(std::string_view name, nb::handle tensor,
                                                     Use use = Use::Read) {
    return operands_.add_optional(name, tensor, use);
  }

  [[nodiscard]] Tensor updated(std::string_view name, nb::handle tensor) {
    return operands_.add(name, tensor, Use::Write);
  }

  /// `out`, or if that is None, new memory.
  [[nodiscard]] Result output(nb::handle out, DType dtype, const Dims& shape);
  /// The same with a row of `width` for each row of x.
  [[nodiscard]] Result output(nb::handle out, DType dtype, std::int64_t width);
  /// The same for a tuple, in x's dtype. Whatever `out` holds must have these widths.
  [[nodiscard]] std::vector<Result> outputs(nb::handle out, const Dims& widths);
  /// One of the `count` tensors in the tuple `out`, or None if that is None.
  [[nodiscard]] nb::handle part_of(nb::handle out, int index, int count) const;

  /// Calls `op(&context)` without the GIL. If `workspace` is None, the context has as many bytes as
  /// `op(nullptr)` returns.
  template <class Operator>
  void run(nb::handle workspace, const Operator& op) {
    const Context context =
        workspace.is_none() ? allocate_workspace(op(nullptr)) : use_workspace(workspace);
    operands_.mark_written();  // Beforehand, since a call that fails may have written a part.
    without_gil([&] {
      op(&context);
      operands_.hand_back();
    });
  }

  /// The same for `op(request)`, which both sizes and computes.
  template <class Operator>
  void request(nb::handle workspace, const Numerics& numerics, const Operator& op) {
    run(workspace, [&](const Context* context) {
      ops::Request request{context != nullptr ? *context : Context{}, context != nullptr};
      request.context.numerics = numerics;
      return op(request);
    });
  }

  /// What the operator returns, once it has run.
  [[nodiscard]] nb::object finish(const Result& result) const;
  [[nodiscard]] nb::tuple finish(const std::vector<Result>& results) const;

 private:
  [[nodiscard]] Result allocate_result(DType dtype, const Dims& shape);
  [[nodiscard]] Context use_workspace(nb::handle workspace);
  [[nodiscard]] Context allocate_workspace(std::size_t bytes);

  Operands operands_;
  nb::handle x_object_;
  // A workspace that the caller did not give is in one of these four.
  std::optional<pytorch::GpuScratch> pytorch_workspace_;
  ManagedTensor library_workspace_;
  std::optional<Array> host_workspace_;
  void* stream_workspace_ = nullptr;
};

inline constexpr const char* kOperatorKeywords = R"(

out: where to write the result, or a tuple for several. By default, new memory,
    unless the operator works in place.
stream: a cudaStream_t as an int, or an object such as torch.cuda.Stream. By
    default, the current stream of the first tensor's library.
workspace: contiguous scratch memory. By default, the call allocates its own.)";

inline constexpr const char* kNumericsKeywords = R"(
activation_bits: 16 or 8. With 8, the call may round activations and weights to
    8 bits where that is faster, for an error of up to about 3% in each product.
batch_invariant: whether a token's bits must not depend on the rest of its batch.
    A GPU then keeps 16 bits, and is slower at few tokens. A CPU is slower at many.)";

inline auto activation_bits_keyword() {
  return nb::arg("activation_bits") = Numerics().activation_bits;
}

inline auto batch_invariant_keyword() { return nb::arg("batch_invariant") = false; }

/// Binds an operator. Its last arguments are the keywords `out`, `stream` and `workspace`.
template <class Scope, class Function, class... Arguments>
void define_operator(Scope& scope, const char* name, Function function, const char* doc,
                     const Arguments&... arguments) {
  scope.def(name, function, arguments..., nb::kw_only(), nb::arg("out") = nb::none(),
            nb::arg("stream") = nb::none(), nb::arg("workspace") = nb::none(),
            concat(doc, kOperatorKeywords).c_str());
}

/// The same for one on packed weights, which then takes the fields of Numerics.
template <class Scope, class Function, class... Arguments>
void define_packed_operator(Scope& scope, const char* name, Function function, const char* doc,
                            const Arguments&... arguments) {
  scope.def(name, function, arguments..., nb::kw_only(), nb::arg("out") = nb::none(),
            nb::arg("stream") = nb::none(), nb::arg("workspace") = nb::none(),
            activation_bits_keyword(), batch_invariant_keyword(),
            concat(doc, kOperatorKeywords, kNumericsKeywords).c_str());
}

}  // namespace turnout::python
