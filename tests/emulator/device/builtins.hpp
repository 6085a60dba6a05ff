// What CUDA has built in, for a kernel that the host's compiler builds.
#pragma once

#include "emulator/machine.hpp"

#define __CUDA_ARCH__ 900
#define __device__
#define __global__
#define __grid_constant__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define threadIdx (turnout::emulator::current->thread)
#define blockIdx (turnout::emulator::current->block)
#define blockDim (turnout::emulator::current->block_threads)
#define gridDim (turnout::emulator::current->blocks)

// clang-format off
template <class T> struct alignas(2 * sizeof(T)) Two { T x, y; };
template <class T> struct alignas(4 * sizeof(T)) Four { T x, y, z, w; };
using float2 = Two<float>;
using uint2 = Two<unsigned>;
using ushort2 = Two<unsigned short>;
using float4 = Four<float>;
using int4 = Four<int>;
using uint4 = Four<unsigned>;

template <class A, class B> auto min(A a, B b) -> decltype(a + b) { return b < a ? b : a; }
template <class A, class B> auto max(A a, B b) -> decltype(a + b) { return a < b ? b : a; }
template <class T> T __ldcg(const T* place) { return *place; }
template <class T> T __ldcs(const T* place) { return *place; }
template <class T> T __ldg(const T* place) { return *place; }
template <class T> T atomicAdd(T* place, T value) { return (*place += value) - value; }
template <class T> T atomicOr(T* place, T bits) { T old = *place; *place |= bits; return old; }
template <class T> T atomicExch(T* place, T value) { T old = *place; *place = value; return old; }
// clang-format on

inline unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }
inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline float expf(float value) { return __builtin_expf(value); }
inline float __fdividef(float a, float b) { return a / b; }
inline float fmaf(float a, float b, float c) { return __builtin_fmaf(a, b, c); }

inline float fabsf(float value) { return __builtin_fabsf(value); }
inline float __fdiv_rn(float a, float b) { return a / b; }

inline unsigned __vmaxu2(unsigned a, unsigned b) {
  return max(a >> 16, b >> 16) << 16 | max(a & 0xffffU, b & 0xffffU);
}
inline int __popc(unsigned bits) { return __builtin_popcount(bits); }

inline unsigned __byte_perm(unsigned a, unsigned b, unsigned selector) {
  const turnout::u64 bytes = turnout::u64{b} << 32 | a;
  unsigned result = 0;
  for (int i = 0; i < 4; ++i) result |= (bytes >> (selector >> 4 * i & 7) * 8 & 0xff) << 8 * i;
  return result;
}

inline void __threadfence() {}
inline void __syncthreads() { turnout::emulator::sync_block(); }
inline void __syncwarp() {
  turnout::emulator::warp_collective(nullptr, [](void* const*) {});
}

/// Gives each lane `pick(values, argument, lane)`, from the whole warp's values.
template <class T, class Pick>
T across_warp(T value, int argument, Pick) {
  struct Lane {
    T value;
    int argument;
  } own = {value, argument};
  turnout::emulator::warp_collective(&own, [](void* const* lanes) {
    T values[32];
    for (int i = 0; i < 32; ++i) values[i] = static_cast<Lane*>(lanes[i])->value;
    for (int i = 0; i < 32; ++i) {
      Lane& lane = *static_cast<Lane*>(lanes[i]);
      lane.value = Pick()(values, lane.argument, i);
    }
  });
  return own.value;
}

template <class T>
T __shfl_sync(unsigned, T value, int source) {
  return across_warp(value, source, [](const T* all, int from, int) { return all[from % 32]; });
}

template <class T>
T __shfl_up_sync(unsigned, T value, int distance) {
  return across_warp(value, distance, [](const T* all, int by, int lane) {
    return all[lane < by ? lane : lane - by];
  });
}

template <class T>
T __shfl_xor_sync(unsigned, T value, int mask) {
  return across_warp(value, mask, [](const T* all, int by, int lane) { return all[lane ^ by]; });
}

inline unsigned __ballot_sync(unsigned, bool vote) {
  return across_warp(unsigned{vote}, 0, [](const unsigned* all, int, int) {
    unsigned bits = 0;
    for (int i = 0; i < 32; ++i) bits |= all[i] << i;
    return bits;
  });
}

template <class T>
T __reduce_max_sync(unsigned, T value) {
  return across_warp(value, 0, [](const T* all, int, int) {
    T largest = all[0];
    for (int i = 1; i < 32; ++i) largest = max(largest, all[i]);
    return largest;
  });
}

inline unsigned __reduce_add_sync(unsigned, unsigned value) {
  return across_warp(value, 0, [](const unsigned* all, int, int) {
    unsigned sum = 0;
    for (int i = 0; i < 32; ++i) sum += all[i];
    return sum;
  });
}

template <class T>
T __reduce_min_sync(unsigned mask, T value) {
  return ~__reduce_max_sync(mask, ~value);
}

struct ExportedKernel {
  void (*run)(const void* params);
  turnout::u64 params_bytes;
};

template <class Params>
Params params_of(void (*kernel)(Params));

#define TURNOUT_EXPORT_KERNEL(name)                                                             \
  extern "C" const ExportedKernel turnout_exported_kernel = {                                   \
      [](const void* params) { name(*static_cast<const decltype(params_of(name))*>(params)); }, \
      sizeof(params_of(name))};
