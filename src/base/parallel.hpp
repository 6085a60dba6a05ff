#pragma once

#include "base/integers.hpp"

namespace turnout {

/// The threads that share CPU work: TURNOUT_NUM_THREADS, or else the cores this process may use.
[[nodiscard]] int thread_count();

namespace detail {
void run_tasks(i64 count, void (*run)(const void* task, i64 index, int thread), const void* task,
               bool in_runs = false);
}

/// Calls `task(index, thread)` for every index in [0, count), and rethrows the first exception.
/// `thread` is below `thread_count()` and is unique among this call's running tasks. It may be
/// called from several threads at once, from inside a task, and after a fork. Tasks have the
/// default floating-point modes.
template <class Task>
void parallel_for(i64 count, const Task& task) {
  detail::run_tasks(
      count,
      [](const void* erased, i64 index, int thread) {
        (*static_cast<const Task*>(erased))(index, thread);
      },
      &task);
}

/// Calls `task(index)` likewise, but each thread has a run of neighbouring indices, and then helps
/// with the ends of the others. It suits short tasks, and those that read memory in order. It may
/// use the threads of the process's OpenMP. If several throw, any of their exceptions is rethrown.
template <class Task>
void parallel_for_in_runs(i64 count, const Task& task) {
  detail::run_tasks(
      count,
      [](const void* erased, i64 index, int /*thread*/) {
        (*static_cast<const Task*>(erased))(index);
      },
      &task, true);
}

/// Calls `task(begin, end)` as `parallel_for` would, for blocks of `size` that cover [0, count).
template <class Task>
void for_each_block(i64 count, i64 size, const Task& task) {
  parallel_for(ceil_div(count, size), [&](i64 block, int /*thread*/) {
    task(block * size, count - block * size < size ? count : (block + 1) * size);
  });
}

}  // namespace turnout
