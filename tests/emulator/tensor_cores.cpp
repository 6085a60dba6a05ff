// mma.sync and one warp's share of wgmma, which lay out their fragments alike.

#include <cmath>

#include "base/float_bits.hpp"
#include "base/unaligned.hpp"
#include "emulator/machine.hpp"
#include "quant/minifloat.hpp"

namespace turnout::emulator {
namespace {

constexpr int kSide = 16;
constexpr int kFragmentTokens = 8;

/// Calls `put(index, value)` for each number in a register.
template <class Put>
void widen(Number type, u32 word, const Put& put) {
  if (type == Number::Float16 || type == Number::BFloat16) {
    for (int i = 0; i < 2; ++i) {
      const auto bits = static_cast<u16>(word >> 16 * i);
      put(i, type == Number::BFloat16 ? bf16_to_float(bits) : fp16_to_float(bits));
    }
    return;
  }
  for (int i = 0; i < 4; ++i) {
    const auto code = static_cast<u8>(word >> 8 * i);
    const float e4m3 = quant::is_e4m3_nan(code) ? NAN : quant::e4m3_to_float(code);
    put(i, type == Number::E4M3 ? e4m3 : fp16_to_float(static_cast<u16>(code << 8)));
  }
}

}  // namespace

void multiply(void* const* products) {
  const auto lane_of = [&](int lane) -> Product& { return *static_cast<Product*>(products[lane]); };
  const Product& first = lane_of(0);
  const bool bytes = first.type == Number::E4M3 || first.type == Number::E5M2;
  const int per_word = bytes ? 4 : 2;
  float a[2 * kSide][kSide];  // [k][row]
  for (int lane = 0; lane < kLanes; ++lane) {
    for (int reg = 0; reg < 4; ++reg) {
      const int row = lane / 4 + reg % 2 * 8;
      const int k = (lane % 4 + reg / 2 * 4) * per_word;
      widen(first.type, lane_of(lane).a[reg], [&](int i, float value) { a[k + i][row] = value; });
    }
  }
  for (int token = 0; token < first.tokens; ++token) {
    float b[2 * kSide];
    for (int word = 0; word < 8; ++word) {
      const u32 bits =
          first.b != nullptr
              ? lane_of(token * 4 + word % 4).b[word / 4]
              : load<u32>(current->shared + swizzled(first.shared_b + token * 128 + word * 4));
      widen(bytes ? Number::E4M3 : first.type, bits,
            [&](int i, float value) { b[word * per_word + i] = value; });
    }
    float sums[kSide] = {};
    for (int k = 0; k < 8 * per_word; ++k) {
#pragma GCC unroll 1
      for (int row = 0; row < kSide; ++row) sums[row] += a[k][row] * b[k];
    }
    for (int row = 0; row < kSide; ++row) {
      const Product& owner = lane_of(row % 8 * 4 + token % kFragmentTokens / 2);
      owner.sums[token / kFragmentTokens * 4 + row / 8 * 2 + token % 2] += sums[row];
    }
  }
}

}  // namespace turnout::emulator
