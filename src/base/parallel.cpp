#include "base/parallel.hpp"
#include "base/environment.hpp"

#include <linux/futex.h>
#include <pthread.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cfenv>
#include <charconv>
#include <chrono>
#include <exception>
#include <limits>
#include <mutex>
#include <new>
#include <span>
#include <string>
#include <system_error>
#include <thread>
#include <utility>
#include <vector>

#include "base/cores.hpp"
#include "base/fail.hpp"
#include "base/interruption.hpp"
#include "base/openmp.hpp"

namespace turnout {
namespace {

constexpr int kMaxThreads = 4096;
constexpr std::size_t kCacheLine = 64;
// Long enough to bridge the gap between a layer's phases, and between eager calls from Python.
constexpr std::chrono::microseconds kSpinTime{100};

int configured_threads() {
  const std::string text = environment("TURNOUT_NUM_THREADS");
  if (text.empty()) return usable_cores();
  int count = 0;
  const auto [stop, error] = std::from_chars(text.data(), text.data() + text.size(), count);
  if (error != std::errc() || *stop != '\0' || count < 1 || count > kMaxThreads) {
    fail(ErrorCode::InvalidArgument, "TURNOUT_NUM_THREADS is \"", text,
         "\"; expected a number from 1 to ", kMaxThreads);
  }
  return count;
}

/// The size of the caller's OpenMP team if that is to do the work, and otherwise 0. PyTorch takes
/// one thread for each physical core, which is enough unless the user has asked for more.
int shared_team() {
  static const int fewest =
      environment("TURNOUT_NUM_THREADS").empty() ? ceil_div(thread_count(), 2) : thread_count();
  const int team = openmp_threads();
  return team >= std::max(fewest, 2) ? team : 0;
}

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

/// Tasks run with subnormals, rounding to nearest and no traps, whatever their thread had set.
/// Decoders pass small codes through subnormals, which `torch.set_flush_denormal` would make zero.
class DefaultFloatModes {
 public:
#ifdef __x86_64__  // The portable calls take ten times as long, since they save the x87's state
                   // too.
  DefaultFloatModes() : saved_(__builtin_ia32_stmxcsr()) {
    constexpr unsigned kOnlyTrapsMasked = 0x1f80;
    __builtin_ia32_ldmxcsr(kOnlyTrapsMasked);
  }
  ~DefaultFloatModes() { __builtin_ia32_ldmxcsr(saved_); }
#else
  DefaultFloatModes() {
    std::fegetenv(&saved_);
    std::fesetenv(FE_DFL_ENV);
  }
  ~DefaultFloatModes() { std::fesetenv(&saved_); }
#endif
  DefaultFloatModes(const DefaultFloatModes&) = delete;
  DefaultFloatModes& operator=(const DefaultFloatModes&) = delete;

 private:
#ifdef __x86_64__
  unsigned saved_;
#else
  std::fenv_t saved_{};
#endif
};

/// A counter that threads wait on: they spin briefly, then sleep. It calls the futex itself because
/// std::atomic::wait neither spins long enough nor wakes a chosen number of threads.
class alignas(kCacheLine) Signal {
 public:
  [[nodiscard]] u32 value() const { return value_.load(); }

  void raise(int wake_limit) {
    value_.fetch_add(1);
    if (sleepers_.load() > 0) futex(FUTEX_WAKE_PRIVATE, static_cast<u32>(wake_limit));
  }

  /// Returns the new value.
  u32 wait_for_change(u32 seen) {
    while (!spin_for_change(seen)) {
      sleepers_.fetch_add(1);
      futex(FUTEX_WAIT_PRIVATE, seen);
      sleepers_.fetch_sub(1);
    }
    return value();
  }

 private:
  [[nodiscard]] bool spin_for_change(u32 seen) const {
    const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
    while (std::chrono::steady_clock::now() < deadline) {
      for (int spin = 0; spin < 256; ++spin) {
        if (value() != seen) return true;
        relax();
      }
      // When cores are shared, the awaited thread may need this one.
      std::this_thread::yield();
    }
    return false;
  }

  void futex(int operation, u32 argument) {
    syscall(SYS_futex, &value_, operation, argument, nullptr, nullptr, 0);
  }

  std::atomic<u32> value_{0};
  std::atomic<int> sleepers_{0};
};

struct Job {
  void (*run)(const void* task, i64 index, int thread);
  const void* task;
  i64 end;
  const Interruptible* interruptible;
  bool in_runs;

  void run_task(i64 index, int thread) const {
    if (thread == 0 && interruptible != nullptr) interruptible->throw_if_cancelled();
    run(task, index, thread);
  }
};

/// Neighbouring tasks, of which their owner takes the first and other threads the last.
class alignas(2 * kCacheLine) Run {
 public:
  static constexpr i64 kNone = std::numeric_limits<u32>::max();

  void reset(i64 begin, i64 end) {
    ends_.store(static_cast<u64>(end) << 32 | static_cast<u64>(begin), std::memory_order_relaxed);
  }

  i64 take(bool first) {
    u64 ends = ends_.load(std::memory_order_relaxed);
    while (static_cast<u32>(ends) < ends >> 32) {
      const u64 rest = first ? ends + 1 : ends - (u64{1} << 32);
      if (ends_.compare_exchange_weak(ends, rest, std::memory_order_relaxed))
        return first ? static_cast<u32>(ends) : static_cast<u32>(rest >> 32);
    }
    return kNone;
  }

 private:
  std::atomic<u64> ends_{0};
};

/// Runs one job at a time, on the caller's thread and on whichever workers arrive while it is open.
/// The caller waits only for those, so a worker that is slow to wake delays nobody.
class Pool {
 public:
  /// Runs the tasks from `begin` on, or returns false if the pool is taken.
  bool try_run(const Job& job, i64 begin) {
    if (taken_.load(std::memory_order_relaxed) || taken_.exchange(true)) return false;
    job_ = job;
    next_.store(begin, std::memory_order_relaxed);
    const i64 count = job.end - begin;
    const int team = job.in_runs ? shared_team() : 0;
    const int threads =
        static_cast<int>(std::min<i64>({count, thread_count(), team > 0 ? team : count}));
    run_count_ = job.in_runs ? threads : 0;
    for (int i = 0; i < run_count_; ++i)
      runs_[i].reset(begin + i * count / run_count_, begin + (i + 1) * count / run_count_);
    if (team > 0) {
      run_on_openmp(
          [](void* erased, int thread) {
            auto* self = static_cast<Pool*>(erased);
            if (thread < self->run_count_) self->work(thread);
          },
          this);
    } else {
      run_on_workers(threads - 1);
    }
    const std::exception_ptr error = std::exchange(error_, nullptr);
    taken_.store(false, std::memory_order_release);
    if (error) std::rethrow_exception(error);
    return true;
  }

 private:
  static constexpr u32 kOpen = 1U << 31;

  void run_on_workers(int wanted) {
    attendance_.fetch_add(kOpen);
    opened_.raise(wanted);
    start_workers(wanted);
    work(0);
    u32 seen = drained_.value();
    attendance_.fetch_sub(kOpen);
    while (attendance_.load() != 0) seen = drained_.wait_for_change(seen);
  }

  void start_workers(int wanted) noexcept {
    try {
      for (; workers_ < wanted; ++workers_)
        start_on_usable_cores([this, thread = workers_ + 1] { serve(thread); });
    } catch (const std::exception&) {
      return;  // The threads that exist do all the work.
    }
  }

  void serve(int thread) {
    pthread_setname_np(pthread_self(), "turnout");
    for (u32 seen = opened_.value();; seen = opened_.wait_for_change(seen)) {
      if ((attendance_.load() & kOpen) == 0) continue;
      // A compare-and-swap would retry for each other worker. One that is late leaves at once.
      if ((attendance_.fetch_add(1) & kOpen) != 0) work(thread);
      if (attendance_.fetch_sub(1) == 1) drained_.raise(1);
    }
  }

  void work(int thread) noexcept {
    const DefaultFloatModes modes;
    const Job job = job_;
    int visited = 0;
    i64 index = claim(thread, visited);
    try {
      for (; index < job.end; index = claim(thread, visited)) job.run_task(index, thread);
    } catch (...) {
      for (Run& run : std::span(runs_.data(), run_count_)) run.reset(0, 0);
      next_.store(job.end, std::memory_order_relaxed);
      // The lowest task's error is kept. Outside runs, every earlier task has been claimed and
      // will finish, so it is the same each time.
      const std::scoped_lock lock(error_mutex_);
      if (error_ && error_index_ < index) return;
      error_ = std::current_exception();
      error_index_ = index;
    }
  }

  /// `visited` counts the runs that this thread has found empty.
  i64 claim(int thread, int& visited) {
    if (run_count_ == 0) return next_.fetch_add(1, std::memory_order_relaxed);
    for (; visited < run_count_; ++visited) {
      const i64 index = runs_[(thread + visited) % run_count_].take(visited == 0);
      if (index != Run::kNone) return index;
    }
    return Run::kNone;
  }

  Signal opened_;
  Signal drained_;  ///< Raised by the last worker to leave a closed job.
  alignas(kCacheLine) std::atomic<i64> next_{0};
  alignas(kCacheLine) std::atomic<u32> attendance_{0};  ///< `kOpen` plus the workers inside.
  alignas(kCacheLine) Job job_{};
  int run_count_ = 0;
  std::vector<Run> runs_ = std::vector<Run>(thread_count());
  alignas(kCacheLine) std::atomic<bool> taken_{false};
  int workers_ = 0;
  std::mutex error_mutex_;
  std::exception_ptr error_;
  i64 error_index_ = 0;
};

// The pool is never destroyed and its workers are never joined, so nothing waits at exit. A forked
// child has none of the workers, and starts again with an empty pool.
Pool& pool() {
  alignas(Pool) static std::array<std::byte, sizeof(Pool)> storage;
  static Pool* const instance = [] {
    pthread_atfork(nullptr, nullptr, [] { new (storage.data()) Pool; });
    return new (storage.data()) Pool;
  }();
  return *instance;
}

}  // namespace

int thread_count() {
  static const int count = configured_threads();
  return count;
}

void detail::run_tasks(i64 count, void (*run)(const void* task, i64 index, int thread),
                       const void* task, bool in_runs) {
  const Job job = {run, task, count, Interruptible::current(), in_runs && count < Run::kNone};
  const DefaultFloatModes modes;
  // While another call has the pool, this one makes progress alone.
  for (i64 index = 0; index < count; ++index) {
    if (count - index > 1 && thread_count() > 1 && pool().try_run(job, index)) return;
    job.run_task(index, 0);
  }
}

}  // namespace turnout
