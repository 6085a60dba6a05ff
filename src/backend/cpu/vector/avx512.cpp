#ifdef __x86_64__

#include "backend/cpu/vector/target.hpp"

// Compilers emit the bf16 instructions only where they are asked for by name, in `Avx512Bf16`.
TURNOUT_BEGIN_TARGET("avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl,avx512bf16")

#include "backend/cpu/vector/amx_tiles.hpp"
#include "backend/cpu/vector/avx512.hpp"

namespace turnout::cpu {
namespace {

/// Multiplies twice as many values at once, as bfloat16 with float32 sums.
struct Avx512Bf16 : Avx512 {
  static constexpr int kPacking = 2;
  static constexpr int kFewTokens = 4;

  static Floats multiply_add(Floats a, Floats b, Floats sums) {
    return _mm512_dpbf16_ps(sums, __m512bh(a), __m512bh(b));
  }

  static Floats round_to_pairs(Floats low, Floats high) {
    static constexpr auto kOrder =
        table_of<HalfTable>([](u32 half) { return alternately<0>(static_cast<int>(half), 16); });
    return Floats(_mm512_permutexvar_epi16(load<__m512i, Avx512>(&kOrder),
                                           __m512i(_mm512_cvtne2ps_pbh(high, low))));
  }
};

}  // namespace
}  // namespace turnout::cpu

TURNOUT_END_TARGET()

namespace turnout::cpu {
namespace {

template <class Tiles>
Kernel narrow_or_floats(const quant::Encoding& encoding, DType activations) {
  const Kernel floats = kernel_for<Avx512>(encoding);
  return activations == DType::BFloat16 ? kernel_for<Avx512Bf16, Tiles>(encoding, floats) : floats;
}

}  // namespace

Kernel avx512_kernel(const quant::Encoding& encoding, DType /*activations*/) {
  return kernel_for<Avx512>(encoding);
}

Kernel avx512bf16_kernel(const quant::Encoding& encoding, DType activations) {
  return narrow_or_floats<VectorTiles<Avx512Bf16>>(encoding, activations);
}

Kernel amx_kernel(const quant::Encoding& encoding, DType activations) {
  return narrow_or_floats<AmxBf16Tiles<Avx512Bf16>>(encoding, activations);
}

}  // namespace turnout::cpu

#endif
