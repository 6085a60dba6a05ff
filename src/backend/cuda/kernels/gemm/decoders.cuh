// Weight decoders. One loads a lane's share of a chunk from shared memory, and gives the A
// operand of each step in the activations' type. Accumulators of such weights lack a factor
// `kAccumulatorScale`, and in float16 no quantized weight comes out above `kLargest`.
#pragma once

#include "backend/cuda/kernels/ptx/half.cuh"
#include "backend/cuda/kernels/ptx/shared.cuh"
#include "base/integers.hpp"
#include "quant/layout.hpp"

namespace turnout::kernels {

/// A lane's codes and scales for one tile of one chunk.
template <quant::Encoding kEncoding>
class LaneChunk {
 public:
  static constexpr bool kPacked = true;

  /// Where in a chunk a lane's first code is.
  __device__ static int lane_offset(int tile, int lane) {
    if constexpr (traits_of(kEncoding.element).is_unsigned)
      return tile * kEncoding.tile_code_bytes() + quant::stream_word_offset(kWords, lane, 0);
    return quant::word_offset(kEncoding.element, {tile, lane, 0, 0, 0});
  }

  /// From the shared addresses of this lane's first code, scale and zero point.
  __device__ void load(u32 codes, u32 scales, u32 zeros) {
    if constexpr (kWords % 4 == 0) {
#pragma unroll
      for (int i = 0; i < kWords / 4; ++i) {
        ptx::load_shared<4>(codes_ + 4 * i, codes + i * quant::kVectorBytes);
      }
    } else {
      ptx::load_shared<kHeadWords>(codes_, codes);
    }
    if constexpr (kWords % kHeadWords != 0) {
      // The rest of a lane's words are fewer, and so lie closer to the next lane's.
      const u32 closer = threadIdx.x % 32 * 4 * (2 * kHeadWords - kWords);
      ptx::load_shared<kWords - kHeadWords>(codes_ + kHeadWords, codes - closer + 128 * kHeadWords);
    }
    if constexpr (kScaleWords > 0)
      ptx::load_shared < kScaleWords<4 ? kScaleWords : 4>(scales_, scales);
    if constexpr (kScaleWords > 4) ptx::load_shared<4>(scales_ + 4, scales + 16);
    if constexpr (kEncoding.chunk_zeros() > 0)
      zeros_ = ptx::load_shared_bytes<kEncoding.chunk_zeros()>(zeros);
  }

 protected:
  __device__ u32 code_word(int index) const { return codes_[index]; }
  __device__ u32 scale_word(int index) const { return scales_[index]; }
  __device__ u32 zero_byte(int index) const { return zeros_ >> 8 * index; }

  /// The two rows' E8M0 scales as bfloat16, in which the largest is 2^127.
  __device__ u32 powers_of_two(int group) const {
    return (group == 0 ? scales_[0] << 7 : scales_[0] >> 1) & 0x7f807f80U;
  }
  /// The same as floats, of which the largest is 2^15.
  __device__ float2 small_powers_of_two(int group) const {
    const float2 wide = ptx::BFloat16::unpack(powers_of_two(group));
    return {wide.x * 0x1p-112F, wide.y * 0x1p-112F};
  }

 private:
  static constexpr int kWords = kEncoding.code_bits();
  static constexpr int kHeadWords = quant::head_words(kWords);
  static constexpr int kScaleWords =
      kEncoding.scale == quant::ScaleType::BlockFloat32 ? 1 : kEncoding.row_pair_scale_bytes() / 4;

  u32 codes_[kWords];
  u32 scales_[kScaleWords == 0 ? 1 : kScaleWords];
  u32 zeros_;
};

/// Every product of a code and its scale is exact in both 16-bit types.
template <class Half, quant::Encoding kEncoding>
struct E2M1Decoder : LaneChunk<kEncoding> {
  static constexpr bool kExponents = kEncoding.scale == quant::ScaleType::E8M0;
  static constexpr float kAccumulatorScale = kExponents ? 0x1p6F : 0x1p7F;
  static constexpr float kLargest = kExponents ? 12 : 22.5F;

  __device__ void decode(int step, u32 (&a)[4]) const {
    const u32 scales = kExponents ? powers(step / 2) : step_scales(step);
#pragma unroll
    for (int reg = 0; reg < 4; ++reg) {
      const u32 codes = Half::kIsBFloat16 ? quant::e2m1_pair(this->code_word(step), reg)
                                          : quant::e2m1_fp16_pair(this->code_word(step), reg);
      a[reg] = Half::multiply(codes, ptx::broadcast(scales, reg % 2));
    }
  }

 private:
  /// The two rows' E8M0 scales, times 2^120 in bfloat16 and 2^8 in fp16.
  __device__ u32 powers(int group) const {
    if constexpr (Half::kIsBFloat16) return this->powers_of_two(group);
    const float2 wide = this->small_powers_of_two(group);
    return Half::pack(wide.x, wide.y);
  }

  /// The two rows' E5M3 scales, times 2^119 in bfloat16 and 2^7 in fp16.
  __device__ u32 step_scales(int step) const {
    const u32 bytes = this->scale_word(step / 2);
    if constexpr (Half::kIsBFloat16) {
      return ptx::mask_and_set(step % 2 == 0 ? bytes << 4 : bytes >> 4, 0x0ff00ff0U, 0x70007000U);
    } else {
      return (step % 2 == 0 ? bytes << 7 : bytes >> 1) & 0x7f807f80U;
    }
  }
};

/// Applies a float scale or a power of two. Weights come out small enough for fp16 to hold them.
template <class Half, quant::Encoding kEncoding>
struct FloatScaled : LaneChunk<kEncoding> {
  static constexpr float kAccumulatorScale = kEncoding.scale == quant::ScaleType::E8M0 ? 2 : 0x1p9F;

 protected:
  static constexpr int group_of(int step) {
    return step * kEncoding.chunk_scales / quant::kChunkSteps;
  }

  /// Multiplies by the step's scales, and by `factor`, a power of two.
  __device__ void scale(int step, u32 (&a)[4], float factor = 1) const {
    const float2 stored = wide_scales(group_of(step));
    const float2 wide = {stored.x * factor, stored.y * factor};
    const u32 high = kScale == kNativeScale && factor == 1 ? this->scale_word(group_of(step))
                                                           : Half::pack(wide.x, wide.y);
    // bfloat16 has too few bits for a wider scale, and the error would be the same for a whole
    // group. A second term carries the rest, so that each weight is still rounded only once.
    const float2 rounded = Half::unpack(high);
    const u32 low = Half::pack(wide.x - rounded.x, wide.y - rounded.y);
#pragma unroll
    for (int reg = 0; reg < 4; ++reg) {
      if constexpr (Half::kIsBFloat16 && kScale != kNativeScale &&
                    kScale != quant::ScaleType::E8M0) {
        a[reg] = Half::fma(a[reg], ptx::broadcast(high, reg % 2),
                           Half::multiply(a[reg], ptx::broadcast(low, reg % 2)));
      } else {
        a[reg] = Half::multiply(a[reg], ptx::broadcast(high, reg % 2));
      }
    }
  }

  static constexpr quant::ScaleType kScale = kEncoding.scale;
  static constexpr quant::ScaleType kNativeScale =
      Half::kIsBFloat16 ? quant::ScaleType::BFloat16 : quant::ScaleType::Float16;

  __device__ float2 wide_scales(int group) const {
    if constexpr (kScale == quant::ScaleType::E8M0) {
      return this->small_powers_of_two(group);
    } else if constexpr (kScale == quant::ScaleType::BlockFloat32) {
      return {__uint_as_float(this->scale_word(0)), __uint_as_float(this->scale_word(0))};
    } else if constexpr (kScale == quant::ScaleType::Float32) {
      return {__uint_as_float(this->scale_word(group * 2)),
              __uint_as_float(this->scale_word(group * 2 + 1))};
    } else if constexpr (kScale == quant::ScaleType::Float16) {
      return ptx::Float16::unpack(this->scale_word(group));
    } else {
      return ptx::BFloat16::unpack(this->scale_word(group));
    }
  }
};

inline constexpr u32 kSigns = 0x80008000U;

/// Int8 and Int4. Read as a 16-bit float, a stored code is that many times the smallest subnormal.
template <class Half, quant::Encoding kEncoding>
struct IntegerDecoder : FloatScaled<Half, kEncoding> {
  /// Whether one fma can take off the offset and scale too: it needs an exact offset x scale, and
  /// bfloat16's range.
  static constexpr bool kFused = Half::kIsBFloat16 && kEncoding.chunk_zeros() == 0 &&
                                 kEncoding.scale == quant::ScaleType::BFloat16;
  static constexpr float kAccumulatorScale =
      kFused ? 0x1p21F : FloatScaled<Half, kEncoding>::kAccumulatorScale;
  static constexpr float kLargest = (kEncoding.chunk_zeros() > 0 ? 2 : 1) * 0x1p-10F *
                                    (1 << kEncoding.code_bits()) *
                                    (kEncoding.chunk_scales > 0 ? 65504 : 1);

  __device__ void decode(int step, u32 (&a)[4]) const {
    u32 factors = row_factors(Half::kIsBFloat16 ? (kFused ? 112 : 124) : 15);
    u32 offsets = Half::power_of_two(kEncoding.code_bits() - 1 - (kFused ? 21 : 9)) | kSigns;
    if constexpr (kFused) {
      factors = Half::multiply(factors, this->scale_word(this->group_of(step)));
      offsets = Half::multiply(offsets, this->scale_word(this->group_of(step)));
    } else if constexpr (kEncoding.chunk_zeros() > 0) {
      const u32 byte = this->zero_byte(this->group_of(step)) & 0xffU;
      offsets = Half::multiply(byte * 0x10001U & 0x00f0000fU, factors | kSigns);
    }
#pragma unroll
    for (int reg = 0; reg < 4; ++reg) {
      a[reg] = Half::fma(stored(step, reg), ptx::broadcast(factors, reg % 2),
                         ptx::broadcast(offsets, reg % 2));
    }
    if constexpr (!kFused && kEncoding.chunk_scales > 0) this->scale(step, a);
  }

 private:
  static constexpr bool kNibbles = kEncoding.code_bits() == 4;

  /// The odd row's nibble stays where it is, and counts sixteen times as much.
  static constexpr u32 row_factors(int exponent) {
    return (Half::power_of_two(exponent) & 0xffffU) |
           Half::power_of_two(kNibbles ? exponent - 4 : exponent) << 16;
  }

  __device__ u32 stored(int step, int reg) const {
    if constexpr (kNibbles) {
      return this->code_word(step) >> reg / 2 * 8 & 0x000f000fU << reg % 2 * 4;
    } else {
      const u32 word = this->code_word(step * 2 + reg / 2);
      return reg % 2 == 0 ? word & 0x00ff00ffU : __byte_perm(word, 0, 0x4341);
    }
  }
};

/// Unsigned codes of any width, with a bias or a zero point. They too are read as subnormals, where
/// they lie in the low byte of a half, and their place there goes into the factor.
template <class Half, quant::Encoding kEncoding>
struct UnsignedDecoder : FloatScaled<Half, kEncoding> {
  static constexpr bool kBias = kEncoding.offset == quant::Offset::Bias;
  /// bfloat16 has the range for a scale that also makes up for the codes' being subnormal.
  static constexpr bool kFused = kBias && Half::kIsBFloat16;
  static constexpr float kAccumulatorScale = kFused ? 0x1p21F : 0x1p9F;

  __device__ void decode(int step, u32 (&a)[4]) const {
    const int group = this->group_of(step);
#pragma unroll
    for (int reg = 0; reg < 4; ++reg) {
      const u32 codes = stored(step * 4 + reg);
      const auto own = [reg](u32 rows) { return ptx::broadcast(rows, reg % 2); };
      if constexpr (!kBias) {
        a[reg] = Half::fma(codes, own(row_factors<Half>(reg, kToWhole)), own(offsets(group)));
      } else if constexpr (kTooWide) {
        a[reg] = in_floats(codes, reg, group);
      } else if constexpr (kFused) {
        const u32 scales = Half::multiply(row_factors<Half>(reg, 112), this->scale_word(group));
        a[reg] = Half::fma(codes, own(scales), own(offsets(group)));
      } else {
        a[reg] = Half::fma(Half::multiply(codes, own(row_factors<Half>(reg, kToWhole))),
                           own(halves(group, 1)), own(offsets(group)));
      }
    }
    if constexpr (!kBias) this->scale(step, a);
  }

 private:
  using Base = FloatScaled<Half, kEncoding>;
  static constexpr int kBits = kEncoding.code_bits();
  /// The registers that one shift serves.
  static constexpr int kWindow = 8 / kBits;
  /// The exponent that turns a subnormal into its code x 2^-9.
  static constexpr int kToWhole = Half::kIsBFloat16 ? 124 : 15;
  /// Whether the scales have more bits than `Half`.
  static constexpr bool kTooWide =
      Base::kScale != Base::kNativeScale && Base::kScale != quant::ScaleType::BFloat16;
  /// What a stored offset lacks to be added.
  static constexpr float kOffsetFactor =
      kBias ? 1 / (kAccumulatorScale * quant::offset_unit(Base::kScale, kEncoding.offset)) : 1;

  static constexpr int position(int reg) { return reg % kWindow * kBits; }

  /// For the two rows of the registers `reg` and `reg ^ 1`.
  template <class Type>
  static constexpr u32 row_factors(int reg, int exponent) {
    return (Type::power_of_two(exponent - position(reg & ~1)) & 0xffffU) |
           Type::power_of_two(exponent - position(reg | 1)) << 16;
  }

  __device__ u32 halves(int index, float factor) const {
    if (Base::kScale == Base::kNativeScale && factor == 1) return this->scale_word(index);
    const float2 wide = this->wide_scales(index);
    return Half::pack(wide.x * factor, wide.y * factor);
  }

  __device__ u32 offsets(int group) const {
    return halves(kEncoding.chunk_scales + group, kOffsetFactor);
  }

  /// A bias cancels most of a product, so a second term for the scale would not be enough.
  __device__ u32 in_floats(u32 codes, int reg, int group) const {
    using ptx::BFloat16;
    const auto own = [reg](float2 rows) { return reg % 2 == 0 ? rows.x : rows.y; };
    float scale = own(this->wide_scales(group));
    const float bias = own(this->wide_scales(kEncoding.chunk_scales + group)) * kOffsetFactor;
    if constexpr (kFused) {
      scale *= 0x1p112F / static_cast<float>(1 << position(reg));
    } else {
      codes = BFloat16::multiply(codes, BFloat16::power_of_two(124 - position(reg)));
    }
    const float2 wide = BFloat16::unpack(codes);
    return Half::pack(fmaf(wide.x, scale, bias), fmaf(wide.y, scale, bias));
  }

  /// The codes of one of the chunk's 16 registers, at their `position`.
  __device__ u32 stored(int index) const {
    const int first = index / kWindow * kWindow * kBits;
    const quant::StreamPlace place = quant::stream_place(kBits, first);
    u32 word = this->code_word(place.word);
    if (kBits == 8 && place.shift == 8) return __byte_perm(word, 0, 0x4341);
    int shift = place.shift;
    if (place.run < kWindow * kBits) {
      // In each half, this word's high byte and the stream's next.
      const quant::StreamPlace next = quant::stream_place(kBits, first + place.run);
      word = __byte_perm(word, this->code_word(next.word), next.shift == 0 ? 0x6341 : 0x7351);
      shift -= 8;
    }
    return word >> shift & ((1U << kBits) - 1) * 0x10001U << position(index);
  }
};

/// Moved to a half's sign and lowest exponent bits, a code is its value times 2^-120 in bfloat16
/// and 2^-8 in fp16, subnormals included. The scale makes up for that.
template <class Half, quant::Encoding kEncoding>
struct Fp8Decoder : FloatScaled<Half, kEncoding> {
  static constexpr float kLargest = quant::kMaxE4M3 * 0x1p6F;

  using FloatScaled<Half, kEncoding>::wide_scales;
  /// This lane's four codes of one row.
  __device__ u32 row_codes(int step, int row) const {
    return __byte_perm(this->code_word(step * 2), this->code_word(step * 2 + 1),
                       row == 0 ? 0x6420 : 0x7531);
  }

  __device__ void decode(int step, u32 (&a)[4]) const {
    constexpr int kShift = Half::kIsBFloat16 ? 4 : 7;
#pragma unroll
    for (int reg = 0; reg < 4; ++reg) {
      const u32 word = this->code_word(step * 2 + reg / 2);
      a[reg] = ptx::extend_bytes(word, reg % 2) << kShift & (0x007f007fU << kShift | kSigns);
      if constexpr (kEncoding.chunk_scales == 0) {
        a[reg] = Half::multiply(a[reg], Half::power_of_two(Half::kIsBFloat16 ? 111 : -1));
      }
    }
    if constexpr (kEncoding.chunk_scales > 0)
      this->scale(step, a, Half::kIsBFloat16 ? 0x1p111F : 0.5F);
  }
};

/// A step is loaded only as it is needed. If a whole chunk is loaded straight into wgmma's operand
/// registers, ptxas loads the next chunk over registers that a wgmma in flight has yet to read.
template <class Half, quant::Encoding kEncoding>
struct UnquantizedDecoder : LaneChunk<kEncoding> {
  static constexpr float kAccumulatorScale = 1;

  __device__ void load(u32 codes, u32 /*scales*/, u32 /*zeros*/) { first_ = codes; }

  __device__ void decode(int step, u32 (&a)[4]) const {
    if constexpr (kEncoding.element == quant::Element::Float32) {
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        u32 bits[4];
        ptx::load_shared<4>(bits, first_ + (2 * step + row) * quant::kVectorBytes);
        a[row] = Half::pack(__uint_as_float(bits[0]), __uint_as_float(bits[1]));
        a[row + 2] = Half::pack(__uint_as_float(bits[2]), __uint_as_float(bits[3]));
      }
    } else {
      ptx::load_shared<4>(a, first_ + step * quant::kVectorBytes);
#pragma unroll
      for (u32& pair : a) {
        pair = kEncoding.element == quant::Element::BFloat16
                   ? ptx::convert<Half, ptx::BFloat16>(pair)
                   : ptx::convert<Half, ptx::Float16>(pair);
      }
    }
  }

 private:
  u32 first_;
};

template <class Half, quant::Encoding kEncoding>
__device__ auto decoder_for() {
  constexpr quant::ElementTraits kTraits = traits_of(kEncoding.element);
  if constexpr (!kTraits.is_quantized()) {
    return UnquantizedDecoder<Half, kEncoding>();
  } else if constexpr (kTraits.is_unsigned) {
    return UnsignedDecoder<Half, kEncoding>();
  } else if constexpr (kTraits.is_integer) {
    return IntegerDecoder<Half, kEncoding>();
  } else if constexpr (kEncoding.element == quant::Element::E4M3) {
    return Fp8Decoder<Half, kEncoding>();
  } else {
    return E2M1Decoder<Half, kEncoding>();
  }
}

template <class Half, quant::Encoding kEncoding>
using PackedDecoder = decltype(decoder_for<Half, kEncoding>());

}  // namespace turnout::kernels
