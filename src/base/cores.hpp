#pragma once

#include <optional>
#include <string>

namespace turnout {

/// The cores that this process may use: those of its affinity mask, within its cgroup's quota.
[[nodiscard]] int usable_cores();

/// The tightest CPU quota, rounded up to whole cores, of the process's cgroup and those above it.
/// `membership` is a file like /proc/self/cgroup, and `mount` a folder like /sys/fs/cgroup.
[[nodiscard]] std::optional<int> cgroup_cores(const std::string& membership,
                                              const std::string& mount);

}  // namespace turnout
