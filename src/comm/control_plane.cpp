#include "comm/control_plane.hpp"

#include <poll.h>
#include <pthread.h>

#include <algorithm>
#include <map>
#include <set>

#include "base/fail.hpp"

namespace turnout::comm {
namespace {

/// A forked child closes its copies of these. Otherwise a rank's death would go unseen while, say,
/// a data loader's worker lives on.
struct OpenSockets {
  std::mutex mutex;
  std::set<int> numbers;
};

OpenSockets& open_sockets() {
  static OpenSockets* const all = [] {
    pthread_atfork([] { open_sockets().mutex.lock(); }, [] { open_sockets().mutex.unlock(); },
                   [] {
                     for (const int number : std::exchange(open_sockets().numbers, {}))
                       close(number);
                     open_sockets().mutex.unlock();
                   });
    return new OpenSockets;
  }();
  return *all;
}

}  // namespace

ControlPlane::ControlPlane(std::vector<Link> links, int rank, const Team& local, Health& health)
    : links_(std::move(links)),
      rank_(rank),
      local_(local),
      health_(health),
      sending_(links_.size()),
      received_(links_.size()),
      last_pongs_(links_.size()),
      calls_(static_cast<int>(links_.size()), rank, health) {
  if (links_.size() > 1) listener_ = std::thread([this] { listen(); });
  const std::scoped_lock lock(open_sockets().mutex);
  for (const Link& link : links_) {
    if (link.socket()) open_sockets().numbers.insert(link.socket().number());
  }
}

void ControlPlane::send(int peer, const Frame& frame, const Deadline& deadline,
                        const Descriptor* descriptor) {
  if (peer == rank_) return;
  const std::scoped_lock lock(sending_[peer]);
  // A failed send is ignored: the wait for that peer's reply reports it.
  links_[peer].send(frame, deadline, local_.index_of(peer) >= 0 ? descriptor : nullptr);
}

void ControlPlane::send_to_all(const Frame& frame) {
  for (int peer = 0; peer < std::ssize(links_); ++peer) send(peer, frame, Deadline(0));
}

void ControlPlane::send_reports(bool all) {
  for (const FailureReport& report : health_.take_unsent(all))
    send_to_all({Frame::Kind::FailureReport, false, encode(report)});
}

void ControlPlane::read_from(int peer) {
  // A peer cannot be further ahead, since each all-gather needs this rank's message too.
  constexpr std::size_t kMaxQueued = 2;
  Link& link = links_[peer];
  while (std::optional<Frame> frame = link.receive()) {
    if (frame->kind == Frame::Kind::FailureReport) {
      health_.add_peer_report(parse_report(frame->bytes, static_cast<int>(links_.size())));
    } else if (frame->kind == Frame::Kind::Goodbye) {
      health_.set_peer_state(peer, PeerState::Closed);
    } else if (frame->kind == Frame::Kind::Ping) {
      send(peer, {Frame::Kind::Pong}, Deadline(0));
    } else if (frame->kind == Frame::Kind::Pong) {
      const std::scoped_lock lock(mutex_);
      last_pongs_[peer] = Clock::now();
    } else if (frame->kind == Frame::Kind::RefusedCall) {
      Reader reader(frame->bytes);
      const u64 sequence = reader.take<u64>();
      const std::scoped_lock lock(mutex_);
      calls_.add_refusal(peer, sequence, reader.take_text());
    } else {
      const std::scoped_lock lock(mutex_);
      if (received_[peer].size() == kMaxQueued) fail(ErrorCode::Comm, "too many messages");
      received_[peer].push_back(
          {std::move(frame->bytes), frame->has_descriptor ? link.take_descriptor() : Descriptor()});
    }
  }
}

void ControlPlane::listen() noexcept {
  constexpr int kTickMilliseconds = 20;  // A kernel that fails cannot wake this thread.
  std::vector<pollfd> entries;
  entries.reserve(links_.size());
  for (const Link& link : links_) entries.push_back({link.socket().number(), POLLIN, 0});
  entries[rank_].fd = wakeup_.number();
  while (!closing_) {
    poll(entries.data(), entries.size(), kTickMilliseconds);
    for (int peer = 0; peer < std::ssize(links_); ++peer) {
      if (entries[peer].revents == 0) continue;
      if (peer == rank_) {
        wakeup_.clear();
        continue;
      }
      try {
        read_from(peer);
        if (!links_[peer].has_ended()) continue;
      } catch (const std::exception& error) {
        health_.report_error(peer, concat("rank ", peer, " broke the protocol: ", error.what()));
      }
      entries[peer].fd = -1;
      health_.set_peer_state(peer, PeerState::Dead);
    }
    arrived_.notify_all();
    send_reports(false);
  }
}

void ControlPlane::await(std::string_view operation, WaitPolicy policy,
                         const std::function<bool(int)>& is_late) {
  using detail::Cause;
  constexpr double kLongestLoad = 3600;
  const double timeout = health_.timeout();
  const bool while_alive = policy == WaitPolicy::WhileAlive;
  const Clock::time_point start = Clock::now();
  const Deadline end(while_alive ? std::max(timeout, kLongestLoad) : timeout);
  const Clock::duration between_pings = duration_of(std::min(timeout / 8, 1.0));
  Clock::time_point last_ping = start;
  for (detail::Failure failure; true; health_.poll_cancellation()) {
    std::unique_lock lock(mutex_);
    std::vector<int> late;
    for (int peer = 0; peer < std::ssize(links_); ++peer) {
      if (peer != rank_ && is_late(peer)) late.push_back(peer);
    }
    if (late.empty()) return;
    // A failure counts only after one more check, as in a kernel's wait.
    if (failure.cause != Cause::None && is_late(failure.peer)) {
      lock.unlock();
      health_.report(failure, std::string(operation));
      notify_peers();
      return health_.check(operation);
    }
    const auto silent = std::ranges::find_if(late, [&](int peer) {
      return end.has_passed() ||
             Clock::now() >=
                 std::max(start, while_alive ? last_pongs_[peer] : start) + duration_of(timeout);
    });
    const auto gone = std::ranges::find_if(late, [&](int peer) { return health_.is_gone(peer); });
    failure = {Cause::None, detail::Phase::Host, late[0]};
    if (silent != late.end()) failure = {Cause::Timeout, detail::Phase::Host, *silent};
    if (gone != late.end()) failure = {Cause::Gone, detail::Phase::Host, *gone};
    if (health_.has_failed()) failure.cause = Cause::Stopped;
    if (failure.cause != Cause::None) continue;
    arrived_.wait_for(lock, std::chrono::milliseconds(end.tick_milliseconds()));
    lock.unlock();
    if (!while_alive || Clock::now() < last_ping + between_pings) continue;
    last_ping = Clock::now();
    for (const int peer : late) send(peer, {Frame::Kind::Ping}, Deadline(0));
  }
}

ControlPlane::Message ControlPlane::pop_message(int peer) {
  const std::scoped_lock lock(mutex_);
  Message message = std::move(received_[peer].front());
  received_[peer].pop_front();
  return message;
}

void ControlPlane::begin_calls(std::string_view operation, int count, WaitPolicy policy) {
  std::unique_lock lock(mutex_);
  if (!calls_.is_settled()) {
    lock.unlock();
    await(operation, policy, [&](int peer) { return calls_.awaits(peer); });
    lock.lock();
  }
  calls_.advance(count);
  lock.unlock();
  if (!health_.has_failed()) return;
  notify_peers();
  health_.check(operation);
}

void ControlPlane::refuse_call(std::string_view reason) {
  constexpr std::size_t kLongestReason = 2000;
  std::unique_lock lock(mutex_);
  const Frame frame = {
      Frame::Kind::RefusedCall, false,
      (Writer() << calls_.refuse() << std::string(reason.substr(0, kLongestReason))).bytes()};
  lock.unlock();
  const Deadline deadline(health_.timeout());
  for (int peer = 0; peer < std::ssize(links_); ++peer) send(peer, frame, deadline);
}

std::vector<ControlPlane::Message> ControlPlane::all_gather(std::string_view operation,
                                                            const std::string& bytes,
                                                            const Descriptor* descriptor,
                                                            std::span<const int> among,
                                                            WaitPolicy policy) {
  health_.check(operation);
  const Deadline deadline(health_.timeout());
  std::vector<bool> takes_part(links_.size(), among.empty());
  for (const int peer : among) takes_part[peer] = true;
  const Frame frame = {.bytes = (Writer() << std::string(operation) << set_ups_).bytes() + bytes};
  for (int peer = 0; peer < std::ssize(links_); ++peer) {
    if (takes_part[peer]) send(peer, frame, deadline, descriptor);
  }
  await(operation, policy, [&](int peer) { return takes_part[peer] && received_[peer].empty(); });
  std::vector<Message> messages(links_.size());
  std::map<std::string, std::vector<int>> callers;
  int ahead = -1;
  for (int peer = 0; peer < std::ssize(links_); ++peer) {
    if (!takes_part[peer]) continue;
    Message& message = messages[peer] =
        peer == rank_ ? Message{frame.bytes, {}} : pop_message(peer);
    Reader reader(message.bytes);
    callers[reader.take_text()].push_back(peer);
    if (const u64 theirs = reader.take<u64>(); theirs != set_ups_)
      ahead = theirs > set_ups_ ? peer : rank_;
    message.bytes = std::string(reader.rest());
  }
  if (callers.size() > 1) {
    const auto [least, most] = std::ranges::minmax_element(callers, {}, [](const auto& call) {
      return std::pair(call.second.size(), -call.second[0]);
    });
    const auto &few = *least, &many = *most;
    health_.report_error(few.second[0],
                         concat("rank ", few.second[0], " called ", few.first, ", but rank ",
                                many.second[0], " called ", many.first));
    health_.check(operation);
  }
  if (ahead >= 0) {
    health_.report_error(ahead, concat("rank ", ahead, " left an earlier call unfinished"));
    health_.check(operation);
  }
  return messages;
}

void ControlPlane::close() noexcept {
  if (closing_.exchange(true)) return;
  wakeup_.notify();
  if (listener_.joinable()) listener_.join();
  // The other ranks' reports are forwarded too, so that no peer takes this close for the cause.
  send_reports(true);
  send_to_all({Frame::Kind::Goodbye});
  const std::scoped_lock lock(open_sockets().mutex);
  for (const Link& link : links_) open_sockets().numbers.erase(link.socket().number());
  links_.clear();
  received_.clear();
}

}  // namespace turnout::comm
