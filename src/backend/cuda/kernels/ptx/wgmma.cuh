// Hopper's asynchronous, warpgroup-wide tensor-core instruction.
#pragma once

#include "base/integers.hpp"

namespace turnout::ptx {

/// Describes a K-major B operand with the 128-byte swizzle, whose 8-row blocks are 1024 bytes
/// apart.
__device__ __forceinline__ u64 swizzled_operand(u32 address) {
  const u32 high = 1U << 30 | 1024 >> 4;
  return u64{high} << 32 | (address & 0x3ffffU) >> 4;
}

/// Orders register writes before the wgmma instructions that follow.
__device__ __forceinline__ void wgmma_fence() {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

__device__ __forceinline__ void wgmma_commit() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

/// Waits until at most `kPending` commits are in flight.
template <int kPending>
__device__ __forceinline__ void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

/// Sets the registers of each thread in the warpgroup, giving some up or waiting for more.
template <int kFrom, int kTo>
__device__ __forceinline__ void set_registers() {
  if constexpr (kTo < kFrom) asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kTo));
  if constexpr (kTo > kFrom) asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kTo));
}

// Inline PTX needs every accumulator spelled out. The inputs are passed as outputs so that they
// come first and keep their numbers at every width. `last` is the number after the accumulators'.
// clang-format off
// NOLINTBEGIN(bugprone-macro-parentheses): the arguments are literals.
#define TURNOUT_EIGHT(i) "+f"(acc[i]), "+f"(acc[i + 1]), "+f"(acc[i + 2]), "+f"(acc[i + 3]), \
    "+f"(acc[i + 4]), "+f"(acc[i + 5]), "+f"(acc[i + 6]), "+f"(acc[i + 7])
#define TURNOUT_NAMES_16 "%5,%6,%7,%8,%9,%10,%11,%12"
#define TURNOUT_NAMES_32 TURNOUT_NAMES_16 ",%13,%14,%15,%16,%17,%18,%19,%20"
#define TURNOUT_NAMES_48 TURNOUT_NAMES_32 ",%21,%22,%23,%24,%25,%26,%27,%28"
#define TURNOUT_NAMES_64 TURNOUT_NAMES_48 ",%29,%30,%31,%32,%33,%34,%35,%36"
#define TURNOUT_NAMES_80 TURNOUT_NAMES_64 ",%37,%38,%39,%40,%41,%42,%43,%44"
#define TURNOUT_NAMES_96 TURNOUT_NAMES_80 ",%45,%46,%47,%48,%49,%50,%51,%52"
#define TURNOUT_NAMES_112 TURNOUT_NAMES_96 ",%53,%54,%55,%56,%57,%58,%59,%60"
#define TURNOUT_NAMES_128 TURNOUT_NAMES_112 ",%61,%62,%63,%64,%65,%66,%67,%68"
#define TURNOUT_NAMES_144 TURNOUT_NAMES_128 ",%69,%70,%71,%72,%73,%74,%75,%76"
#define TURNOUT_NAMES_160 TURNOUT_NAMES_144 ",%77,%78,%79,%80,%81,%82,%83,%84"
#define TURNOUT_NAMES_176 TURNOUT_NAMES_160 ",%85,%86,%87,%88,%89,%90,%91,%92"
#define TURNOUT_NAMES_192 TURNOUT_NAMES_176 ",%93,%94,%95,%96,%97,%98,%99,%100"
#define TURNOUT_NAMES_208 TURNOUT_NAMES_192 ",%101,%102,%103,%104,%105,%106,%107,%108"
#define TURNOUT_NAMES_224 TURNOUT_NAMES_208 ",%109,%110,%111,%112,%113,%114,%115,%116"
#define TURNOUT_NAMES_240 TURNOUT_NAMES_224 ",%117,%118,%119,%120,%121,%122,%123,%124"
#define TURNOUT_NAMES_256 TURNOUT_NAMES_240 ",%125,%126,%127,%128,%129,%130,%131,%132"
#define TURNOUT_SUMS_16 TURNOUT_EIGHT(0)
#define TURNOUT_SUMS_32 TURNOUT_SUMS_16, TURNOUT_EIGHT(8)
#define TURNOUT_SUMS_48 TURNOUT_SUMS_32, TURNOUT_EIGHT(16)
#define TURNOUT_SUMS_64 TURNOUT_SUMS_48, TURNOUT_EIGHT(24)
#define TURNOUT_SUMS_80 TURNOUT_SUMS_64, TURNOUT_EIGHT(32)
#define TURNOUT_SUMS_96 TURNOUT_SUMS_80, TURNOUT_EIGHT(40)
#define TURNOUT_SUMS_112 TURNOUT_SUMS_96, TURNOUT_EIGHT(48)
#define TURNOUT_SUMS_128 TURNOUT_SUMS_112, TURNOUT_EIGHT(56)
#define TURNOUT_SUMS_144 TURNOUT_SUMS_128, TURNOUT_EIGHT(64)
#define TURNOUT_SUMS_160 TURNOUT_SUMS_144, TURNOUT_EIGHT(72)
#define TURNOUT_SUMS_176 TURNOUT_SUMS_160, TURNOUT_EIGHT(80)
#define TURNOUT_SUMS_192 TURNOUT_SUMS_176, TURNOUT_EIGHT(88)
#define TURNOUT_SUMS_208 TURNOUT_SUMS_192, TURNOUT_EIGHT(96)
#define TURNOUT_SUMS_224 TURNOUT_SUMS_208, TURNOUT_EIGHT(104)
#define TURNOUT_SUMS_240 TURNOUT_SUMS_224, TURNOUT_EIGHT(112)
#define TURNOUT_SUMS_256 TURNOUT_SUMS_240, TURNOUT_EIGHT(120)
#define TURNOUT_WGMMA_AS(n, last, types, transposes) \
  asm volatile("{ .reg .pred adds; setp.ne.u32 adds, %" #last ", 0;" \
               " wgmma.mma_async.sync.aligned.m64n" #n types \
               " {" TURNOUT_NAMES_##n "}, {%0, %1, %2, %3}, %4, adds, 1, 1" transposes "; }" \
               : "+r"(a[0]), "+r"(a[1]), "+r"(a[2]), "+r"(a[3]), "+l"(b), TURNOUT_SUMS_##n \
               : "r"(u32{adds}))
#define TURNOUT_WGMMA(n, last) \
  if constexpr (kColumns != n) {} \
  else if constexpr (requires { Types::kWideA; }) { \
    if constexpr (Types::kWideA) TURNOUT_WGMMA_AS(n, last, "k32.f32.e5m2.e4m3", ""); \
    else TURNOUT_WGMMA_AS(n, last, "k32.f32.e4m3.e4m3", ""); \
  } \
  else if constexpr (Types::kIsBFloat16) TURNOUT_WGMMA_AS(n, last, "k16.f32.bf16.bf16", ", 0"); \
  else TURNOUT_WGMMA_AS(n, last, "k16.f32.f16.f16", ", 0");

/// acc[64 x kColumns] += a[64 x K] b[K x kColumns], with `a` in registers. K is 32 bytes, of a
/// 16-bit float type or of Fp8Types. Without `adds`, it overwrites acc.
template <class Types, int kColumns>
__device__ __forceinline__ void wgmma(float* acc, u32 (&a)[4], u64 b, bool adds = true) {
  static_assert(kColumns % 16 == 0 && kColumns <= 256);
  TURNOUT_WGMMA(16, 13) TURNOUT_WGMMA(32, 21) TURNOUT_WGMMA(48, 29) TURNOUT_WGMMA(64, 37)
  TURNOUT_WGMMA(80, 45) TURNOUT_WGMMA(96, 53) TURNOUT_WGMMA(112, 61) TURNOUT_WGMMA(128, 69)
  TURNOUT_WGMMA(144, 77) TURNOUT_WGMMA(160, 85) TURNOUT_WGMMA(176, 93) TURNOUT_WGMMA(192, 101)
  TURNOUT_WGMMA(208, 109) TURNOUT_WGMMA(224, 117) TURNOUT_WGMMA(240, 125) TURNOUT_WGMMA(256, 133)
}
// NOLINTEND(bugprone-macro-parentheses)
// clang-format on

}  // namespace turnout::ptx
