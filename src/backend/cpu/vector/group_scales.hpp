// Reads a chunk's scales and offsets as floats.
#pragma once

#include "backend/cpu/vector/lanes.hpp"
#include "backend/cpu/vector/target.hpp"

namespace turnout::cpu {

/// The loops cut a chunk into this many groups. A wider group's scale is repeated.
constexpr int loop_groups(quant::ScaleType type) { return type == quant::ScaleType::E4M3 ? 4 : 2; }

/// A weight is code x scale + bias. Only an encoding with offsets has biases.
template <class Isa>
struct GroupScales {
  PanelVectors<Isa> scales;
  PanelVectors<Isa> biases;
};

/// `scales` is where a chunk's codes end.
template <class Isa>
using ScaleReader = void (*)(const u8* scales, GroupScales<Isa>* groups);

/// The E8M0 or E4M3 scale in one byte of each word.
template <class Isa, quant::ScaleType kType>
[[gnu::always_inline]] inline auto byte_scales(typename Isa::Words words, int byte) {
  // In a float's place, a byte is its scale x 2^120 or 2^-105.
  constexpr bool kExponents = kType == quant::ScaleType::E8M0;
  constexpr int kPlace = kExponents ? 23 : 20;
  const int shift = kPlace - 8 * byte;
  return typename Isa::Floats((shift < 0 ? words >> -shift : words << shift) & 0xffU << kPlace) *
         (kExponents ? 0x1p-120F : 0x1p105F);
}

/// For a slice's even and odd rows, the scale number `index`. Float offsets follow the scales.
template <class Isa, quant::Encoding kEncoding>
[[gnu::always_inline]] inline void read_scale(const u8* first, int slice, int index,
                                              typename Isa::Floats* rows) {
  using Floats = typename Isa::Floats;
  using quant::ScaleType;
  constexpr int kWords = kEncoding.row_pair_scale_bytes() / 4;
  const u8* stored = first + slice * kWords * sizeof(Floats);
  if constexpr (kEncoding.scale == ScaleType::None) {
    rows[0] = rows[1] = Floats{} + 1;
  } else if constexpr (kEncoding.scale == ScaleType::BlockFloat32) {
    rows[0] = rows[1] = broadcast<Isa>(stored);
  } else if constexpr (kEncoding.scale == ScaleType::Float32) {
    rows[0] = Floats(load_field<Isa, kWords>(stored, 2 * index));
    rows[1] = Floats(load_field<Isa, kWords>(stored, 2 * index + 1));
  } else if constexpr (kEncoding.scale_bytes() == 2) {
    widen_pairs<Isa, kEncoding.scale == ScaleType::Float16>(load_field<Isa, kWords>(stored, index),
                                                            rows);
  } else {
    const auto bytes = load_field<Isa, kWords>(stored, index / 2);
    rows[0] = byte_scales<Isa, kEncoding.scale>(bytes, index % 2);
    rows[1] = byte_scales<Isa, kEncoding.scale>(bytes, index % 2 + 2);
  }
}

/// The same for the zero points of signed codes, which are nibbles.
template <class Isa, quant::Encoding kEncoding>
[[gnu::always_inline]] inline void read_zero_point(const u8* first, int slice, int index,
                                                   typename Isa::Floats* rows) {
  constexpr int kZeros = kEncoding.chunk_zeros();
  constexpr int kStart = kEncoding.zero_offset(0, 0) - kEncoding.chunk_code_bytes();
  using Stored = std::conditional_t<kZeros == 1, typename Isa::Bytes, typename Isa::Halves>;
  const auto nibbles = __builtin_convertvector(
      load<Stored, Isa>(first + kStart + slice * sizeof(Stored)), typename Isa::Ints);
  TURNOUT_UNROLL
  for (int row = 0; row < 2; ++row) {
    rows[row] =
        __builtin_convertvector((nibbles >> (8 * index + 4 * row) & 15) - 8, typename Isa::Floats);
  }
}

template <class Isa, quant::Encoding kEncoding>
void read_scales(const u8* __restrict first, GroupScales<Isa>* __restrict groups) {
  constexpr int kGroups = loop_groups(kEncoding.scale);
  TURNOUT_KEEP_ROLLED
  for (int slice = 0; slice < kSlices<Isa>; ++slice) {
    TURNOUT_UNROLL
    for (int group = 0; group < kGroups; ++group) {
      const int index = group * kEncoding.chunk_groups() / kGroups;
      auto* scales = groups[group].scales + 2 * slice;
      read_scale<Isa, kEncoding>(first, slice, index, scales);
      if constexpr (kEncoding.offset != quant::Offset::None) {
        auto* biases = groups[group].biases + 2 * slice;
        float unit = 1;
        if constexpr (kEncoding.has_float_offsets()) {
          read_scale<Isa, kEncoding>(first, slice, kEncoding.chunk_scales + index, biases);
          unit = 1 / quant::offset_unit(kEncoding.scale, kEncoding.offset);
        } else {
          read_zero_point<Isa, kEncoding>(first, slice, index, biases);
        }
        TURNOUT_UNROLL
        for (int row = 0; row < 2; ++row) {
          biases[row] *= unit;
          if (kEncoding.offset == quant::Offset::ZeroPoint) biases[row] *= -scales[row];
        }
      }
    }
  }
}

/// An encoding that stores its scales alike, so that the elements share their readers.
consteval quant::Encoding with_plain_element(quant::Encoding encoding) {
  encoding.element = encoding.has_float_offsets() ? quant::Element::UInt4 : quant::Element::Int4;
  return encoding;
}

}  // namespace turnout::cpu
