#include <nanobind/stl/string_view.h>

#include <cstdint>

#include "arguments.hpp"
#include "bindings.hpp"
#include "gil.hpp"
#include "operator_binding.hpp"
#include "ops/gather.hpp"
#include "ops/linear.hpp"
#include "ops/projections.hpp"
#include "turnout/linear.hpp"
#include "turnout/projections.hpp"

namespace turnout::python {
namespace {

using namespace nb::literals;

void prepare(const Weight& weight, DTypeArg dtype, std::int64_t max_tokens, int activation_bits,
             bool batch_invariant) {
  const DType type = parse_dtype(dtype, {"prepare_linear", "dtype"});
  interruptibly(
      [&] { prepare_linear(weight, type, max_tokens, {activation_bits, batch_invariant}); });
}

template <auto kBound>
std::size_t workspace_bytes(const Weight& weight, std::int64_t max_tokens, int activation_bits,
                            bool batch_invariant) {
  return kBound(weight, max_tokens, {activation_bits, batch_invariant});
}

}  // namespace

void bind_operators(nb::module_& module) {
  operators::bind_all(module, std::type_identity<std::tuple<ops::Linear>>());
  operators::bind_all(module, std::type_identity<ops::Projections>());
  operators::bind_all(module, std::type_identity<ops::GatheredProducts>());
  module.def("linear_workspace_bytes", workspace_bytes<linear_workspace_bytes>, "w"_a,
             "max_tokens"_a, nb::kw_only(), activation_bits_keyword(), batch_invariant_keyword(),
             R"(The bytes of workspace that suffice for linear(x, w) with up to max_tokens rows.

It holds for any dtype and strides, and for calls with the same two keywords.
Pass contiguous memory of that size, on w's device, as workspace=, and a call
with out= allocates nothing.)");
  module.def("projection_workspace_bytes", workspace_bytes<projection_workspace_bytes>, "w"_a,
             "max_tokens"_a, nb::kw_only(), activation_bits_keyword(), batch_invariant_keyword(),
             R"(As linear_workspace_bytes, for any fused projection of w, such as linear_swiglu.

linear_pair needs the sum for its two weights.)");
  module.def(
      "check_numerics",
      [](std::string_view operation, int activation_bits) {
        static_cast<void>(ops::Checks{operation, {}}.backend({activation_bits}));
      },
      "operation"_a, "activation_bits"_a);
  module.def("prepare_linear", prepare, "w"_a, "dtype"_a, "max_tokens"_a, nb::kw_only(),
             activation_bits_keyword(), batch_invariant_keyword(),
             R"(Compiles and loads the kernels for linear(x, w) with up to max_tokens rows.

dtype is x's, such as "bfloat16" or torch.float16. Without this, the first call
that needs a kernel compiles it.)");
}

}  // namespace turnout::python
