#pragma once

#include <functional>
#include <optional>
#include <string>

namespace turnout {

/// The cores that this process may use: those of its affinity mask, within its cgroup's quota.
/// If OpenMP has bound this thread to one of its places, the mask is that of all its places.
[[nodiscard]] int usable_cores();

/// Starts a detached thread with that mask.
void start_on_usable_cores(std::function<void()> work);

/// The tightest CPU quota, rounded up to whole cores, of the process's cgroup and those above it.
/// `membership` is a file like /proc/self/cgroup, and `mount` a folder like /sys/fs/cgroup.
[[nodiscard]] std::optional<int> cgroup_cores(const std::string& membership,
                                              const std::string& mount);

}  // namespace turnout
