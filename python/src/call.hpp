#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string_view>

#include "bindings.hpp"
#include "exporter.hpp"
#include "operands.hpp"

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
  Call(std::string_view operation, nb::handle x, nb::handle stream)
      : operands_({operation, "x"}, x, Use::Read, stream), x_object_(x) {}
  ~Call();
  Call(const Call&) = delete;
  Call& operator=(const Call&) = delete;

  [[nodiscard]] const Tensor& x() const { return operands_.first(); }
  [[nodiscard]] Tensor input(std::string_view name, nb::handle tensor) {
    return operands_.add(name, tensor, Use::Read);
  }
  [[nodiscard]] std::optional<Tensor> optional_input(std::string_view name, nb::handle tensor) {
    return operands_.add_optional(name, tensor, Use::Read);
  }

  /// `out`, or if that is None, new memory with a row of `width` for each row of x.
  [[nodiscard]] Result output(nb::handle out, DType dtype, std::int64_t width);

  /// Calls `compute(Context)` without the GIL. If `workspace` is None, it gets `bytes_needed()`.
  template <class BytesNeeded, class Compute>
  void run(nb::handle workspace, const BytesNeeded& bytes_needed, const Compute& compute) {
    const Context context =
        workspace.is_none() ? allocate_workspace(bytes_needed()) : use_workspace(workspace);
    without_gil([&] { compute(context); });
  }

  /// What the operator returns, once it has run.
  [[nodiscard]] nb::object finish(const Result& result) const;

 private:
  [[nodiscard]] Result allocate_result(DType dtype, const Dims& shape);
  [[nodiscard]] Context use_workspace(nb::handle workspace);
  [[nodiscard]] Context allocate_workspace(std::size_t bytes);

  Operands operands_;
  nb::handle x_object_;
  // A workspace that the caller did not give is in one of these three.
  ManagedTensor library_workspace_;
  std::optional<Array> host_workspace_;
  void* stream_workspace_ = nullptr;
};

}  // namespace turnout::python
