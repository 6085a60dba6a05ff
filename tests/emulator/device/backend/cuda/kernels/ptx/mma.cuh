#pragma once

#include "backend/cuda/kernels/ptx/shared.cuh"

namespace turnout::ptx {

template <bool kTransposed = false>
void load_matrices(u32 (&matrices)[4], u32 row_address) {
  struct Lane {
    const u16* row;
    u32* matrices;
  } own = {reinterpret_cast<const u16*>(shared_bytes(row_address, 16)), matrices};
  emulator::warp_collective(&own, [](void* const* lanes) {
    const auto element = [&](int matrix, int row, int column) -> u32 {
      return static_cast<Lane*>(lanes[matrix * 8 + (kTransposed ? column : row)])
          ->row[kTransposed ? row : column];
    };
    for (int lane = 0; lane < 32; ++lane) {
      for (int i = 0; i < 4; ++i) {
        static_cast<Lane*>(lanes[lane])->matrices[i] =
            element(i, lane / 4, lane % 4 * 2) | element(i, lane / 4, lane % 4 * 2 + 1) << 16;
      }
    }
  });
}

template <class Half>
void mma(float* acc, const u32 (&a)[4], const u32* b) {
  emulator::Product product = {
      Half::kIsBFloat16 ? emulator::Number::BFloat16 : emulator::Number::Float16, 8, acc, a, b, 0};
  emulator::warp_collective(&product, emulator::multiply);
}

}  // namespace turnout::ptx
