// Each thread of a cluster is a fiber. A warp runs until all its lanes wait, so warps get as far
// ahead of each other as their barriers let them.
#include "emulator/scheduler.hpp"

#include <algorithm>
#include <array>
#include <cstring>
#include <mutex>
#include <vector>

#include "emulator/machine.hpp"

// swapcontext makes a system call each time, which is many times the work between two switches.
extern "C" void turnout_switch_stack(void** from, void* to);
asm(R"(
  .pushsection .text
  .hidden turnout_switch_stack
  .globl turnout_switch_stack
turnout_switch_stack:
  .irp name, rbp, rbx, r12, r13, r14, r15
  push %\name
  .endr
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  .irp name, r15, r14, r13, r12, rbx, rbp
  pop %\name
  .endr
  pop %rax
  jmp *%rax
  .popsection
)");

namespace turnout::emulator {

const Thread* current = nullptr;

namespace {

constexpr unsigned kMaxCluster = 8;
constexpr unsigned kMaxBlockThreads = 1024;
constexpr std::size_t kSavedRegisters = 6;
// Not a power of two, or every stack's top would fall in the same cache sets.
constexpr std::size_t kStackWords = 4096 + 88;

struct Meeting {
  int members = 0;
  int waiting = 0;
  u8 round = 0;

  void release_if_complete() {
    if (waiting == 0 || waiting < members) return;
    waiting = 0;
    ++round;
  }

  void meet() {
    const u8 entered = round;
    ++waiting;
    release_if_complete();
    wait_while(&round, entered);
  }

  void leave() {
    --members;
    release_if_complete();
  }
};

struct Warp {
  Meeting meeting = {kLanes};
  std::array<void*, kLanes> operands = {};
  void (*combine)(void* const*) = nullptr;
};

struct Block {
  Meeting all;
  Meeting first;
};

struct Fiber {
  Thread thread = {};
  void* stack = nullptr;
  const u8* awaited = nullptr;
  u8 unwanted = 0;
  bool exited = false;
  std::vector<PendingCopy> copies;

  [[nodiscard]] bool ready() const {
    return !exited && (awaited == nullptr || *awaited != unwanted);
  }
};

struct Machine {
  const Launch* launch = nullptr;
  std::vector<Fiber> fibers;
  std::vector<Warp> warps;
  std::vector<Block> blocks;
  Meeting cluster;
  u8 standstills = 0;  ///< How often no thread could run. It wraps.
  std::size_t running = 0;
  void* scheduler_stack = nullptr;
  const char* failure = nullptr;
  alignas(1024) std::array<u8, std::size_t{kMaxCluster} * kSharedWindow> shared;
  alignas(16) std::array<std::array<void*, kStackWords>,
                         std::size_t{kMaxCluster} * kMaxBlockThreads> stacks;

  Fiber& fiber() { return fibers[running]; }
  Warp& warp() { return warps[running / kLanes]; }
  Block& block() { return blocks[running / launch->threads]; }
};

Machine machine;

void yield() { turnout_switch_stack(&machine.fiber().stack, machine.scheduler_stack); }

void thread_main() {
  machine.launch->kernel(machine.launch->params);
  if (!machine.fiber().copies.empty()) fault("a thread exited with copies in flight");
  if (machine.warp().meeting.waiting > 0) fault("a lane exited while its warp waited for it");
  machine.fiber().exited = true;
  machine.block().all.leave();
  machine.cluster.leave();
  yield();
}

void start_cluster(unsigned first_block) {
  const Launch& launch = *machine.launch;
  const unsigned threads = launch.cluster * launch.threads;
  machine.fibers.assign(threads, {});
  machine.warps.assign(threads / kLanes, {});
  machine.blocks.assign(launch.cluster, {.all = {static_cast<int>(launch.threads)}, .first = {}});
  machine.cluster = {static_cast<int>(threads)};
  std::fill_n(machine.shared.begin(), launch.cluster * kSharedWindow, 0xff);
  for (unsigned index = 0; index < threads; ++index) {
    const unsigned rank = index / launch.threads;
    Fiber& fiber = machine.fibers[index];
    fiber.thread = {{index % launch.threads},
                    {first_block + rank},
                    {launch.threads},
                    {launch.blocks},
                    static_cast<int>(launch.cluster),
                    &machine.shared.at(std::size_t{rank} * kSharedWindow)};
    // A function starts with its stack 8 bytes off a multiple of 16.
    void** entry = &machine.stacks.at(index).at(kStackWords - 2);
    *entry = reinterpret_cast<void*>(&thread_main);
    fiber.stack = static_cast<void*>(entry - kSavedRegisters);
  }
}

/// Returns whether any lane ran.
bool run_lanes(std::size_t warp) {
  bool ran = false;
  for (std::size_t index = warp * kLanes; index < (warp + 1) * kLanes; ++index) {
    Fiber& fiber = machine.fibers[index];
    if (machine.failure != nullptr || !fiber.ready()) continue;
    machine.running = index;
    current = &fiber.thread;
    turnout_switch_stack(&machine.scheduler_stack, fiber.stack);
    ran = true;
  }
  return ran;
}

void run_cluster(bool backwards) {
  const std::size_t warps = machine.warps.size();
  constexpr int kMostStandstills = 1000;
  int standstills = 0;
  while (machine.cluster.members > 0 && machine.failure == nullptr) {
    bool ran = false;
    for (std::size_t turn = 0; turn < warps; ++turn) {
      while (run_lanes(backwards ? warps - 1 - turn : turn)) ran = true;
    }
    if (ran) continue;
    ++machine.standstills;
    if (++standstills == kMostStandstills) machine.failure = "the kernel hangs: every thread waits";
  }
}

}  // namespace

void fault(const char* reason) {
  machine.failure = reason;
  for (;;) yield();
}

void wait_while(const u8* byte, u8 value) {
  if (*byte != value) return;
  Fiber& fiber = machine.fiber();
  fiber.awaited = byte;
  fiber.unwanted = value;
  yield();
  fiber.awaited = nullptr;
}

void wait_for_the_others() { wait_while(&machine.standstills, machine.standstills); }

void warp_collective(void* operands, void (*combine)(void* const* lanes)) {
  Warp& warp = machine.warp();
  if (warp.meeting.waiting > 0 && warp.combine != combine) fault("a warp's lanes diverged");
  warp.combine = combine;
  warp.operands[machine.running % kLanes] = operands;
  if (warp.meeting.waiting == kLanes - 1) combine(warp.operands.data());
  warp.meeting.meet();
}

void sync_block() { machine.block().all.meet(); }

void sync_first(int threads) {
  machine.block().first.members = threads;
  machine.block().first.meet();
}

void sync_cluster() { machine.cluster.meet(); }

void start_copy(const PendingCopy& copy) {
  std::memset(copy.destination, 0xff, static_cast<std::size_t>(copy.bytes));
  machine.fiber().copies.push_back(copy);
}

void commit_copies() {
  for (PendingCopy& copy : machine.fiber().copies) ++copy.commits;
}

void finish_groups(int pending) {
  std::erase_if(machine.fiber().copies, [&](const PendingCopy& copy) {
    if (copy.commits <= pending) return false;
    std::memset(copy.destination, 0, static_cast<std::size_t>(copy.bytes));
    std::memcpy(copy.destination, copy.source, static_cast<std::size_t>(copy.source_bytes));
    return true;
  });
}

void finish_copies() { finish_groups(-1); }

const char* run(const Launch& launch) {
  if (launch.cluster > kMaxCluster || launch.blocks % launch.cluster != 0 ||
      launch.threads > kMaxBlockThreads || launch.threads % kLanes != 0) {
    return "the launch has an impossible shape";
  }
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  machine.launch = &launch;
  machine.failure = nullptr;
  for (unsigned block = 0; block < launch.blocks && machine.failure == nullptr;
       block += launch.cluster) {
    start_cluster(block);
    run_cluster(block / launch.cluster % 2 == 1);
  }
  machine.launch = nullptr;
  return machine.failure;
}

}  // namespace turnout::emulator
