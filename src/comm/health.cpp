#include "comm/health.hpp"

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <new>

#include "base/arena.hpp"
#include "base/fail.hpp"
#include "base/interruption.hpp"
#include "runtime/memory.hpp"
#include "runtime/stream.hpp"

namespace turnout::comm {
namespace {

/// Long enough for every rank's control plane to notice a failure and pass on its own report.
constexpr double kGraceSeconds = 0.2;

std::shared_ptr<void> allocate_word(Device device) {
  if (!device.is_cuda()) return std::make_shared<u32>(0);
  const int index = device.index;
  std::shared_ptr<void> word(cuda::allocate(index, sizeof(u32)),
                             [index](void* pointer) { cuda::free(index, pointer); });
  const u32 zero = 0;
  cuda::upload(index, word.get(), &zero, sizeof zero, cuda::OwnedStream(index).get());
  return word;
}

}  // namespace

std::shared_ptr<void> allocate_shared_with_host(Device device, std::size_t bytes) {
  constexpr std::size_t kAlignment = Arena::kAlignment;
  if (device.is_cuda()) return cuda::allocate_pinned(device.index, bytes);
  // calloc leaves a large block's pages untouched.
  std::size_t room = bytes + kAlignment;
  void* start = std::calloc(room, 1);
  if (start == nullptr)
    fail(ErrorCode::OutOfMemory, "out of memory when allocating ", bytes, " bytes");
  std::shared_ptr<void> owner(start, std::free);
  return {std::move(owner), std::align(kAlignment, bytes, start, room)};
}

Health::Health(int size, int rank, const Options& options)
    : rank_(rank),
      cancelled_(options.cancelled),
      status_memory_(allocate_shared_with_host(options.device, sizeof(detail::Status))),
      failed_memory_(allocate_word(options.device)),
      watchdog_{new (status_memory_.get()) detail::Status{},
                static_cast<u32*>(failed_memory_.get()), options.timeout},
      peer_states_(static_cast<std::size_t>(size), PeerState::Alive),
      sent_(static_cast<std::size_t>(size)) {
  watchdog_.status->owner = this;
}

void Health::add(const FailureReport& report) {
  if (reports_.empty()) failed_at_ = Clock::now();
  reports_.try_emplace(report.reporter, report);
  detail::store_release(&watchdog_.status->stop, 1U);
  changed_.notify_all();
}

void Health::collect() {
  if (!reports_.contains(rank_) && detail::load_acquire(&watchdog_.status->recorded) != 0)
    add({rank_, watchdog_.status->failure});
}

bool Health::is_dead(int peer) {
  const std::scoped_lock lock(mutex_);
  return peer_states_[peer] == PeerState::Dead;
}

void Health::check(std::string_view operation) {
  if (!has_failed() && detail::load_acquire(&watchdog_.status->recorded) == 0) return;
  std::unique_lock lock(mutex_);
  while (!diagnosis_) {
    collect();
    if (reports_.empty()) return;  // The communicator was closed, and did not fail.
    Diagnosis diagnosis = diagnose(reports_, peer_states_);
    const auto end = failed_at_ + duration_of(std::min(kGraceSeconds, timeout() / 2));
    if (!diagnosis.is_final && Clock::now() < end) {
      changed_.wait_until(lock, end);
      continue;
    }
    if (diagnosis.message.find("in time") != std::string::npos) diagnosis.message += hint_;
    diagnosis_ = diagnosis;
  }
  throw CommError(diagnosis_->rank, concat(operation, ": ", diagnosis_->message));
}

void Health::report(const detail::Failure& failure, const std::string& text) {
  const std::scoped_lock lock(mutex_);
  collect();
  add({rank_, failure, text});
}

void Health::report_error(int culprit, const std::string& message) {
  // An error that follows an earlier failure must not be reported as its cause.
  if (!has_failed()) report({detail::Cause::HostError, detail::Phase::Host, culprit}, message);
}

void Health::abort() {
  report_error(rank_, concat("rank ", rank_, " has aborted the communicator"));
}

void Health::poll_cancellation() {
  if (ask_now_and_then(cancelled_)) abort();
}

void Health::stop_waits() { detail::store_release(&watchdog_.status->stop, 1U); }

void Health::add_peer_report(const FailureReport& report) {
  const std::scoped_lock lock(mutex_);
  if (report.reporter != rank_) add(report);
}

void Health::set_peer_state(int peer, PeerState state) {
  const std::scoped_lock lock(mutex_);
  if (peer_states_[peer] == PeerState::Alive) peer_states_[peer] = state;
  detail::store_release(&watchdog_.status->gone[peer], 1U);
  changed_.notify_all();
}

std::vector<FailureReport> Health::take_unsent(bool all) {
  const std::scoped_lock lock(mutex_);
  collect();
  std::vector<FailureReport> unsent;
  for (const auto& [reporter, report] : reports_) {
    if (sent_[reporter] || (!all && reporter != rank_)) continue;
    sent_[reporter] = true;
    unsent.push_back(report);
  }
  return unsent;
}

}  // namespace turnout::comm
