#pragma once

#include <condition_variable>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "comm/deadline.hpp"
#include "comm/diagnosis.hpp"

namespace turnout::comm {

/// Zeroed memory that both the host and a rank's kernels reach, aligned as an Arena is.
[[nodiscard]] std::shared_ptr<void> allocate_shared_with_host(Device device, std::size_t bytes);

/// Whether and how a communicator has failed, as this rank knows it. Any thread may use it.
class Health {
 public:
  Health(int size, int rank, const Options& options);

  [[nodiscard]] const detail::Watchdog& watchdog() const { return watchdog_; }
  [[nodiscard]] double timeout() const { return watchdog_.timeout; }
  [[nodiscard]] bool has_failed() const {
    return detail::load_acquire(&watchdog_.status->stop) != 0;
  }
  [[nodiscard]] bool is_gone(int peer) const {
    return detail::load_acquire(&watchdog_.status->gone[peer]) != 0;
  }
  /// Gone without having closed.
  [[nodiscard]] bool is_dead(int peer);

  /// Throws the CommError, if there is one. The first time, it may wait a moment for the reports of
  /// the other ranks.
  void check(std::string_view operation);

  /// Reports a failure that this rank's host has seen.
  void report(const detail::Failure& failure, const std::string& text);
  void report_error(int culprit, const std::string& message);
  void abort();
  /// Aborts if the caller's `cancelled` returns true. The calls to that are rate-limited.
  void poll_cancellation();
  /// Ends the waits of a rank that has closed, without telling any other.
  void stop_waits();
  /// Text to append to a timeout's message.
  void set_hint(std::string hint) { hint_ = std::move(hint); }

  // For the control plane.
  void add_peer_report(const FailureReport& report);
  void set_peer_state(int peer, PeerState state);
  /// The reports not yet sent to the peers: this rank's own, or with `all` those of every rank.
  [[nodiscard]] std::vector<FailureReport> take_unsent(bool all);

 private:
  void collect();
  void add(const FailureReport& report);

  int rank_;
  std::function<bool()> cancelled_;
  std::shared_ptr<void> status_memory_;
  std::shared_ptr<void> failed_memory_;
  detail::Watchdog watchdog_;
  std::string hint_;

  std::mutex mutex_;
  std::condition_variable changed_;
  std::map<int, FailureReport> reports_;
  std::vector<PeerState> peer_states_;
  std::vector<bool> sent_;
  Clock::time_point failed_at_;
  std::optional<Diagnosis> diagnosis_;
};

}  // namespace turnout::comm
