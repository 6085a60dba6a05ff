// The OpenMP runtime that the process has loaded, such as PyTorch's. Its threads spin for
// milliseconds after each parallel region, so other threads that start then would fight them for
// the cores. The library does not link one.
#pragma once

#include <vector>

namespace turnout {

/// The sets of cores to which it binds threads, if it does.
[[nodiscard]] std::vector<std::vector<int>> openmp_places();

/// The size of this thread's team. It is 0 without a runtime, inside a region, after a fork, and
/// while the machine is too busy for a team.
[[nodiscard]] int openmp_threads();

/// Calls `work(data, thread)` on each thread of that team, where the caller is number 0. It must
/// not throw.
void run_on_openmp(void (*work)(void* data, int thread), void* data);

}  // namespace turnout
