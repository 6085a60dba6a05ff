#include "turnout/gather.hpp"

#include "arguments.hpp"
#include "bindings.hpp"
#include "call.hpp"
#include "ops/operators.hpp"

namespace turnout::python {
namespace {

using namespace nb::literals;

GatherIndices indices_of(Call& call, nb::handle lhs, nb::handle rhs) {
  return {call.optional_input("lhs_indices", lhs), call.optional_input("rhs_indices", rhs)};
}

// Rows are sorted whatever the hint says, since a wrong one must not give a wrong result.

nb::object gather_mm(nb::handle a, nb::handle b, nb::handle lhs, nb::handle rhs,
                     bool /*sorted_indices*/, nb::handle out, nb::handle stream,
                     nb::handle workspace) {
  Call call("gather_mm", a, stream, "a");
  const Tensor second = call.input("b", b);
  const GatherIndices indices = indices_of(call, lhs, rhs);
  const Result y =
      call.output(out, call.x().dtype(), gather_mm_sizes(call.x(), second, indices).out_shape);
  call.run(workspace, [&](const Context* context) {
    return ops::gather_mm(call.x(), second, indices, y.tensor, context);
  });
  return call.finish(y);
}

nb::object gather_qmm(nb::handle x, nb::handle w, nb::handle lhs, nb::handle rhs,
                      bool /*sorted_indices*/, nb::handle out, nb::handle stream,
                      nb::handle workspace) {
  const auto& weight = instance<Weight>(w, {"gather_qmm", "w"}, "Weight");
  Call call("gather_qmm", x, stream);
  const GatherIndices indices = indices_of(call, lhs, rhs);
  const Result y =
      call.output(out, call.x().dtype(), gather_qmm_sizes(call.x(), weight, indices).out_shape);
  call.run(workspace, [&](const Context* context) {
    return ops::gather_qmm(call.x(), weight, indices, y.tensor, context);
  });
  return call.finish(y);
}

nb::object segmented_mm(nb::handle a, nb::handle b, nb::handle segments, nb::handle out,
                        nb::handle stream, nb::handle workspace) {
  Call call("segmented_mm", a, stream, "a");
  const Tensor second = call.input("b", b);
  const Tensor bounds = call.input("segments", segments);
  const Result y =
      call.output(out, call.x().dtype(), segmented_mm_sizes(call.x(), second, bounds).out_shape);
  call.run(workspace, [&](const Context* context) {
    return ops::segmented_mm(call.x(), second, bounds, y.tensor, context);
  });
  return call.finish(y);
}

}  // namespace

void bind_gather(nb::module_& module) {
  const auto lhs = "lhs_indices"_a = nb::none();
  const auto rhs = "rhs_indices"_a = nb::none();
  const auto sorted = "sorted_indices"_a = false;
  define_operator(
      module, "gather_mm", gather_mm,
      "a[lhs_indices] @ b[rhs_indices], where indices address the flattened batch axes.",
      "a"_a.none(), "b"_a.none(), lhs, rhs, sorted);
  define_operator(module, "gather_qmm", gather_qmm,
                  "gather_mm with the transposes of a Weight [E, N, K].", "x"_a.none(),
                  "w"_a.none(), lhs, rhs, sorted);
  define_operator(module, "segmented_mm", segmented_mm,
                  "a[:, lo:hi] @ b[lo:hi] for each pair of segments [..., 2].", "a"_a.none(),
                  "b"_a.none(), "segments"_a.none());
}

}  // namespace turnout::python
