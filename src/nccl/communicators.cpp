// Ids, and creating, splitting and ending communicators.
#include <bit>
#include <thread>
#include <vector>

#include "nccl/group.hpp"
#include "nccl/results.hpp"
#include "nccl/settings.hpp"
#include "runtime/capabilities.hpp"

namespace turnout::nccl {
namespace {

bool is_blocking(const ncclConfig_t* config) {
  constexpr ncclConfig_t kDefaults = NCCL_CONFIG_INITIALIZER;
  if (config == nullptr) return true;
  if (config->magic != kDefaults.magic)
    fail(ErrorCode::InvalidArgument, "config did not start as NCCL_CONFIG_INITIALIZER");
  return config->blocking != 0;
}

/// The handle is valid at once. If the rank cannot join, it is null again.
void add_join(const std::shared_ptr<Rank>& in_order_of, const std::shared_ptr<Rank>& rank,
              ncclComm_t& handle, const std::function<comm::Communicator()>& connect) {
  handle = rank->handle();
  add_set_up(in_order_of, [rank, &handle, connect] {
    rank->join(connect);
    if (rank->has_joined()) return;
    handle = nullptr;
    rank->release();
    static_cast<void>(rank->joined());
  });
}

void add_rank(ncclComm_t* comm, int size, const ncclUniqueId& id, int index, Device device,
              bool blocking) {
  ncclComm_t& handle = given("comm", comm) = nullptr;
  comm::Options options = options_on(device);
  const std::shared_ptr<Rank> rank = Rank::create();
  options.cancelled = rank->cancellation();
  const auto connect = [=] {
    return comm::Communicator(std::bit_cast<comm::UniqueId>(id), size, index, options);
  };
  if (blocking) return add_join(rank, rank, handle, connect);
  handle = rank->handle();
  rank->expect_join();
  std::thread([=] { rank->join(connect); }).detach();
}

ncclResult_t init_rank(const char* function, ncclComm_t* comm, int size, const ncclUniqueId* id,
                       int rank, const ncclConfig_t* config) {
  const ncclResult_t result = grouped(function, [&] {
    add_rank(comm, size, given("the id", id), rank, current_place(), is_blocking(config));
  });
  return result == ncclSuccess && !is_blocking(config) && !is_grouping() ? ncclInProgress : result;
}

ncclResult_t end_rank(const char* function, ncclComm_t comm, bool aborts) {
  return result_of(function, [&] {
    if (comm == nullptr) return;
    const std::shared_ptr<Rank> rank = Rank::of(comm);
    rank->stop_joining();
    if (aborts && rank->has_joined()) rank->joined().comm.abort();
    const auto end = [rank] {
      if (rank->has_joined()) rank->joined().comm.close();
      rank->release();
    };
    // Closing waits for the whole GPU, where the group's later aborts have kernels to end.
    if (aborts && is_grouping()) return add_set_up(rank, end);
    end();
  });
}

template <class Ask>
ncclResult_t answer(const char* function, ncclComm_t comm, int* place, const Ask& ask) {
  return result_of(
      function, [&] { given("the result's place", place) = ask(Rank::of(comm)->joined().comm); });
}

}  // namespace
}  // namespace turnout::nccl

using namespace turnout;
using namespace turnout::nccl;

ncclResult_t ncclGetVersion(int* version) {
  return result_of(__func__, [&] { given("version", version) = NCCL_VERSION_CODE; });
}
TURNOUT_NCCL_ALIAS(ncclGetVersion);

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  return result_of(__func__,
                   [&] { given("id", id) = std::bit_cast<ncclUniqueId>(comm::unique_id()); });
}
TURNOUT_NCCL_ALIAS(ncclGetUniqueId);

ncclResult_t ncclCommInitRank(ncclComm_t* comm, int size, ncclUniqueId id, int rank) {
  return init_rank(__func__, comm, size, &id, rank, nullptr);
}
TURNOUT_NCCL_ALIAS(ncclCommInitRank);

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int size, ncclUniqueId id, int rank,
                                    ncclConfig_t* config) {
  return init_rank(__func__, comm, size, &id, rank, config);
}
TURNOUT_NCCL_ALIAS(ncclCommInitRankConfig);

ncclResult_t ncclCommInitRankScalable(ncclComm_t* comm, int size, int rank, int id_count,
                                      ncclUniqueId* ids, ncclConfig_t* config) {
  return init_rank(__func__, comm, size, id_count > 0 ? ids : nullptr, rank, config);
}
TURNOUT_NCCL_ALIAS(ncclCommInitRankScalable);

ncclResult_t ncclCommInitAll(ncclComm_t* comms, int size, const int* devices) {
  return grouped(__func__, [&] {
    static_cast<void>(given("comms", comms));
    if (size < 1 || size > comm::kMaxRanks)
      fail(ErrorCode::InvalidArgument, "size is ", size, ", but must be from 1 to ",
           comm::kMaxRanks);
    std::vector<Device> places(size, current_place());
    for (int rank = 0; rank < size && places[rank].is_cuda(); ++rank) {
      places[rank].index = devices != nullptr ? devices[rank] : rank;
      // Otherwise the ranks whose GPU exists would wait for the one whose GPU does not.
      static_cast<void>(cuda::capabilities(places[rank].index));
    }
    const auto id = std::bit_cast<ncclUniqueId>(comm::unique_id("lo"));
    for (int rank = 0; rank < size; ++rank)
      add_rank(comms + rank, size, id, rank, places[rank], true);
  });
}
TURNOUT_NCCL_ALIAS(ncclCommInitAll);

ncclResult_t ncclCommSplit(ncclComm_t comm, int color, int key, ncclComm_t* part,
                           ncclConfig_t* config) {
  return grouped(__func__, [&] {
    const std::shared_ptr<Rank> parent = Rank::of(comm);
    Joined& joined = parent->joined();
    comm::Communicator& whole = joined.comm;
    try {
      given("newcomm", part) = nullptr;
      static_cast<void>(is_blocking(config));
    } catch (const std::exception& error) {
      add_set_up(parent, refusal(joined, error));
      throw;
    }
    if (color < 0) return add_set_up(parent, [&whole] { static_cast<void>(whole.split(-1)); });
    add_join(parent, Rank::create(), *part,
             [&whole, color, key] { return std::move(*whole.split(color, key)); });
  });
}
TURNOUT_NCCL_ALIAS(ncclCommSplit);

ncclResult_t ncclCommFinalize(ncclComm_t comm) {
  return result_of(__func__, [&] {
    if (comm == nullptr) return;
    const std::shared_ptr<Rank> rank = Rank::of(comm);
    comm::detail::CommState& state = rank->joined().state();
    const auto lock = state.enter("finalize");
    state.finish_launches();
    state.health->check("finalize");
  });
}
TURNOUT_NCCL_ALIAS(ncclCommFinalize);

ncclResult_t ncclCommDestroy(ncclComm_t comm) { return end_rank(__func__, comm, false); }
TURNOUT_NCCL_ALIAS(ncclCommDestroy);

ncclResult_t ncclCommAbort(ncclComm_t comm) { return end_rank(__func__, comm, true); }
TURNOUT_NCCL_ALIAS(ncclCommAbort);

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* state) {
  const char* const function = __func__;
  return result_of(function, [&] {
    const std::shared_ptr<Rank> rank = Rank::of(comm);
    given("asyncError", state) = rank->is_joining()
                                     ? ncclInProgress
                                     : result_of(function, [&] { rank->joined().comm.check(); });
  });
}
TURNOUT_NCCL_ALIAS(ncclCommGetAsyncError);

ncclResult_t ncclCommCount(ncclComm_t comm, int* size) {
  return answer(__func__, comm, size, [](const auto& own) { return own.size(); });
}
TURNOUT_NCCL_ALIAS(ncclCommCount);

ncclResult_t ncclCommCuDevice(ncclComm_t comm, int* device) {
  return answer(__func__, comm, device, [](const auto& own) { return own.device().index; });
}
TURNOUT_NCCL_ALIAS(ncclCommCuDevice);

ncclResult_t ncclCommUserRank(ncclComm_t comm, int* rank) {
  return answer(__func__, comm, rank, [](const auto& own) { return own.rank(); });
}
TURNOUT_NCCL_ALIAS(ncclCommUserRank);
