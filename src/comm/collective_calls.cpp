// The public collectives and the checks of their arguments.
#include <algorithm>
#include <array>

#include "base/fail.hpp"
#include "comm/collectives.hpp"
#include "comm/tensor_checks.hpp"
#include "runtime/graph.hpp"

namespace turnout::comm {
namespace {

void check_types(Collective collective, const Tensor& x, const Tensor& out) {
  const char* const operation = to_string(collective);
  const DType dtype = x.dtype();
  if (out.dtype() != dtype)
    fail(ErrorCode::InvalidType, operation, ": out is ", out.dtype(), ", but x is ", dtype);
  if (reduces(collective) && !can_reduce(dtype)) {
    fail(ErrorCode::InvalidType, operation, ": x is ", dtype,
         ", but must be float32, bfloat16, float16, float64, int8, uint8, int32, int64 or bool");
  }
}

/// Bools stay 0 or 1.
Reduction reduction_for(const char* operation, DType dtype, Reduction reduction) {
  if (reduction > Reduction::Max)
    fail(ErrorCode::InvalidArgument, operation, ": there is no reduction ",
         static_cast<int>(reduction));
  if (dtype != DType::Bool) return reduction;
  if (reduction == Reduction::Average)
    fail(ErrorCode::InvalidType, operation, ": bools have no average");
  return reduction == Reduction::Sum ? Reduction::Max : reduction;
}

i64 bytes_of(const Tensor& tensor) {
  return tensor.element_count() * static_cast<i64>(size_of(tensor.dtype()));
}

void check_overlap(const char* operation, const Tensor& x, const Tensor& out, int rank) {
  const bool x_is_part = x.element_count() < out.element_count();
  const Tensor& part = x_is_part ? x : out;
  const Tensor& whole = x_is_part ? out : x;
  const i64 distance = reinterpret_cast<i64>(part.data()) - reinterpret_cast<i64>(whole.data());
  const i64 in_place = bytes_of(part) == bytes_of(whole) ? 0 : rank * bytes_of(part);
  if (distance > -bytes_of(part) && distance < bytes_of(whole) && distance != in_place) {
    fail(ErrorCode::InvalidArgument, operation, ": x and out overlap, ", distance,
         " bytes apart; in place they would be ", in_place, " apart");
  }
}

void check_and_run(detail::CommState& state, Collective collective, const Tensor& x,
                   const Tensor& out, Stream stream, int root, Reduction asked) {
  const char* const operation = to_string(collective);
  const auto lock = state.enter(operation);
  const int size = state.topology.size();
  check_tensor(operation, "x", x, state.options.device);
  check_tensor(operation, "out", out, state.options.device);
  check_types(collective, x, out);
  check_rank(operation, "root", root, size);
  const Reduction reduction =
      reduces(collective) ? reduction_for(operation, x.dtype(), asked) : asked;

  const i64 count = x.element_count();
  const bool splits = collective == Collective::ReduceScatter || collective == Collective::AllToAll;
  if (splits && count % size != 0) {
    fail(ErrorCode::InvalidArgument, operation, ": x has shape ", x.shape(),
         ", which does not divide among ", size, " ranks");
  }
  const i64 part = splits ? count / size : count;
  const i64 due = collective == Collective::AllGather       ? count * size
                  : collective == Collective::ReduceScatter ? part
                                                            : count;
  if (out.element_count() != due) {
    fail(ErrorCode::InvalidArgument, operation, ": out has shape ", out.shape(), ", but must have ",
         due, " elements, for x of shape ", x.shape(), " on ", size, " ranks");
  }
  check_overlap(operation, x, out, state.topology.rank());
  state.run_in_sequence(operation, 1, [&] {
    state.collectives->run(signature_of(collective, x.dtype(), x.shape(), root, reduction),
                           x.data(), out.data(), part * size_of(x.dtype()), stream);
  });
}

void call(detail::CommState& state, Collective collective, const Tensor& x, const Tensor& out,
          Stream stream, int root = 0, Reduction reduction = Reduction::Sum) {
  state.refusing([&] { check_and_run(state, collective, x, out, stream, root, reduction); });
}

void check_counts(const char* operation, const char* name, std::span<const i64> counts, int size,
                  const Tensor& tensor) {
  if (std::ssize(counts) != size)
    fail(ErrorCode::InvalidArgument, operation, ": ", name, " has ", counts.size(),
         " counts, but there are ", size, " ranks");
  i64 total = 0;
  for (const i64 count : counts) {
    if (count < 0 || count > tensor.element_count())
      fail(ErrorCode::InvalidArgument, operation, ": ", name, " has a count of ", count,
           " elements, for a tensor of shape ", tensor.shape());
    total += count;
  }
  if (total != tensor.element_count())
    fail(ErrorCode::InvalidArgument, operation, ": ", name, " counts ", total,
         " elements in all, for a tensor of shape ", tensor.shape());
}

void check_and_run_uneven(detail::CommState& state, const Tensor& x, const Tensor& out,
                          std::span<const i64> sent, std::span<const i64> received, Stream stream) {
  const char* const operation = to_string(Collective::AllToAllUneven);
  const auto lock = state.enter(operation);
  const Device device = state.options.device;
  check_tensor(operation, "x", x, device);
  check_tensor(operation, "out", out, device);
  check_types(Collective::AllToAllUneven, x, out);
  check_counts(operation, "sent", sent, state.topology.size(), x);
  check_counts(operation, "received", received, state.topology.size(), out);
  const i64 distance = reinterpret_cast<i64>(x.data()) - reinterpret_cast<i64>(out.data());
  if (std::min(bytes_of(x), bytes_of(out)) > 0 && distance > -bytes_of(x) &&
      distance < bytes_of(out))
    fail(ErrorCode::InvalidArgument, operation, ": x and out overlap, ", distance, " bytes apart");
  if (device.is_cuda() && cuda::is_capturing(device.index, stream))
    fail(ErrorCode::InvalidArgument, operation,
         ": the host waits for it, so a graph cannot capture it");
  state.run_in_sequence(operation, 1,
                        [&] { state.collectives->run_uneven(x, out, sent, received, stream); });
}

/// A barrier of CPU ranks that returns the OR of every rank's `own`.
bool any_of_ranks(Collectives& collectives, bool own) {
  Signature gather = signature_of(Collective::Barrier, DType::Bool, {});
  gather.collective = Collective::AllGather;
  std::array<bool, kMaxRanks> all{};
  collectives.run(gather, &own, all.data(), sizeof own, nullptr);
  return std::ranges::count(all, true) > 0;
}

}  // namespace

void Communicator::all_reduce(const Tensor& x, const Tensor& out, const Context& context,
                              Reduction reduction) {
  call(state(), Collective::AllReduce, x, out, context.stream, 0, reduction);
}

void Communicator::reduce(const Tensor& x, const Tensor& out, int root, const Context& context,
                          Reduction reduction) {
  call(state(), Collective::Reduce, x, root == rank() ? out : x, context.stream, root, reduction);
}

void Communicator::all_gather(const Tensor& x, const Tensor& out, const Context& context) {
  call(state(), Collective::AllGather, x, out, context.stream);
}

void Communicator::reduce_scatter(const Tensor& x, const Tensor& out, const Context& context,
                                  Reduction reduction) {
  call(state(), Collective::ReduceScatter, x, out, context.stream, 0, reduction);
}

void Communicator::all_to_all(const Tensor& x, const Tensor& out, const Context& context) {
  call(state(), Collective::AllToAll, x, out, context.stream);
}

void Communicator::broadcast(const Tensor& x, const Tensor& out, int root, const Context& context) {
  call(state(), Collective::Broadcast, x, out, context.stream, root);
}

void Communicator::all_to_all_uneven(const Tensor& x, const Tensor& out, std::span<const i64> sent,
                                     std::span<const i64> received, const Context& context) {
  state().refusing([&] { check_and_run_uneven(state(), x, out, sent, received, context.stream); });
}

void Communicator::barrier() {
  detail::CommState& own = state();
  own.run_in_sequence("barrier", 1, [&] {
    // On a GPU it launches no kernel, because it is used to wait while another rank still loads or
    // allocates.
    own.finish_launches();
    if (device().is_cuda() || any_of_ranks(*own.collectives, own.leases.has_drops()))
      own.reclaim_windows("barrier");
  });
}

}  // namespace turnout::comm
