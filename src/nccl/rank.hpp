// What an ncclComm_t stands for.
#pragma once

#include <atomic>
#include <exception>
#include <functional>
#include <memory>
#include <optional>

#include "comm/comm_state.hpp"
#include "turnout/nccl/nccl.h"

namespace turnout::nccl {

/// A rank that has joined.
struct Joined {
  explicit Joined(comm::Communicator joined)
      : comm(std::move(joined)), mailboxes(comm.mailboxes()) {}

  [[nodiscard]] comm::detail::CommState& state() const {
    return *comm::detail::Access::inside(comm);
  }

  comm::Communicator comm;
  comm::Mailboxes mailboxes;
  u64 gathers_and_scatters = 0;  ///< So far. Changed under the communicator's lock.
};

/// Its handle exists before it has joined, in a group or without `blocking`. Any thread may use it.
class Rank {
 public:
  /// It lives until `release`, and while a call uses it.
  [[nodiscard]] static std::shared_ptr<Rank> create();
  /// Throws for a handle that is null or has been released.
  [[nodiscard]] static std::shared_ptr<Rank> of(ncclComm_t handle);
  void release() const;
  [[nodiscard]] ncclComm_t handle() { return reinterpret_cast<ncclComm_t>(this); }

  /// What `connect` throws is kept, and thrown again by `joined`.
  void join(const std::function<comm::Communicator()>& connect);
  [[nodiscard]] bool is_joining() const { return joining_; }
  [[nodiscard]] bool has_joined() const { return !joining_ && joined_; }
  [[nodiscard]] Joined& joined();

  /// For `Options::cancelled`, which split communicators inherit. So it is only ever set by a rank
  /// that is aborted while it joins.
  [[nodiscard]] std::function<bool()> cancellation() const;
  /// Cancels the joining, and waits until that has ended.
  void stop_joining();
  /// `stop_joining` will wait for the `join` that the caller now starts on another thread.
  void expect_join() { in_background_ = true; }

 private:
  std::atomic<bool> joining_ = true;
  std::atomic<bool> in_background_ = false;
  std::shared_ptr<std::atomic<bool>> cancelled_ = std::make_shared<std::atomic<bool>>(false);
  std::optional<Joined> joined_;
  std::exception_ptr error_;
};

}  // namespace turnout::nccl
