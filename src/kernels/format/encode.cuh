// Encodes a dense weight whose row scales are already in place. A block takes a chunk at a time,
// and a thread one step of two rows: that is a whole NVFP4 group of each, and whole packed words.
#pragma once

#include "format/nvfp4_bits.hpp"
#include "kernels/format/dense.cuh"

namespace turnout::kernels {

/// One row's stored codes in one step, and the stored scale of their group.
struct StepCodes {
  u32 at[format::kStepColumns];
  u32 scale;
};

__device__ __forceinline__ StepCodes encode_e2m1(const StepValues& values, float global_scale) {
  const u8 scale =
      format::nvfp4_scale(format::float_from_magnitude(values.max_magnitude()), global_scale);
  const float unit = format::e4m3_to_float(scale) * global_scale;
  StepCodes codes{.scale = format::e4m3_to_e5m3(scale)};
  if (unit != 0) {
#pragma unroll
    for (int i = 0; i < format::kStepColumns; ++i)
      codes.at[i] = format::nvfp4_code(values.at[i], unit);
  }
  return codes;
}

__device__ __forceinline__ StepCodes encode_int8(const StepValues& values, float scale) {
  StepCodes codes{};
#pragma unroll
  for (int i = 0; i < format::kStepColumns; ++i) {
    codes.at[i] = format::w8_code(values.at[i], scale == 0 ? 1.0F : scale) + format::kInt8Offset;
  }
  return codes;
}

/// A group's steps are in neighbouring lanes, and a group of 128 goes on in the next chunk.
template <int kChunkScales>
__device__ __forceinline__ float group_maximum(const format::QuantizeParams& params,
                                               const StepValues& values, i64 expert, i64 row,
                                               i64 column) {
  int largest = values.max_magnitude();
  if (kChunkScales == 1 && params.layout.group_size > format::kChunkColumns) {
    largest = load_step(params, expert, row, column ^ format::kChunkColumns).max_magnitude(largest);
  }
#pragma unroll
  for (int distance = 1; distance < format::kChunkSteps / kChunkScales; distance *= 2) {
    largest = max(largest, __shfl_xor_sync(~0U, largest, distance));
  }
  return format::float_from_magnitude(largest);
}

template <format::CodeType kCode, int kChunkScales>
__device__ __forceinline__ StepCodes encode_step(const format::QuantizeParams& params, i64 expert,
                                                 i64 row, i64 column) {
  using format::CodeType;
  const float row_scale =
      *reinterpret_cast<const float*>(params.packed + params.layout.row_scale_offset(expert, row));
  const StepValues values = load_step(params, expert, row, column);
  if constexpr (kCode == CodeType::E2M1) {
    return encode_e2m1(values, row_scale);
  } else if constexpr (kCode == CodeType::Int8 && kChunkScales == 0) {
    return encode_int8(values, row_scale);
  } else if constexpr (kCode == CodeType::Int8) {
    const float scale =
        format::w8_scale(group_maximum<kChunkScales>(params, values, expert, row, column));
    StepCodes codes = encode_int8(values, scale);
    codes.scale = float_to_fp16(format::divide(scale, row_scale));
    return codes;
  } else {
    const float inverse = format::divide(1.0F, row_scale);
    StepCodes codes{};
#pragma unroll
    for (int i = 0; i < format::kStepColumns; ++i) {
      codes.at[i] = kCode == CodeType::Float16
                        ? float_to_fp16(values.at[i])
                        : format::scale_bf16(float_to_bf16(values.at[i]), inverse);
    }
    return codes;
  }
}

/// A byte for each magnitude: `place_e2m1` searches for the last register's bits, so look them up.
constexpr u64 leftover_patterns(u32 sign) {
  u64 patterns = 0;
  for (u32 magnitude = 0; magnitude < 8; ++magnitude) {
    patterns |= u64{format::place_e2m1(sign | magnitude, 3, 0)} << 8 * magnitude;
  }
  return patterns;
}

/// The bits that a code sets in the word that holds byte `offset` of the chunk.
template <format::CodeType kCode>
__device__ __forceinline__ u32 place(u32 code, const format::FragmentSlot& slot, int offset) {
  if constexpr (kCode != format::CodeType::E2M1) {
    return code << offset % 4 * 8;
  } else {
    if (slot.reg != 3) return format::place_e2m1(code, slot.reg, slot.half);
    constexpr u64 kPositive = leftover_patterns(0);
    constexpr u64 kNegative = leftover_patterns(8);
    return (static_cast<u32>((code < 8 ? kPositive : kNegative) >> code % 8 * 8) & 0xffU)
           << 16 * slot.half;
  }
}

/// A step's two rows belong to four lanes of the operand, each of which has one vector of them.
template <format::CodeType kCode>
__device__ __forceinline__ void store_codes(const StepCodes (&codes)[2], u8* chunk, int row,
                                            int column) {
  constexpr format::Encoding kEncoding{kCode};
  constexpr int kWords = kEncoding.code_bits() / 4;
  u32 words[4][kWords] = {};
#pragma unroll
  for (int i = 0; i < 2 * format::kStepColumns; ++i) {
    const format::FragmentSlot slot = format::fragment_slot(i % 2, i / 2);
    const int offset = format::code_offset(kEncoding, slot);
    words[slot.lane][offset % 16 / 4] |= place<kCode>(codes[i % 2].at[i / 2], slot, offset);
  }
#pragma unroll
  for (int lane = 0; lane < 4; ++lane) {
    const u32* word = words[lane];
    u8* vector =
        chunk + format::code_offset(kEncoding, format::fragment_slot(row, column + 2 * lane));
    if constexpr (kWords == 1) *reinterpret_cast<u32*>(vector) = word[0];
    if constexpr (kWords == 2) *reinterpret_cast<uint2*>(vector) = {word[0], word[1]};
    if constexpr (kWords == 4)
      *reinterpret_cast<uint4*>(vector) = {word[0], word[1], word[2], word[3]};
  }
}

template <format::CodeType kCode, format::ScaleType kScale, int kChunkScales>
__device__ __forceinline__ void store_scale(u32 scale, u8* chunk, int row, int column) {
  if constexpr (kChunkScales > 0) {
    constexpr format::Encoding kEncoding{kCode, kScale, kChunkScales};
    constexpr int kColumns = format::kChunkColumns / kChunkScales;
    if (column % kColumns != 0) return;
    u8* address = chunk + kEncoding.scale_offset(row, column / kColumns);
    if constexpr (kEncoding.scale_bytes() == 1) {
      *address = static_cast<u8>(scale);
    } else {
      static_assert(kScale == format::ScaleType::Float16);
      *reinterpret_cast<u16*>(address) = static_cast<u16>(scale);
    }
  }
}

template <format::CodeType kCode, format::ScaleType kScale, int kChunkScales>
__device__ __forceinline__ void encode(const format::QuantizeParams& params) {
  const int row = threadIdx.x / format::kChunkSteps * 2;
  const int column = threadIdx.x % format::kChunkSteps * format::kStepColumns;
  for_each_chunk(params.layout, [&](const ChunkPlace& at) {
    u8* chunk = params.packed + at.offset;
    StepCodes codes[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      codes[i] = encode_step<kCode, kChunkScales>(params, at.expert, at.first_row + row + i,
                                                  at.first_column + column);
      store_scale<kCode, kScale, kChunkScales>(codes[i].scale, chunk, row + i, column);
    }
    store_codes<kCode>(codes, chunk, row, column);
  });
}

}  // namespace turnout::kernels
