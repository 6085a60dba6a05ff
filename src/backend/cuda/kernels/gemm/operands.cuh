// Operands: the type that wgmma takes. One says how many steps an instruction covers, makes its A
// fragment from a decoder, and knows what factor the accumulators still lack. It lives for one
// work tile.
#pragma once

#include "backend/cuda/kernels/gemm/decoders.cuh"
#include "backend/cuda/kernels/gemm/panel_map.cuh"
#include "backend/cuda/kernels/gemm/ring.cuh"
#include "backend/cuda/kernels/ptx/fp8.cuh"
#include "backend/cuda/kernels/ptx/half.cuh"
#include "backend/cuda/kernels/ptx/wgmma.cuh"
#include "base/integers.hpp"

namespace turnout::kernels {

/// The activations' own 16-bit type.
template <class Gemm>
struct HalfOperand {
  using Types = typename Gemm::Half;
  static constexpr bool kRescales = false;
  static constexpr float kAccumulatorScale = Gemm::Decoder::kAccumulatorScale;

  __device__ HalfOperand(const GemmParams& /*params*/, const WorkTile& /*work*/,
                         const WarpCoord& /*coord*/) {}

  __device__ void decode(const typename Gemm::Decoder& decoder, int /*panel*/, int step,
                         u32 (&a)[4]) const {
    decoder.decode(step, a);
  }
};

// In the 8-bit operands, a register has the four codes that a lane holds of one row and step:
// columns 2t, 2t + 1, 2t + 8 and 2t + 9. The activations are quantized into the same order.

/// Decodes weights to float16, and then rounds them to E4M3, or takes their top bytes as E5M2.
template <class Decoder, bool kTopBytes, bool kInMainLoop>
class Narrowing {
  /// The power of two that brings the largest decoded weight near the top of E4M3's range. It takes
  /// 4% of a main loop's time, which four more binades at the bottom are not worth.
  static constexpr int kExponent = [] {
    int exponent = 15;
    float largest = Decoder::kLargest * 0x1p15F;
    for (; largest > quant::kMaxE4M3; --exponent) largest /= 2;
    return kInMainLoop && exponent >= 0 && exponent <= 5 ? 0 : exponent;
  }();

 public:
  using Types = ptx::Fp8Types<kTopBytes>;
  static constexpr float kAccumulatorScale =
      Decoder::kAccumulatorScale * (1 << (15 - kExponent)) / (1 << 15);

  __device__ static void decode(const Decoder& decoder, int step, u32 (&a)[4]) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      u32 wide[4];
      decoder.decode(step + half, wide);
      if constexpr (kExponent != 0) {
#pragma unroll
        for (u32& pair : wide)
          pair = ptx::Float16::multiply(pair, ptx::Float16::power_of_two(kExponent));
      }
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        a[2 * half + row] = kTopBytes ? __byte_perm(wide[row], wide[row + 2], 0x7531)
                                      : ptx::to_e4m3(wide[row], wide[row + 2]);
      }
    }
  }
};

template <class Gemm>
class NarrowedOperand {
  /// A 4-bit float times a power of two is exactly the top byte of its float16.
  static constexpr bool kTopBytes =
      Gemm::kEncoding.code_bits() == 4 && Gemm::kEncoding.scale == quant::ScaleType::E8M0;
  using Narrow = Narrowing<typename Gemm::Decoder, kTopBytes, true>;

 public:
  using Types = typename Narrow::Types;
  static constexpr bool kRescales = false;
  static constexpr float kAccumulatorScale = Narrow::kAccumulatorScale;

  __device__ NarrowedOperand(const GemmParams& /*params*/, const WorkTile& /*work*/,
                             const WarpCoord& /*coord*/) {}

  __device__ void decode(const typename Gemm::Decoder& decoder, int /*panel*/, int step,
                         u32 (&a)[4]) const {
    Narrow::decode(decoder, step, a);
  }
};

/// E4M3 weights as they are. Accumulators are kept in units of the current block's scale, and are
/// rescaled at each block's start, so there is no need for a second set of them.
template <class Gemm>
class DirectOperand {
  static constexpr int kPanels = Gemm::kTiling.group_panels;

 public:
  using Types = ptx::Fp8Types<false>;
  static constexpr bool kRescales = Gemm::kEncoding.chunk_scales > 0;
  static constexpr float kAccumulatorScale = 1;

  __device__ DirectOperand(const GemmParams& /*params*/, const WorkTile& /*work*/,
                           const WarpCoord& /*coord*/) {
#pragma unroll
    for (float2& unit : units_) unit = {1, 1};
  }

  __device__ void decode(const typename Gemm::Decoder& decoder, int /*panel*/, int step,
                         u32 (&a)[4]) const {
#pragma unroll
    for (int reg = 0; reg < 4; ++reg) a[reg] = decoder.row_codes(step + reg / 2, reg % 2);
  }

  /// What to multiply a panel's accumulators by, before the block that `decoder` starts.
  __device__ float2 enter_block(const typename Gemm::Decoder& decoder, int panel) {
    // A row's largest scale is near 2^16, so with this floor no accumulator overflows.
    const auto nonzero = [](float scale) { return fabsf(scale) < 0x1p-60F ? 0x1p-60F : scale; };
    const float2 scales = decoder.wide_scales(0);
    const float2 before = units_[panel];
    units_[panel] = {nonzero(scales.x), nonzero(scales.y)};
    return {__fdividef(before.x, units_[panel].x), __fdividef(before.y, units_[panel].y)};
  }
  /// The same after the last block.
  __device__ float2 leave_block(int panel) const { return units_[panel]; }

 private:
  float2 units_[kPanels];
};

}  // namespace turnout::kernels
