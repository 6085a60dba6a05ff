// mma.sync and one warp's share of wgmma, which lay out their fragments alike.

#include "base/float_bits.hpp"
#include "base/unaligned.hpp"
#include "emulator/machine.hpp"

namespace turnout::emulator {
namespace {

constexpr int kSide = 16;
constexpr int kFragmentTokens = 8;

void widen(bool bfloat16, u32 pair, float& low, float& high) {
  const auto convert = [bfloat16](u32 bits) {
    return bfloat16 ? bf16_to_float(static_cast<u16>(bits)) : fp16_to_float(static_cast<u16>(bits));
  };
  low = convert(pair);
  high = convert(pair >> 16);
}

}  // namespace

void multiply(void* const* products) {
  const auto lane_of = [&](int lane) -> Product& { return *static_cast<Product*>(products[lane]); };
  const Product& first = lane_of(0);
  float a[kSide][kSide];  // [k][row]
  for (int lane = 0; lane < kLanes; ++lane) {
    for (int reg = 0; reg < 4; ++reg) {
      const int row = lane / 4 + reg % 2 * 8;
      const int k = lane % 4 * 2 + reg / 2 * 8;
      widen(first.bfloat16, lane_of(lane).a[reg], a[k][row], a[k + 1][row]);
    }
  }
  for (int token = 0; token < first.tokens; ++token) {
    float b[kSide];
    for (int k = 0; k < kSide; k += 2) {
      const u32 pair =
          first.b != nullptr
              ? lane_of(token * 4 + k % 8 / 2).b[k / 8]
              : load<u32>(current->shared + swizzled(first.shared_b + token * 128 + k * 2));
      widen(first.bfloat16, pair, b[k], b[k + 1]);
    }
    float sums[kSide] = {};
    for (int k = 0; k < kSide; ++k) {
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
