// The collectives, and send and receive.
#include <array>
#include <vector>

#include "comm/messages/envelope.hpp"
#include "comm/tensor_checks.hpp"
#include "nccl/group.hpp"
#include "nccl/results.hpp"

namespace turnout::nccl {
namespace {

using comm::Reduction;

struct TypeRow {
  const char* name;
  DType dtype;
};

/// In the order of ncclDataType_t. The 8-bit floats are only ever copied.
constexpr auto kTypes = std::to_array<TypeRow>({{"ncclInt8", DType::Int8},
                                                {"ncclUint8", DType::UInt8},
                                                {"ncclInt32", DType::Int32},
                                                {"ncclUint32", DType::UInt32},
                                                {"ncclInt64", DType::Int64},
                                                {"ncclUint64", DType::UInt64},
                                                {"ncclFloat16", DType::Float16},
                                                {"ncclFloat32", DType::Float32},
                                                {"ncclFloat64", DType::Float64},
                                                {"ncclBfloat16", DType::BFloat16},
                                                {"ncclFloat8e4m3", DType::Float8E4M3},
                                                {"ncclFloat8e5m2", DType::UInt8}});
/// In the order of ncclRedOp_t.
constexpr std::array kReductions = {Reduction::Sum, Reduction::Product, Reduction::Max,
                                    Reduction::Min, Reduction::Average};

/// A call's arguments, checked as far as the library's own calls do not check them.
struct Call {
  Call(Joined& rank, std::size_t elements, ncclDataType_t type, Stream stream)
      : joined(rank), comm(rank.comm), count(static_cast<i64>(elements)), context{stream} {
    if (static_cast<std::size_t>(type) >= kTypes.size())
      fail(ErrorCode::InvalidArgument, "there is no datatype ", static_cast<int>(type));
    if (elements >= u64{1} << 44)
      fail(ErrorCode::InvalidArgument, "count is ", elements, ", but must be below 2^44");
    dtype = kTypes.at(type).dtype;
  }

  void reduce_by(ncclRedOp_t op, ncclDataType_t type) {
    if (static_cast<std::size_t>(op) >= kReductions.size())
      fail(ErrorCode::InvalidArgument, "there is no op ", static_cast<int>(op));
    reduction = kReductions.at(op);
    const bool is_unsigned = type == ncclUint32 || type == ncclUint64;
    if (type == ncclFloat8e4m3 || type == ncclFloat8e5m2)
      throw UsageError("Turnout does not reduce ", kTypes.at(type).name);
    if (is_unsigned && op != ncclSum && op != ncclProd)
      throw UsageError("Turnout reduces ", kTypes.at(type).name, " only by ncclSum and ncclProd");
    // Those two wrap, and so give the same bits for signed integers.
    if (is_unsigned) dtype = type == ncclUint32 ? DType::Int32 : DType::Int64;
  }

  [[nodiscard]] Tensor part(const void* data, int index = 0) const {
    return {static_cast<const char*>(data) + index * count * size_of(dtype),
            dtype,
            {count},
            comm.device()};
  }
  [[nodiscard]] Tensor whole(const void* data) const {
    return {data, dtype, {count * comm.size()}, comm.device()};
  }

  Joined& joined;
  comm::Communicator& comm;
  i64 count;
  Context context;
  DType dtype = DType::UInt8;
  Reduction reduction = Reduction::Sum;
};

/// `op` is null for a collective that only copies.
template <class Run>
ncclResult_t collective(const char* function, size_t count, ncclDataType_t type,
                        const ncclRedOp_t* op, ncclComm_t comm, Stream stream, const Run& run) {
  return grouped(function, [&] {
    const std::shared_ptr<Rank> rank = Rank::of(comm);
    Joined& joined = rank->joined();
    try {
      Call call(joined, count, type, stream);
      if (op != nullptr) call.reduce_by(*op, type);
      add_collective(rank, stream, [=] { run(call); });
    } catch (const std::exception& error) {
      add_collective(rank, stream, refusal(joined, error));
      throw;
    }
  });
}

/// A gather or a scatter: a message between the root's part of `parts` and each rank's `own`.
void exchange_with_root(const Call& call, const char* operation, const void* own, const void* parts,
                        int root, bool gathers) {
  comm::detail::CommState& state = call.joined.state();
  state.refusing([&] {
    const bool is_root = root == call.comm.rank();
    comm::check_rank(operation, "root", root, call.comm.size());
    comm::check_tensor(operation, "the rank's buffer", call.part(own), call.comm.device());
    if (is_root)
      comm::check_tensor(operation, "the root's buffer", call.whole(parts), call.comm.device());
    const bool in_place = is_root && call.part(parts, root).data() == own;
    state.run_in_sequence(operation, 1, [&] {
      const int tag = comm::collective_tag(gathers, ++call.joined.gathers_and_scatters);
      std::vector<comm::Message> with_root;
      std::vector<comm::Message> with_all;
      if (!in_place) with_root.push_back({call.part(own), root, tag});
      for (int peer = 0; is_root && peer < call.comm.size(); ++peer) {
        if (peer != root || !in_place) with_all.push_back({call.part(parts, peer), peer, tag});
      }
      call.joined.mailboxes.exchange(gathers ? with_root : with_all, gathers ? with_all : with_root,
                                     call.context);
    });
  });
}

ncclResult_t broadcast(const char* function, const void* in, void* out, size_t count,
                       ncclDataType_t type, int root, ncclComm_t comm, Stream stream) {
  return collective(function, count, type, nullptr, comm, stream, [=](const Call& call) {
    call.comm.broadcast(call.part(root == call.comm.rank() ? in : out), call.part(out), root,
                        call.context);
  });
}

ncclResult_t message(const char* function, const void* data, size_t count, ncclDataType_t type,
                     int peer, ncclComm_t comm, Stream stream, bool sends) {
  return grouped(function, [&] {
    const std::shared_ptr<Rank> rank = Rank::of(comm);
    const Call call(rank->joined(), count, type, stream);
    const char* const operation = sends ? "send" : "receive";
    comm::check_rank(operation, "peer", peer, call.comm.size());
    comm::check_tensor(operation, "the buffer", call.part(data), call.comm.device());
    add_message(rank, stream, {call.part(data), peer}, sends);
  });
}

}  // namespace
}  // namespace turnout::nccl

using namespace turnout::nccl;

ncclResult_t ncclAllReduce(const void* in, void* out, size_t count, ncclDataType_t type,
                           ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  return collective(__func__, count, type, &op, comm, stream, [=](const Call& call) {
    call.comm.all_reduce(call.part(in), call.part(out), call.context, call.reduction);
  });
}
TURNOUT_NCCL_ALIAS(ncclAllReduce);

ncclResult_t ncclReduce(const void* in, void* out, size_t count, ncclDataType_t type,
                        ncclRedOp_t op, int root, ncclComm_t comm, cudaStream_t stream) {
  return collective(__func__, count, type, &op, comm, stream, [=](const Call& call) {
    call.comm.reduce(call.part(in), call.part(out), root, call.context, call.reduction);
  });
}
TURNOUT_NCCL_ALIAS(ncclReduce);

ncclResult_t ncclReduceScatter(const void* in, void* out, size_t count, ncclDataType_t type,
                               ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  return collective(__func__, count, type, &op, comm, stream, [=](const Call& call) {
    call.comm.reduce_scatter(call.whole(in), call.part(out), call.context, call.reduction);
  });
}
TURNOUT_NCCL_ALIAS(ncclReduceScatter);

ncclResult_t ncclBroadcast(const void* in, void* out, size_t count, ncclDataType_t type, int root,
                           ncclComm_t comm, cudaStream_t stream) {
  return broadcast(__func__, in, out, count, type, root, comm, stream);
}
TURNOUT_NCCL_ALIAS(ncclBroadcast);

ncclResult_t ncclBcast(void* data, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
                       cudaStream_t stream) {
  return broadcast(__func__, data, data, count, type, root, comm, stream);
}
TURNOUT_NCCL_ALIAS(ncclBcast);

ncclResult_t ncclAllGather(const void* in, void* out, size_t count, ncclDataType_t type,
                           ncclComm_t comm, cudaStream_t stream) {
  return collective(__func__, count, type, nullptr, comm, stream, [=](const Call& call) {
    call.comm.all_gather(call.part(in), call.whole(out), call.context);
  });
}
TURNOUT_NCCL_ALIAS(ncclAllGather);

ncclResult_t ncclAlltoAll(const void* in, void* out, size_t count, ncclDataType_t type,
                          ncclComm_t comm, cudaStream_t stream) {
  return collective(__func__, count, type, nullptr, comm, stream, [=](const Call& call) {
    call.comm.all_to_all(call.whole(in), call.whole(out), call.context);
  });
}
TURNOUT_NCCL_ALIAS(ncclAlltoAll);

ncclResult_t ncclGather(const void* in, void* out, size_t count, ncclDataType_t type, int root,
                        ncclComm_t comm, cudaStream_t stream) {
  return collective(__func__, count, type, nullptr, comm, stream, [=](const Call& call) {
    exchange_with_root(call, "gather", in, out, root, true);
  });
}
TURNOUT_NCCL_ALIAS(ncclGather);

ncclResult_t ncclScatter(const void* in, void* out, size_t count, ncclDataType_t type, int root,
                         ncclComm_t comm, cudaStream_t stream) {
  return collective(__func__, count, type, nullptr, comm, stream, [=](const Call& call) {
    exchange_with_root(call, "scatter", out, in, root, false);
  });
}
TURNOUT_NCCL_ALIAS(ncclScatter);

ncclResult_t ncclSend(const void* in, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  return message(__func__, in, count, type, peer, comm, stream, true);
}
TURNOUT_NCCL_ALIAS(ncclSend);

ncclResult_t ncclRecv(void* out, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  return message(__func__, out, count, type, peer, comm, stream, false);
}
TURNOUT_NCCL_ALIAS(ncclRecv);
