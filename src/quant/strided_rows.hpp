// Reads a tensor of any strides and alignment, on the device that holds it. Freestanding.
#pragma once

#include "base/float_bits.hpp"
#include "base/integers.hpp"
#include "base/unroll.hpp"
#include "quant/layout.hpp"

namespace turnout::quant {

/// One row's codes or values in one step.
template <class T>
struct Step {
  T at[kStepColumns];

  /// Replaces each with `change(old, column)`. It is for rare cases: on a GPU the loop stays
  /// rolled, and so behind its branch, and shifting keeps it in registers.
  template <class Change>
  Step& change_each(const Change& change) {
#ifdef __CUDACC__
#pragma unroll 1
    for (int i = 0; i < kStepColumns; ++i) {
      const T first = at[0];
      TURNOUT_UNROLL
      for (int j = 1; j < kStepColumns; ++j) at[j - 1] = at[j];
      at[kStepColumns - 1] = change(first, i);
    }
#else
    for (int i = 0; i < kStepColumns; ++i) at[i] = change(at[i], i);
#endif
    return *this;
  }

  template <class Make>
  static Step one_by_one(const Make& make) {
    return Step().change_each([&](T /*zero*/, int column) { return make(column); });
  }
};

#ifdef __CUDACC__
template <int kBytes>
struct alignas(kBytes < 16 ? kBytes : 16) Piece {
  u32 words[kBytes / 4];
};

// On a GPU, the `address` of these is aligned to `kBytes` or to 16.
template <int kBytes>
void load_piece(void* local, const void* address) {
  const Piece<kBytes> piece = *static_cast<const Piece<kBytes>*>(address);
  memcpy(local, &piece, kBytes);
}

template <int kBytes>
void store_piece(void* address, const void* local) {
  Piece<kBytes> piece;
  memcpy(&piece, local, kBytes);
  *static_cast<Piece<kBytes>*>(address) = piece;
}
#else
template <int kBytes>
void load_piece(void* local, const void* address) {
  __builtin_memcpy(local, address, kBytes);
}

template <int kBytes>
void store_piece(void* address, const void* local) {
  __builtin_memcpy(address, local, kBytes);
}
#endif

inline u32 load_word(const u8* address) {
  u32 word = 0;
  load_piece<4>(&word, address);
  return word;
}

/// Little-endian, at any address.
inline u32 load_bytes(const u8* address, int bytes) {
  u32 bits = address[0];
  if (bytes > 1) bits |= u32{address[1]} << 8;
  if (bytes > 2) bits |= u32{address[2]} << 16 | u32{address[3]} << 24;
  return bits;
}

/// The float from which rounding to 16 bits gives what rounding `value` itself would: an inexact
/// result is the odd one of its two neighbours, which can never look like a tie.
inline float round_to_odd(double value) {
  const auto nearest = static_cast<float>(value);
  if (nearest == value) return nearest;
  const bool overshoots = value < 0 ? nearest < value : nearest > value;
  return float_from((bits_of(nearest) - (overshoots ? 1U : 0U)) | 1U);
}

enum class NumberType : u8 {
  BFloat16,
  Float16,
  Float32,
  Float64,
  Float64RoundedToOdd,  ///< For values that are rounded again, to 16 bits.
  E4M3,
  E8M0,
  Int8,
  UInt8,
  Words,  ///< Of 32 bits, which hold a row's unsigned codes as one stream, lowest bits first.
};

struct StridedRow {
  const u8* data = nullptr;
  i64 stride = 0;  ///< In bytes.
  i64 width = 0;
  NumberType type = NumberType::Float32;
  bool in_pieces = false;    ///< Whether it has no gaps, and `load_piece` can read it.
  bool whole_steps = false;  ///< Whether it is known to end with a step.

  [[nodiscard]] float number(i64 column) const {
    const u8* const at = data + column * stride;
    constexpr u32 kNan = 0x7fc00000;
    switch (type) {
      case NumberType::BFloat16:
        return bf16_to_float(static_cast<u16>(load_bytes(at, 2)));
      case NumberType::Float16:
        return fp16_to_float(static_cast<u16>(load_bytes(at, 2)));
      case NumberType::Float32:
        return float_from(in_pieces ? load_word(at) : load_bytes(at, 4));
      case NumberType::E4M3:
        return is_e4m3_nan(*at) ? float_from(kNan) : e4m3_to_float(*at);
      case NumberType::E8M0:
        return *at == 0xff ? float_from(kNan) : e8m0_to_float(*at);
      case NumberType::Int8:
        return static_cast<signed char>(*at);
      case NumberType::UInt8:
        return *at;
      default:
        const double wide = double_from(u64{load_bytes(at + 4, 4)} << 32 | load_bytes(at, 4));
        return type == NumberType::Float64 ? static_cast<float>(wide) : round_to_odd(wide);
    }
  }

  /// The bits of the elements from `column` on, which are zero beyond the row. Those of 4 bits lie
  /// two to a byte, the low one first.
  template <int kBits>
  [[nodiscard]] Step<u32> bits(i64 column) const {
    const i64 columns = kBits == 4 ? 2 * width : width;
    if (!has_piece(column, columns)) {
      return Step<u32>::one_by_one([&](int i) {
        if (column + i >= columns) return 0U;
        if constexpr (kBits == 4) return data[(column + i) / 2 * stride] >> i % 2 * 4 & 0xfU;
        return load_bytes(data + (column + i) * stride, kBits / 8);
      });
    }
#ifndef __CUDACC__
    if constexpr (kBits == 8) return elements<u8>(column);
    if constexpr (kBits == 16) return elements<u16>(column);
#endif
    Step<u32> step;
    u32 words[kBits / 2];
    load_piece<sizeof words>(words, data + column / 8 * kBits);
    TURNOUT_UNROLL
    for (int i = 0; i < kStepColumns; ++i) {
      step.at[i] = words[i * kBits / 32] >> i * kBits % 32 & ~0U >> (32 - kBits);
    }
    return step;
  }

  /// The unsigned codes of the span at `column`, which is within the row.
  template <int kBits>
  void octets(i64 column, Octet (&out)[4]) const {
    if (type != NumberType::Words) {
      if (in_pieces) return load_piece<sizeof out>(out, data + column);
      TURNOUT_UNROLL
      for (int i = 0; i < 4; ++i) {
        out[i] = 0;
        for (int at = 0; at < 8; ++at)
          out[i] |= u64{data[(column + 8 * i + at) * stride]} << 8 * at;
      }
      return;
    }
    u32 words[kBits + 1] = {};
    TURNOUT_UNROLL
    for (int i = 0; i < kBits; ++i) {
      const u8* const at = data + (column / kSpanColumns * kBits + i) * stride;
      words[i] = in_pieces ? load_word(at) : load_bytes(at, 4);
    }
    TURNOUT_UNROLL
    for (int i = 0; i < 4; ++i) {
      const int first = i * kBits / 4;
      const u64 both = words[first] | u64{words[first + 1]} << 32;
      out[i] = spread_codes<kBits>(both >> i * kBits % 4 * 8);
    }
  }

  /// `bits` as floats.
  [[nodiscard]] Step<float> numbers(i64 column) const {
    if (has_piece(column, width)) {
      if (type == NumberType::BFloat16) return widened<Element::BFloat16>(column);
      if (type == NumberType::Float16) return widened<Element::Float16>(column);
      if (type == NumberType::Float32) return widened<Element::Float32>(column);
    }
    return Step<float>::one_by_one(
        [&](int i) { return column + i < width ? number(column + i) : 0.0F; });
  }

  /// Whether a whole step from `column` can be read at once, if the row has that many `columns`.
  [[nodiscard]] bool has_piece(i64 column, i64 columns) const {
    return in_pieces && (whole_steps || column + kStepColumns <= columns);
  }

 private:
  /// `bits` in a form that a CPU's compiler vectorizes.
  template <class Narrow>
  [[nodiscard]] Step<u32> elements(i64 column) const {
    Narrow narrow[kStepColumns];
    load_piece<sizeof narrow>(narrow, data + column * i64{sizeof(Narrow)});
    Step<u32> step;
    TURNOUT_UNROLL_ON_GPU
    for (int i = 0; i < kStepColumns; ++i) step.at[i] = narrow[i];
    return step;
  }

  template <Element kElement>
  [[nodiscard]] Step<float> widened(i64 column) const {
    const Step<u32> codes = bits<traits_of(kElement).bits>(column);
    Step<float> step;
    TURNOUT_UNROLL_ON_GPU
    for (int i = 0; i < kStepColumns; ++i) step.at[i] = value_of<kElement>(codes.at[i]);
    return step;
  }
};

/// A matrix, or a stack of them.
struct StridedRows {
  StridedRow first;
  i64 rows = 0;  ///< Of one matrix.
  i64 row_stride = 0;
  i64 matrix_stride = 0;

  [[nodiscard]] StridedRow row(i64 matrix, i64 index) const {
    StridedRow result = first;
    if (result.data != nullptr) result.data += matrix * matrix_stride + index * row_stride;
    return result;
  }
};

}  // namespace turnout::quant
