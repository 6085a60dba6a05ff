#include "ops/embedding.hpp"

#include "arguments.hpp"
#include "bindings.hpp"
#include "call.hpp"

namespace turnout::python {
namespace {

using namespace nb::literals;

Returns<"_T"> embedding(LikeArg ids, WeightArg w, DTypeArg dtype, LikeArg out, StreamArg stream,
                        TensorArg workspace) {
  constexpr const char* kName = ops::Embedding::kName;
  Call call(kName, ids, stream, "ids");
  const ops::Embedding op{call.x(), instance<Weight>(w, {kName, "w"}, "Weight")};
  const Result result = call.output(out, parse_dtype(dtype, {kName, "dtype"}), op.shape());
  call.run(workspace, [&](const Context* context) {
    return op.run(result.tensor, {context != nullptr ? *context : Context{}, context != nullptr});
  });
  return call.finish(result);
}

}  // namespace

void bind_embedding(nb::module_& module) {
  define_operator(module, ops::Embedding::kName, embedding, ops::Embedding::kDoc, "ids"_a.none(),
                  "w"_a.none(), "dtype"_a);
}

}  // namespace turnout::python
