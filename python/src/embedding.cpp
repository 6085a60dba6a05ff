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

Returns<"_T"> decode_columns(LikeArg like, WeightArg w, i64 start, i64 stop, LikeArg out,
                             StreamArg stream, TensorArg workspace) {
  constexpr const char* kName = ops::DecodeColumns::kName;
  Call call(kName, like, stream, "like");
  const ops::DecodeColumns op{instance<Weight>(w, {kName, "w"}, "Weight"), start, stop};
  const Result result = call.output(out, call.x().dtype(), op.shape());
  call.run(workspace, [&](const Context* context) {
    return op.run(result.tensor, {context != nullptr ? *context : Context{}, context != nullptr});
  });
  return call.finish(result);
}

}  // namespace

void bind_embedding(nb::module_& module) {
  define_operator(module, ops::Embedding::kName, embedding, ops::Embedding::kDoc, "ids"_a.none(),
                  "w"_a.none(), "dtype"_a);
  define_operator(module, ops::DecodeColumns::kName, decode_columns, ops::DecodeColumns::kDoc,
                  "like"_a.none(), "w"_a.none(), "start"_a, "stop"_a);
}

}  // namespace turnout::python
