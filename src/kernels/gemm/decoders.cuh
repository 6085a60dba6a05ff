// Weight decoders. One loads a lane's share of a chunk from shared memory, and gives the A
// operand of each step in the activations' type. Sums of such weights lack a factor `kSumScale`.
#pragma once

#include "base/integers.hpp"
#include "format/layout.hpp"
#include "format/nvfp4_bits.hpp"
#include "kernels/ptx/half.cuh"
#include "kernels/ptx/shared.cuh"

namespace turnout::kernels {

/// A lane's codes and scales for one tile of one chunk.
template <format::Encoding kEncoding>
class LaneChunk {
 public:
  static constexpr bool kPacked = true;

  /// Where in a chunk a lane's first code is.
  __device__ static int lane_offset(int tile, int lane) {
    return format::code_offset(kEncoding, {tile, lane, 0, 0, 0});
  }

  /// From the shared addresses of this lane's first code and first scale.
  __device__ void load(u32 codes, u32 scales) {
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      ptx::load_shared<4>(codes_ + 4 * i, codes + i * format::kVectorBytes);
    }
    if constexpr (kScaleWords > 0) ptx::load_shared<kScaleWords>(scales_, scales);
  }

 protected:
  __device__ u32 code_word(int index) const { return codes_[index]; }
  __device__ u32 scale_word(int index) const { return scales_[index]; }

 private:
  static constexpr int kVectors = kEncoding.tile_code_bytes() / format::kVectorBytes;
  static constexpr int kScaleWords = kEncoding.row_pair_scale_bytes() / 4;

  u32 codes_[4 * kVectors];
  u32 scales_[kScaleWords == 0 ? 1 : kScaleWords];
};

/// Every product of a code and its scale is exact in both 16-bit types.
template <class Half, format::Encoding kEncoding>
struct Nvfp4Decoder : LaneChunk<kEncoding> {
  static constexpr float kSumScale = 0x1p7F;

  __device__ void decode(int step, u32 (&a)[4]) const {
    const u32 scales = step_scales(step);
#pragma unroll
    for (int reg = 0; reg < 4; ++reg) {
      u32 codes = format::e2m1_pair(this->code_word(step), reg);
      // Times 9 copies the magnitude three bits up, where fp16 reads it as code x 2^-14.
      if constexpr (!Half::kIsBFloat16) codes = codes * 9 & 0x8e008e00U;
      a[reg] = Half::multiply(codes, ptx::broadcast(scales, reg % 2));
    }
  }

 private:
  /// The two rows' scales, times 2^119 in bfloat16 and 2^7 in fp16.
  __device__ u32 step_scales(int step) const {
    const u32 bytes = this->scale_word(step / 2);
    if constexpr (Half::kIsBFloat16) {
      return ptx::mask_and_set(step % 2 == 0 ? bytes << 4 : bytes >> 4, 0x0ff00ff0U, 0x70007000U);
    } else {
      return (step % 2 == 0 ? bytes << 7 : bytes >> 1) & 0x7f807f80U;
    }
  }
};

template <class Half, format::Encoding kEncoding>
struct Int8Decoder : LaneChunk<kEncoding> {
  static constexpr float kSumScale = 0x1p9F;

  __device__ void decode(int step, u32 (&a)[4]) const {
#pragma unroll
    for (int reg = 0; reg < 4; ++reg) {
      const u32 word = this->code_word(step * 2 + reg / 2);
      const u32 bytes = reg % 2 == 0 ? word & 0x00ff00ffU : __byte_perm(word, 0, 0x4341);
      // A byte alone in a half counts that type's smallest subnormal, so one exact fma takes off
      // the offset of 128 and leaves code x 2^-9.
      a[reg] = Half::fma(bytes, Half::power_of_two(Half::kIsBFloat16 ? 124 : 15),
                         Half::power_of_two(-2) | 0x80008000U);
    }
    if constexpr (kEncoding.chunk_scales > 0) {
      scale(step * kEncoding.chunk_scales / format::kChunkSteps, a);
    }
  }

 private:
  static constexpr format::ScaleType kScale = kEncoding.scale;
  static constexpr format::ScaleType kNativeScale =
      Half::kIsBFloat16 ? format::ScaleType::BFloat16 : format::ScaleType::Float16;

  __device__ float2 wide_scales(int group) const {
    if constexpr (kScale == format::ScaleType::Float32) {
      return {__uint_as_float(this->scale_word(group * 2)),
              __uint_as_float(this->scale_word(group * 2 + 1))};
    } else if constexpr (kScale == format::ScaleType::Float16) {
      return ptx::Float16::unpack(this->scale_word(group));
    } else {
      return ptx::BFloat16::unpack(this->scale_word(group));
    }
  }

  __device__ void scale(int group, u32 (&a)[4]) const {
    const float2 wide = wide_scales(group);
    const u32 high = kScale == kNativeScale ? this->scale_word(group) : Half::pack(wide.x, wide.y);
    // bfloat16 has too few bits for a wider scale, and the error would be the same for a whole
    // group. A second term carries the rest, so that each weight is still rounded only once.
    const float2 rounded = Half::unpack(high);
    const u32 low = Half::pack(wide.x - rounded.x, wide.y - rounded.y);
#pragma unroll
    for (int reg = 0; reg < 4; ++reg) {
      if constexpr (Half::kIsBFloat16 && kScale != kNativeScale) {
        a[reg] = Half::fma(a[reg], ptx::broadcast(high, reg % 2),
                           Half::multiply(a[reg], ptx::broadcast(low, reg % 2)));
      } else {
        a[reg] = Half::multiply(a[reg], ptx::broadcast(high, reg % 2));
      }
    }
  }
};

template <class Half, format::Encoding kEncoding>
struct UnquantizedDecoder : LaneChunk<kEncoding> {
  static constexpr float kSumScale = 1;

  __device__ void decode(int step, u32 (&a)[4]) const {
#pragma unroll
    for (int reg = 0; reg < 4; ++reg) {
      const u32 pair = this->code_word(step * 4 + reg);
      a[reg] = kEncoding.code == format::CodeType::BFloat16
                   ? ptx::convert<Half, ptx::BFloat16>(pair)
                   : ptx::convert<Half, ptx::Float16>(pair);
    }
  }
};

}  // namespace turnout::kernels
