#include <nanobind/stl/vector.h>

#include <algorithm>
#include <cstdint>
#include <functional>
#include <vector>

#include "base/arena.hpp"
#include "base/fail.hpp"
#include "call.hpp"
#include "comm/signatures.hpp"
#include "gil.hpp"
#include "ops/invocation.hpp"
#include "ranks.hpp"
#include "turnout/array.hpp"

namespace turnout::python {
namespace {

using namespace nb::literals;
using comm::Communicator;
using comm::Reduction;
using ReductionArg = Choice<"typing.Literal['sum', 'avg', 'product', 'min', 'max']">;

Reduction parse_reduction(ReductionArg op, const char* operation) {
  const auto* const name = std::ranges::find(comm::kReductionNames, std::string_view(op));
  if (name == comm::kReductionNames.end()) {
    raise(PyExc_ValueError, operation, ": op is \"", op,
          R"("; expected "sum", "avg", "product", "min" or "max")");
  }
  return static_cast<Reduction>(name - comm::kReductionNames.begin());
}

/// The tensor itself if a collective can take it, and otherwise its place in the workspace.
Tensor plain_or_staged(const Tensor& tensor, Arena& arena) {
  const std::size_t size = size_of(tensor.dtype());
  if (tensor.is_contiguous() && reinterpret_cast<std::uintptr_t>(tensor.data()) % size == 0)
    return tensor;
  return {arena.take<std::byte>(tensor.element_count() * static_cast<i64>(size)), tensor.dtype(),
          tensor.shape(), tensor.device()};
}

template <class Run>
nb::object run_collective(Call& call, const Dims& shape, nb::handle out, nb::handle workspace,
                          const Run& run) {
  const Tensor& x = call.x();
  const Result y = call.output(out, x.dtype(), shape);
  const auto op = [&](const Context* context) {
    Arena counter;
    static_cast<void>(plain_or_staged(x, counter));
    static_cast<void>(plain_or_staged(y.tensor, counter));
    const std::size_t needed = ops::with_alignment_slack(counter.used());
    if (context == nullptr) return needed;
    if (context->workspace_bytes < needed)
      fail(ErrorCode::InvalidArgument, "the workspace has ", context->workspace_bytes,
           " bytes, but this call needs ", needed);
    Arena arena(static_cast<std::byte*>(context->workspace) +
                -reinterpret_cast<std::uintptr_t>(context->workspace) % Arena::kAlignment);
    const Tensor plain_x = plain_or_staged(x, arena);
    const Tensor plain_y = plain_or_staged(y.tensor, arena);
    if (plain_x.data() != x.data()) copy(x, plain_x, context->stream);
    run(plain_x, plain_y, *context);
    if (plain_y.data() != y.tensor.data()) copy(plain_y, y.tensor, context->stream);
    return needed;
  };
  heeding_signals([&] { call.run(workspace, op); });
  return call.finish(y);
}

using Member = void (Communicator::*)(const Tensor&, const Tensor&, const Context&);

/// `shape_of(x's shape, ranks, name)` gives the result's shape.
template <class ShapeOf>
void define_collective(nb::class_<Rank>& communicator, const char* name, Member member,
                       ShapeOf shape_of, const char* doc) {
  const auto function = [=](const Rank& self, LikeArg x, TensorArg out, StreamArg stream,
                            TensorArg workspace) -> ReturnsLike {
    Call call(name, x, stream);
    return run_collective(call, shape_of(call.x().shape(), self.comm->size(), Name{name, "x"}), out,
                          workspace, std::bind_front(member, self.comm.get()));
  };
  define_operator(communicator, name, function, doc, "x"_a.none());
}

Dims divisible(const Dims& shape, int ranks, Name name) {
  if (shape.size() == 0 || shape[0] % ranks != 0) {
    raise(PyExc_ValueError, name, " has shape ", to_string(shape),
          ", whose first axis does not divide among ", ranks, " ranks");
  }
  return shape;
}

Dims one_part(const Dims& shape, int ranks, Name name) {
  Dims part = divisible(shape, ranks, name);
  part[0] /= ranks;
  return part;
}

Dims all_parts(const Dims& shape, int ranks, Name /*name*/) {
  Dims whole = shape.size() == 0 ? Dims{1} : shape;
  whole[0] *= ranks;
  return whole;
}

ReturnsLike broadcast_tensor(const Rank& self, LikeArg x, int root, TensorArg out, StreamArg stream,
                             TensorArg workspace) {
  Call call("broadcast", x, stream);
  return run_collective(call, call.x().shape(), out, workspace,
                        [&](const Tensor& from, const Tensor& to, const Context& context) {
                          self.comm->broadcast(from, to, root, context);
                        });
}

ReturnsLike all_reduce(const Rank& self, LikeArg x, ReductionArg op, TensorArg out,
                       StreamArg stream, TensorArg workspace) {
  Call call("all_reduce", x, stream);
  const Reduction reduction = parse_reduction(op, "all_reduce");
  return run_collective(call, call.x().shape(), out, workspace,
                        [&](const Tensor& from, const Tensor& to, const Context& context) {
                          self.comm->all_reduce(from, to, context, reduction);
                        });
}

ReturnsLike reduce_scatter(const Rank& self, LikeArg x, ReductionArg op, TensorArg out,
                           StreamArg stream, TensorArg workspace) {
  constexpr Name kName{"reduce_scatter", "x"};
  Call call("reduce_scatter", x, stream);
  const Reduction reduction = parse_reduction(op, "reduce_scatter");
  return run_collective(call, one_part(call.x().shape(), self.comm->size(), kName), out, workspace,
                        [&](const Tensor& from, const Tensor& to, const Context& context) {
                          self.comm->reduce_scatter(from, to, context, reduction);
                        });
}

Returns<"_T | None"> reduce_to_root(const Rank& self, LikeArg x, int root, ReductionArg op,
                                    TensorArg out, StreamArg stream, TensorArg workspace) {
  Call call("reduce", x, stream);
  const Reduction reduction = parse_reduction(op, "reduce");
  const auto run = [&](const Tensor& from, const Tensor& to, const Context& context) {
    self.comm->reduce(from, to, root, context, reduction);
  };
  if (root == self.comm->rank()) return run_collective(call, call.x().shape(), out, workspace, run);
  static_cast<void>(run_collective(call, {0}, nb::none(), workspace, run));
  return nb::none();
}

ReturnsLike all_to_all_uneven(const Rank& self, LikeArg x, std::vector<i64> sent,
                              std::vector<i64> received, TensorArg out, StreamArg stream,
                              TensorArg workspace) {
  Call call("all_to_all_uneven", x, stream);
  Dims shape = call.x().shape();
  if (shape.size() == 0) raise(PyExc_ValueError, "all_to_all_uneven: x has no axis to split");
  i64 row = 1;
  for (int axis = 1; axis < shape.size(); ++axis) row *= shape[axis];
  const auto to_elements = [&](std::vector<i64>& counts) {
    i64 rows = 0;
    for (i64& count : counts) {
      if (count < 0 || __builtin_add_overflow(rows, count, &rows) ||
          __builtin_mul_overflow(count, row, &count))
        raise(PyExc_ValueError, "all_to_all_uneven: no tensor has a part of ", count, " rows");
    }
    return rows;
  };
  to_elements(sent);
  shape[0] = to_elements(received);
  return run_collective(call, shape, out, workspace,
                        [&](const Tensor& from, const Tensor& to, const Context& context) {
                          self.comm->all_to_all_uneven(from, to, sent, received, context);
                        });
}

}  // namespace

void bind_collectives(nb::class_<Rank>& communicator) {
  const auto op = "op"_a = "sum";
  define_operator(communicator, "all_reduce", all_reduce,
                  R"(Collective. The sum of every rank's x, with the same bits on each rank.

x is float32, bfloat16, float16, float64, int8, uint8, int32, int64 or bool,
with one shape on all ranks. The result is like x. Pass out=x to sum in place.

op: "sum", "avg", "product", "min" or "max". A NaN wins min and max, integers
    wrap, and their average is rounded towards zero.)",
                  "x"_a.none(), op);
  define_operator(communicator, "reduce", reduce_to_root,
                  "Collective. Rank root gets what all_reduce would give, and the others None.",
                  "x"_a.none(), "root"_a = 0, op);
  define_operator(communicator, "reduce_scatter", reduce_scatter,
                  R"(Collective. This rank's part of what all_reduce would give.

x is [world_size * M, ...], in a dtype that all_reduce takes. The result is
[M, ...]: rank r gets the rows from r * M on.)",
                  "x"_a.none(), op);
  define_operator(communicator, "all_to_all_uneven", all_to_all_uneven,
                  R"(Collective. Sends sent[r] rows to rank r, and gets received[r] rows from it.

x is [sum(sent), ...], and the result [sum(received), ...], in order of rank.
The host waits until the ranks have compared their counts.)",
                  "x"_a.none(), "sent"_a, "received"_a);
  define_collective(communicator, "all_gather", &Communicator::all_gather, all_parts,
                    R"(Collective. Every rank's x, concatenated in order of rank.

x is [M, ...], with one shape and dtype on all ranks. The result is
[world_size * M, ...].)");
  define_collective(communicator, "all_to_all", &Communicator::all_to_all, divisible,
                    R"(Collective. Sends part r of x to rank r.

x is [world_size * M, ...], with one shape and dtype on all ranks. The result is
like x, and its part r comes from rank r.)");
  define_operator(communicator, "broadcast", broadcast_tensor,
                  R"(Collective. A copy of the x of rank root.

Every rank passes an x of the same shape and dtype. The result is like x.)",
                  "x"_a.none(), "root"_a = 0);
}

}  // namespace turnout::python
