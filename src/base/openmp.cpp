#include "base/openmp.hpp"

#include <dlfcn.h>
#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <fstream>
#include <sstream>
#include <string>

namespace turnout {
namespace {

// GNU's runtime hangs in a forked child, where it waits for its parent's threads.
bool forked_since_loading = false;
[[maybe_unused]] const int kWatchesForks =
    pthread_atfork(nullptr, nullptr, [] { forked_since_loading = true; });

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
  bool usable = parallel != nullptr && max_threads != nullptr && level != nullptr &&
                thread != nullptr && !forked_without_exec();
};

using Clock = std::chrono::steady_clock;

/// A region ends only when the whole team has come to it. On a machine with more threads than
/// cores that takes a time slice, so a team that is often late is left alone for a while.
class Punctuality {
 public:
  static constexpr std::chrono::milliseconds kLate{1};

  [[nodiscard]] bool is_trusted() const { return Clock::now() >= trusted_from_; }

  void record(bool late) {
    constexpr int kPenalty = 4;
    constexpr int kLimit = 4 * kPenalty;
    score_ = std::clamp(score_ + (late ? kPenalty : -1), 0, kLimit);
    if (score_ == kLimit) trusted_from_ = Clock::now() + std::chrono::milliseconds(500);
  }

 private:
  int score_ = 0;
  Clock::time_point trusted_from_;
};

/// Each thread that calls has a team of its own.
thread_local Punctuality punctuality;

const OpenMp& openmp() {
  static const OpenMp found;
  return found;
}

}  // namespace

int openmp_threads() {
  if (forked_since_loading || !openmp().usable || openmp().level() > 0) return 0;
  return punctuality.is_trusted() ? openmp().max_threads() : 0;
}

void run_on_openmp(void (*work)(void* data, int thread), void* data) {
  std::atomic<bool> late = false;
  auto call = [&late, work, data, deadline = Clock::now() + Punctuality::kLate] {
    if (Clock::now() > deadline) late.store(true, std::memory_order_relaxed);
    work(data, openmp().thread());
  };
  // Always the whole team: a smaller one would end the other threads.
  openmp().parallel([](void* erased) { (*static_cast<decltype(call)*>(erased))(); }, &call, 0, 0);
  punctuality.record(late.load(std::memory_order_relaxed));
}

}  // namespace turnout
