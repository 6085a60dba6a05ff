#include "nccl/rank.hpp"

#include <map>
#include <mutex>

#include "nccl/results.hpp"

namespace turnout::nccl {
namespace {

struct Handles {
  std::mutex mutex;
  std::map<const void*, std::shared_ptr<Rank>> ranks;
};

/// Never destroyed: at exit, closing a rank would wait for its kernels.
Handles& handles() {
  static auto* const all = new Handles;
  return *all;
}

}  // namespace

std::shared_ptr<Rank> Rank::create() {
  auto rank = std::make_shared<Rank>();
  const std::scoped_lock lock(handles().mutex);
  return handles().ranks[rank.get()] = rank;
}

std::shared_ptr<Rank> Rank::of(ncclComm_t handle) {
  const std::scoped_lock lock(handles().mutex);
  const auto found = handles().ranks.find(handle);
  if (found != handles().ranks.end()) return found->second;
  if (handle == nullptr) fail(ErrorCode::InvalidArgument, "comm is null");
  fail(ErrorCode::InvalidArgument, "comm ", handle, " is no communicator, or has been destroyed");
}

void Rank::release() const {
  const std::scoped_lock lock(handles().mutex);
  handles().ranks.erase(this);
}

void Rank::join(const std::function<comm::Communicator()>& connect) {
  try {
    joined_.emplace(connect());
  } catch (const std::exception&) {
    error_ = std::current_exception();
  }
  joining_ = false;
  joining_.notify_all();
}

Joined& Rank::joined() {
  if (joining_) {
    throw UsageError(
        "the communicator has not been set up yet; end its group, or wait until "
        "ncclCommGetAsyncError no longer gives ncclInProgress");
  }
  if (error_) std::rethrow_exception(error_);
  return *joined_;
}

std::function<bool()> Rank::cancellation() const {
  return [cancelled = cancelled_] { return cancelled->load(); };
}

void Rank::stop_joining() {
  if (!joining_) return;
  *cancelled_ = true;
  if (in_background_) joining_.wait(true);
}

}  // namespace turnout::nccl
