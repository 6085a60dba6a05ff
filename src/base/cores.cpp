#include "base/cores.hpp"

#include <pthread.h>
#include <sched.h>

#include <algorithm>
#include <array>
#include <fstream>
#include <limits>
#include <thread>
#include <utility>
#include <vector>

#include "base/integers.hpp"
#include "base/openmp.hpp"

namespace turnout {
namespace {

constexpr int kUnlimited = std::numeric_limits<int>::max();

/// One cpu_set_t holds 1024 cores, and the kernel refuses a mask shorter than its own.
using CoreMask = std::array<cpu_set_t, 8>;

/// It is empty if it cannot be read.
CoreMask usable_mask() {
  const std::vector<std::vector<int>> places = openmp_places();
  CoreMask own{};
  sched_getaffinity(0, sizeof own, own.data());
  // With OMP_PROC_BIND, loading the runtime is enough to bind the main thread to one core.
  CoreMask all{};
  bool bound = false;
  for (const std::vector<int>& place : places) {
    CoreMask mask{};
    for (const int core : place) CPU_SET_S(core, sizeof mask, mask.data());
    CPU_OR_S(sizeof all, all.data(), all.data(), mask.data());
    bound = bound || CPU_EQUAL_S(sizeof mask, mask.data(), own.data());
  }
  return bound ? all : own;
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
  const CoreMask mask = usable_mask();
  return std::clamp(CPU_COUNT_S(sizeof mask, mask.data()), 1,
                    cgroup_cores("/proc/self/cgroup", "/sys/fs/cgroup").value_or(kUnlimited));
}

void start_on_usable_cores(std::function<void()> work) {
  const CoreMask mask = usable_mask();
  std::thread thread(std::move(work));
  pthread_setaffinity_np(thread.native_handle(), sizeof mask, mask.data());
  thread.detach();
}

}  // namespace turnout
