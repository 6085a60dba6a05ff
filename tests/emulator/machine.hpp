// What an emulated kernel asks of the machine that runs it. It includes no standard header, so that
// kernels compile quickly.
#pragma once

#include "base/integers.hpp"

namespace turnout::emulator {

inline constexpr int kLanes = 32;

struct Index {
  unsigned x;
};

/// A copy that has been started, and has not landed.
struct PendingCopy {
  u8* destination;
  const void* source;
  int source_bytes;
  int bytes = 16;
  int commits = 0;  ///< Since it started.
};

struct Thread {
  Index thread;
  Index block;
  Index block_threads;
  Index blocks;
  int cluster_size;
  u8* shared;  ///< Of this block. That of the cluster's next block is `kSharedWindow` further.
};

inline constexpr u32 kSharedWindow = 1U << 18;

extern const Thread* current;

/// Ends the launch, which the driver then reports as failed.
[[noreturn]] void fault(const char* reason);

/// Lets the other threads run while `*byte == value`.
void wait_while(const u8* byte, u8 value);

/// Lets the other threads run until none can. Blocks take turns, so it is a fault to wait for
/// another.
void wait_for_the_others();

/// Once the whole warp has called it, runs `combine` once on each lane's `operands`.
void warp_collective(void* operands, void (*combine)(void* const* lanes));

// Threads that have exited are not waited for, except by `sync_first`.
void sync_block();
void sync_first(int threads);
void sync_cluster();

/// Spoils the bytes at once and writes them only when they are waited for, so that using them
/// too early, or freeing them too early, shows.
void start_copy(const PendingCopy& copy);
void commit_copies();
/// Copies in the last `pending` groups, or in none yet, stay in flight.
void finish_groups(int pending);
void finish_copies();

/// What stands in for the driver's opaque tensor map.
struct TensorMap {
  const u8* data;
  u64 extents[3];
  u64 outer_strides[2];
  u32 box[3];
};

enum class Number : u8 { Float16, BFloat16, E4M3, E5M2 };

/// A lane's part in one product of 16 rows, 32 bytes of K and `tokens` tokens.
struct Product {
  Number type;  ///< Of A. Beside 8-bit types, B is E4M3.
  int tokens;
  float* sums;
  const u32* a;
  const u32* b;  ///< This lane's fragment, or null to read `shared_b`.
  u32 shared_b;  ///< The address of a K-major operand with the 128-byte swizzle.
};
void multiply(void* const* products);

constexpr u32 swizzled(u32 address) { return address ^ (address >> 7 & 7U) << 4; }

}  // namespace turnout::emulator
