#include "base/openmp.hpp"

#include <dlfcn.h>
#include <pthread.h>

#include <algorithm>
#include <chrono>
#include <fstream>
#include <sstream>
#include <string>
#include <utility>

namespace turnout {
namespace {

void end_team();

// GNU's runtime hangs in a forked child, where it waits for its parent's threads.
bool forked_since_loading = false;
[[maybe_unused]] const int kWatchesForks =
    pthread_atfork(end_team, nullptr, [] { forked_since_loading = true; });

/// This also sees a fork from before the library was loaded.
bool forked_without_exec() {
  constexpr unsigned kForkNoExec = 0x40;
  std::string status;
  std::getline(std::ifstream("/proc/self/stat"), status, '\0');
  // The flags are the seventh field after the program's name.
  std::istringstream fields(status.substr(status.rfind(')') + 1));
  std::string skipped;
  for (int field = 0; field < 6; ++field) fields >> skipped;
  unsigned flags = 0;
  return !(fields >> flags) || (flags & kForkNoExec) != 0;
}

template <class Function>
Function* loaded_function(const char* name) {
  return reinterpret_cast<Function*>(dlsym(RTLD_DEFAULT, name));
}

/// LLVM's and Intel's runtimes have GNU's entry point too.
struct OpenMp {
  using Parallel = void(void (*work)(void*), void* data, unsigned threads, unsigned flags);

  Parallel* parallel = loaded_function<Parallel>("GOMP_parallel");
  int (*max_threads)() = loaded_function<int()>("omp_get_max_threads");
  int (*level)() = loaded_function<int()>("omp_get_level");
  int (*thread)() = loaded_function<int()>("omp_get_thread_num");
  int (*pause)(int kind) = loaded_function<int(int)>("omp_pause_resource_all");
  bool usable = pause != nullptr && parallel != nullptr && max_threads != nullptr &&
                level != nullptr && thread != nullptr && !forked_without_exec();
};

using Clock = std::chrono::steady_clock;

/// A region ends only when the whole team has come to it. On a machine with more threads than
/// cores that takes a time slice, so a team that is late most of the time is left alone for a
/// while. A short spell must not count: threads that have just woken often share a core.
class Punctuality {
 public:
  [[nodiscard]] bool is_trusted() const { return Clock::now() >= trusted_from_; }

  /// For a region in which the caller `waited` for the others.
  void record(Clock::duration waited) {
    if (waited < std::chrono::milliseconds(1)) return;
    constexpr std::chrono::milliseconds kMostDebt{250};
    constexpr std::chrono::seconds kDistrust{2};
    const Clock::time_point now = Clock::now();
    // One long stall, as when the process is stopped, is no sign of a busy machine.
    debt_ += std::min<Clock::duration>(waited, kMostDebt / 5);
    debt_ = std::max(debt_ - (now - std::exchange(last_, now)) / 2, Clock::duration::zero());
    if (debt_ > kMostDebt) trusted_from_ = now + kDistrust;
  }

 private:
  Clock::duration debt_{};  ///< The time lost, less half of the time that has passed.
  Clock::time_point last_;
  Clock::time_point trusted_from_;
};

/// Each thread that calls has a team of its own.
thread_local Punctuality punctuality;

const OpenMp& openmp() {
  static const OpenMp found;
  return found;
}

thread_local bool has_used_team = false;

/// Before a fork, since the child's own OpenMP code would hang on a team that Turnout started.
void end_team() {
  constexpr int kSoftPause = 1;
  if (std::exchange(has_used_team, false)) openmp().pause(kSoftPause);
}

}  // namespace

std::vector<std::vector<int>> openmp_places() {
  auto* const count = loaded_function<int()>("omp_get_num_places");
  auto* const size = loaded_function<int(int)>("omp_get_place_num_procs");
  auto* const read = loaded_function<void(int, int*)>("omp_get_place_proc_ids");
  if (count == nullptr || size == nullptr || read == nullptr) return {};
  std::vector<std::vector<int>> places(count());
  for (int place = 0; place < std::ssize(places); ++place) {
    places[place].resize(size(place));
    read(place, places[place].data());
  }
  return places;
}

int openmp_threads() {
  if (forked_since_loading || !openmp().usable || openmp().level() > 0) return 0;
  return punctuality.is_trusted() ? openmp().max_threads() : 0;
}

void run_on_openmp(void (*work)(void* data, int thread), void* data) {
  has_used_team = true;
  Clock::duration worked{};
  auto call = [&worked, work, data] {
    const int thread = openmp().thread();
    const Clock::time_point start = Clock::now();
    work(data, thread);
    if (thread == 0) worked = Clock::now() - start;
  };
  const Clock::time_point start = Clock::now();
  // Always the whole team: a smaller one would end the other threads.
  openmp().parallel([](void* erased) { (*static_cast<decltype(call)*>(erased))(); }, &call, 0, 0);
  punctuality.record(Clock::now() - start - worked);
}

}  // namespace turnout
