#pragma once

#include "backend/cuda/kernels/ptx/barrier.cuh"

namespace turnout::ptx {

inline constexpr bool kHasTma = TURNOUT_SM90;

inline void copy_async_padded(u32 destination, const void* source, int source_bytes) {
  if (reinterpret_cast<u64>(source) % 16 != 0 || source_bytes < 0 || source_bytes > 16) {
    emulator::fault("cp.async has a misaligned source, or a bad size");
  }
  emulator::start_copy({shared_bytes(destination, 16), source, source_bytes});
}

inline void copy_async(u32 destination, const void* source, bool wanted = true) {
  if (wanted) copy_async_padded(destination, source, 16);
}

inline void copy_async_8(u32 destination, const void* source) {
  if (reinterpret_cast<u64>(source) % 8 != 0) emulator::fault("cp.async has a misaligned source");
  emulator::start_copy({shared_bytes(destination, 8), source, 8, 8});
}

inline void commit_copies() { emulator::commit_copies(); }

template <int kPending>
void wait_for_copies() {
  emulator::finish_groups(kPending);
}

template <class Byte>
Byte* strided(Byte* base, u32 index, u32 stride) {
  return base + u64{index} * stride;
}

inline void finish_copies() { emulator::finish_copies(); }

template <bool>
void copy_bulk(u32 destination, const void* source, u32 bytes, Barrier& barrier) {
  if ((reinterpret_cast<u64>(source) | bytes) % 16 != 0)
    emulator::fault("a TMA copy is misaligned");
  __builtin_memcpy(shared_bytes(destination, 16), source, bytes);
  barrier.receive(bytes);
}

inline void prefetch_line_to_l2(const void*) {}
inline void prefetch(const void*) {}
inline void prefetch_to_l2(const void*, u32) {}
inline void prefetch_tensor_map(const void*) {}

inline void copy_box(u32 destination, const void* opaque, int x, int y, int z, Barrier& barrier) {
  const auto& map = *static_cast<const emulator::TensorMap*>(opaque);
  const u32 pieces = map.box[1] * map.box[2] * 8;
  for (u32 piece = 0; piece < pieces; ++piece) {
    const u64 row = y + piece / 8 % map.box[1];
    const u64 plane = z + piece / 8 / map.box[1];
    u8* place = shared_bytes(emulator::swizzled(destination + piece * 16), 16);
    __builtin_memset(place, 0, 16);
    const u64 column = x + piece % 8 * 8;
    if (column >= map.extents[0] || row >= map.extents[1] || plane >= map.extents[2]) continue;
    __builtin_memcpy(
        place, map.data + row * map.outer_strides[0] + plane * map.outer_strides[1] + column * 2,
        2 * min(u64{8}, map.extents[0] - column));
  }
  barrier.receive(pieces * 16);
}

inline void fence_async_proxy() {}

}  // namespace turnout::ptx
