// The compiler maps these vectors to whatever its target has: SSE2, NEON, or plain scalars.
#ifdef __aarch64__
#include <arm_neon.h>
#endif

#include "backend/cpu/vector/kernels.hpp"

namespace turnout::cpu {
namespace {

struct Portable {
  using Floats [[gnu::vector_size(16)]] = float;
  using Words [[gnu::vector_size(16)]] = u32;
  using Ints [[gnu::vector_size(16)]] = int;
  using Shorts [[gnu::vector_size(16)]] = u16;
  using Halves [[gnu::vector_size(8)]] = u16;
  using Bytes [[gnu::vector_size(4)]] = u8;
  using Unpacked = Portable;

  static constexpr int kTileVectors = 4;
  static constexpr int kTileTokens = 2;
  static constexpr bool kKeepsSums = false;
  static constexpr int kFewTokens = 2;
  static constexpr int kPacking = 1;

  static Floats multiply_add(Floats a, Floats b, Floats sums) {
#ifdef __aarch64__
    // Left to itself, the compiler could fuse the two in one loop and not in the other.
    return vfmaq_f32(sums, a, b);
#else
    return a * b + sums;
#endif
  }

  template <int kI, int kJ, int kK, int kL>
  static Floats shuffle(Floats a, Floats b) {
    return Floats{a[kI], a[kJ], b[kK], b[kL]};
  }

  static Floats load_quads(const u8* first, int /*near*/, int /*far*/) {
    return load<Floats, Portable>(first);
  }

  static Floats widen(Halves halves) {
    const Words bits = __builtin_convertvector(halves, Words);
    const auto magnitude = Ints(bits & 0x7fffU);
    const Floats subnormal = __builtin_convertvector(magnitude, Floats) * 0x1p-24F;
    const Ints normal = (magnitude << 13) + (112 << 23) + ((magnitude >= 0x7c00) & 112 << 23);
    return Floats(Words(magnitude < 0x0400 ? Ints(subnormal) : normal) | (bits & 0x8000U) << 16);
  }

  static void e2m1(Words words, int rotation, Floats* values) {
    const Words pairs = rotate_right<Portable>(words, rotation);
    // As bfloat16, with the exponent's bias added. The two subnormal codes are 0 and one half.
    const auto magnitude = Shorts(pairs) & 0x01c0;
    const Shorts unsigned_value =
        magnitude < 0x80 ? magnitude * (0x3f00 / 0x40) : magnitude + 0x3f00;
    const Words both = Words(unsigned_value) | (pairs & 0x80008000U);
    values[0] = Floats(both << 16);
    values[1] = Floats(both & 0xffff0000U);
  }
};

}  // namespace

Kernel portable_kernel(const quant::Encoding& encoding, DType /*activations*/) {
  return kernel_for<Portable>(encoding);
}

}  // namespace turnout::cpu
