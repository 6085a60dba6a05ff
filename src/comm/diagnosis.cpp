#include "comm/diagnosis.hpp"

#include <algorithm>
#include <array>
#include <set>

#include "base/fail.hpp"
#include "comm/messages/envelope.hpp"
#include "comm/signatures.hpp"

namespace turnout::comm {
namespace {

using detail::Cause;
using detail::Phase;

struct PhaseName {
  const char* wait;
  const char* index;
};

constexpr auto kPhaseNames = std::to_array<PhaseName>({{"in a barrier", "barrier"},
                                                       {"for a signal", "signal"},
                                                       {"for a packet", ""},
                                                       {"on a channel", "channel"},
                                                       {"for tokens", ""},
                                                       {"for a message", ""},
                                                       {"in a collective", ""},
                                                       {"for a counter", "counter"},
                                                       {"for room in the proxy's queue", ""},
                                                       {"in a flush", ""},
                                                       {"", ""},
                                                       {"", "context"},
                                                       {"", "rank"},
                                                       {"on the host", ""}});
constexpr std::array kConnectionNames = {"none", "full", "cross_node", "rail"};

const PhaseName& name_of(Phase phase) { return kPhaseNames.at(static_cast<std::size_t>(phase)); }

std::string misuse_text(const FailureReport& report) {
  const auto& [cause, phase, peer, limit, given] = report.failure;
  const std::string who = concat("rank ", report.reporter);
  if (cause == Cause::NotConnected && phase == Phase::Channel)
    return concat(who, " used a memory channel to rank ", peer, ", which is not on its node");
  if (cause == Cause::NotConnected) {
    return concat(who, " used rank ", peer, ", to which its connection type \"",
                  kConnectionNames.at(limit % kConnectionNames.size()), "\" gives no endpoint");
  }
  if (cause == Cause::Overlap) {
    return concat(who, " ran two ", phase == Phase::Message ? "batches of messages" : "collectives",
                  " at once; order the streams or graphs that hold them");
  }
  if (phase == Phase::Dispatch)
    return concat(who, " received ", given, " rows, but has room for ", limit);
  if (phase == Phase::Window)
    return concat(who, " used the bytes up to ", given, " of a window of ", limit);
  if (phase == Phase::Packet)
    return concat(who, " used ", limit, "-byte packets at the misaligned offset ", given);
  return concat(who, " used ", name_of(phase).index, ' ', static_cast<i64>(given),
                ", but its device communicator has ", limit);
}

/// The rank whose call differs is taken to be the one that the most reports name.
Diagnosis diagnose_mismatch(const std::vector<const FailureReport*>& mismatches) {
  std::map<int, int> mentions;
  for (const FailureReport* report : mismatches) {
    ++mentions[report->reporter];
    ++mentions[report->failure.peer];
  }
  int odd = -1;
  for (const auto& [rank, count] : mentions) {
    if (odd < 0 || count >= mentions.at(odd)) odd = rank;
  }
  const FailureReport& report =
      **std::ranges::find_if(mismatches, [odd](const FailureReport* each) {
        return each->reporter == odd || each->failure.peer == odd;
      });
  const auto& [cause, phase, peer, own, theirs] = report.failure;
  const bool by_odd = report.reporter == odd;
  if (phase == Phase::Dispatch) {
    return {odd,
            concat("rank ", odd, " called another layer than rank ",
                   by_odd ? peer : report.reporter, ", or gave another dtype or activation_bits")};
  }
  return {odd,
          concat("rank ", odd, " called ", call_text(by_odd ? own : theirs), ", but rank ",
                 by_odd ? peer : report.reporter, " called ", call_text(by_odd ? theirs : own))};
}

Diagnosis diagnose_message(const FailureReport& report) {
  const auto& [cause, phase, peer, expected, sent] = report.failure;
  return {peer,
          concat("rank ", peer, " sent ", envelope_text(sent, expected), ", but rank ",
                 report.reporter, " expected ", envelope_text(expected, sent)),
          true};
}

Diagnosis diagnose_wait(const FailureReport& origin, const std::map<int, FailureReport>& reports,
                        const std::vector<PeerState>& states) {
  const FailureReport* last = &origin;
  for (std::set<int> passed = {origin.reporter}; reports.contains(last->failure.peer);) {
    last = &reports.at(last->failure.peer);
    // In a cycle of waits, no rank is more at fault than the first.
    if (!passed.insert(last->reporter).second) {
      last = &origin;
      break;
    }
  }
  const auto& [cause, phase, peer, expected, seen] = last->failure;
  const bool in_proxy = phase == Phase::Queue && cause == Cause::Gone;
  const std::string wait =
      in_proxy
          ? concat("rank ", last->reporter, " has no link to it",
                   last->text.empty() ? "" : ": " + last->text)
          : concat("rank ", last->reporter, " waited ",
                   phase == Phase::Host
                       ? "in " + last->text
                       : concat(name_of(phase).wait, " (expected ", expected, ", saw ", seen, ')'));
  if (peer < 0 || peer >= std::ssize(states)) return {-1, wait + " for too long"};
  constexpr std::array kStates = {
      " did not arrive in time: ", " has closed its communicator: ", " has died: "};
  // A rank that was late may have heard of the failure, and closed because of it.
  const bool was_late = origin.failure.cause == Cause::Timeout && states[peer] == PeerState::Closed;
  const PeerState state = was_late ? PeerState::Alive : states[peer];
  return {
      peer,
      concat("rank ", peer,
             in_proxy && state == PeerState::Alive ? " cannot be reached: "
                                                   : kStates.at(static_cast<std::size_t>(state)),
             wait),
      states[peer] == PeerState::Dead && !reports.contains(peer)};
}

}  // namespace

Diagnosis diagnose(const std::map<int, FailureReport>& reports,
                   const std::vector<PeerState>& states) {
  std::vector<const FailureReport*> mismatches;
  const FailureReport* origin = &reports.begin()->second;
  for (const auto& [reporter, report] : reports) {
    const Cause cause = report.failure.cause;
    if (cause == Cause::HostError) return {report.failure.peer, report.text, true};
    if (cause == Cause::NotConnected || cause == Cause::OutOfRange || cause == Cause::Overlap)
      return {reporter, misuse_text(report), true};
    if (cause == Cause::Mismatch && report.failure.phase == Phase::Message)
      return diagnose_message(report);
    if (cause == Cause::Mismatch) mismatches.push_back(&report);
    if (cause < origin->failure.cause) origin = &report;
  }
  return mismatches.empty() ? diagnose_wait(*origin, reports, states)
                            : diagnose_mismatch(mismatches);
}

}  // namespace turnout::comm
