#ifdef __x86_64__

#include "backend/cpu/vector/target.hpp"

TURNOUT_BEGIN_TARGET("avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl,avx512vnni,avx512vbmi")

#include "backend/cpu/vector/amx_tiles.hpp"
#include "backend/cpu/vector/avx512.hpp"
#include "backend/cpu/vector/e4m3_rounding.hpp"

namespace turnout::cpu {
namespace {

/// Multiplies unsigned bytes by signed ones.
struct Avx512Vnni : Avx512 {
  static constexpr int kTileVectors = 2;
  static constexpr bool kKeepsSums = true;
  static constexpr int kFewTokens = 4;
  static constexpr int kPacking = 4;
  static constexpr bool takes_bits(int bits) { return bits <= 8; }

  static Ints multiply_add(Floats weights, Floats x, Ints sums) {
    return Ints(_mm512_dpbusd_epi32(__m512i(sums), __m512i(weights), __m512i(x)));
  }

  static Words pick_bytes(Words words, u32 starts) {
    const u64 both = starts | u64{starts + 0x20202020U} << 32;
    return Words(
        _mm512_multishift_epi64_epi8(_mm512_set1_epi64(static_cast<i64>(both)), __m512i(words)));
  }

  static Words look_up_bytes(Words words, const ByteTable& table) {
    return Words(_mm512_permutexvar_epi8(__m512i(words), load<__m512i, Avx512>(&table)));
  }
};

}  // namespace
}  // namespace turnout::cpu

TURNOUT_END_TARGET()

namespace turnout::cpu {

Kernel avx512vnni_byte_kernel(const quant::Encoding& encoding, const Kernel& exact) {
  if (encoding.element == quant::Element::E4M3) return with_e4m3_bytes<Avx512Vnni>(encoding, exact);
  using Tiles = VectorByteTiles<Avx512Vnni, ByteRounding<Avx512Vnni, 128>>;
  return kernel_for<Avx512Vnni, Tiles>(encoding, exact);
}

Kernel amx_byte_kernel(const quant::Encoding& encoding, const Kernel& exact) {
  return kernel_for<Avx512Vnni, AmxByteTiles<Avx512Vnni>>(encoding, exact);
}

}  // namespace turnout::cpu

#endif
