#include "base/cores.hpp"

#include <sched.h>

#include <algorithm>
#include <array>
#include <fstream>
#include <limits>

#include "base/integers.hpp"

namespace turnout {
namespace {

constexpr int kUnlimited = std::numeric_limits<int>::max();

int affinity_cores() {
  // One cpu_set_t holds 1024 cores, and the kernel refuses a mask shorter than its own.
  std::array<cpu_set_t, 8> mask{};
  if (sched_getaffinity(0, sizeof(mask), mask.data()) != 0) return 1;
  return CPU_COUNT_S(sizeof(mask), mask.data());
}

// Version 2 has one file and version 1 two. Without a quota they hold "max" and -1.
int folder_cores(const std::string& folder) {
  i64 quota = 0;
  i64 period = 0;
  if (!(std::ifstream(folder + "/cpu.max") >> quota >> period)) {
    std::ifstream(folder + "/cpu.cfs_quota_us") >> quota;
    std::ifstream(folder + "/cpu.cfs_period_us") >> period;
  }
  if (quota <= 0 || period <= 0) return kUnlimited;
  return static_cast<int>(std::min<i64>(ceil_div(quota, period), kUnlimited));
}

// A container may mount its own cgroup as the root, so folders on the way up need not exist.
int hierarchy_cores(const std::string& root, std::string path) {
  int cores = folder_cores(root);
  for (; path.starts_with('/'); path.resize(path.rfind('/'))) {
    cores = std::min(cores, folder_cores(root + path));
  }
  return cores;
}

}  // namespace

std::optional<int> cgroup_cores(const std::string& membership, const std::string& mount) {
  int cores = kUnlimited;
  std::ifstream lines(membership);
  std::string id;
  std::string controllers;
  std::string path;
  while (std::getline(lines, id, ':') && std::getline(lines, controllers, ':') &&
         std::getline(lines, path)) {
    if (controllers.empty()) {
      cores = std::min(cores, hierarchy_cores(mount, path));
    } else if (("," + controllers + ",").find(",cpu,") != std::string::npos) {
      cores = std::min(cores, hierarchy_cores(mount + "/cpu", path));
    }
  }
  return cores == kUnlimited ? std::nullopt : std::optional(cores);
}

int usable_cores() {
  return std::min(affinity_cores(),
                  cgroup_cores("/proc/self/cgroup", "/sys/fs/cgroup").value_or(kUnlimited));
}

}  // namespace turnout
