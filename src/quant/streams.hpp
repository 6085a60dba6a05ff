// Where unsigned codes of any width lie in a tile. Freestanding.
//
// A lane has 32 codes of a chunk, so b bits take b words. The low halves of those words are one
// stream of bits, with the low codes of its 16 registers in order, and the high halves are another.
// One mask so gives a register, and the codes that share a byte's worth of bits need one shift.
//
// Each 32 columns start on a word of their own. At an odd width, their last bytes share the last.
// A lane loads its first words at once, and then the rest, each next to those of the other lanes.
#pragma once

#include "base/integers.hpp"
#include "base/unroll.hpp"

namespace turnout::quant {

/// The columns whose codes fill whole bytes of a stream, at any width.
inline constexpr int kSpanColumns = 32;

/// How many of a lane's words its first load takes.
constexpr int head_words(int bits) { return bits < 4 ? 2 : 4; }

/// A place in the low stream. The high one's is 16 bits above.
struct StreamPlace {
  int word;
  int shift;
  int run;  ///< The bits from here on that follow each other in this word.
};

constexpr StreamPlace stream_place(int bits, int bit) {
  const int span = bit >= 8 * bits ? 1 : 0;
  const int within = bit - span * 8 * bits;
  if (within / 16 == bits / 2) return {bits - 1, span * 8 + within % 8, 8 - within % 8};
  return {span * (bits / 2) + within / 16, within % 16, 16 - within % 16};
}

/// Where in a tile one of a lane's words starts.
constexpr int stream_word_offset(int bits, int lane, int word) {
  const int head = head_words(bits);
  return 4 * (word < head ? lane * head + word : 32 * head + lane * (bits - head) + word - head);
}

/// Eight neighbouring codes of a row, one in each byte. They go to eight different streams: both of
/// each of four lanes.
using Octet = u64;
inline constexpr Octet kEachByte = 0x0101010101010101U;

/// From the low `8 * kBits` bits of `packed`, lowest first.
template <int kBits>
constexpr Octet spread_codes(u64 packed) {
  TURNOUT_UNROLL
  for (int round = 0; round < 3; ++round) {
    const int codes = 4 >> round;
    const u64 places = round == 0 ? 1 : (round == 1 ? 0x100000001U : 0x1000100010001U);
    const u64 mask = ((u64{1} << codes * kBits) - 1) * places;
    packed = (packed & mask) | (packed >> codes * kBits & mask) << codes * 8;
  }
  return packed;
}

/// One lane's word, from two bytes that follow each other in each of the eight streams.
constexpr u32 interleaved_word(Octet first, Octet second, int lane) {
  constexpr u64 kLow = 0x00ff00ff00ff00ffU;
  const u64 low = (first & kLow) | (second & kLow) << 8;
  const u64 high = (first >> 8 & kLow) | (second & ~kLow);
  return static_cast<u32>((low >> 16 * lane & 0xffffU) | high >> 16 * lane << 16);
}

/// Byte `index` of the eight streams of a span, from the octets of a pair of rows.
template <int kBits>
constexpr Octet stream_bytes(const Octet (&rows)[2][4], int index) {
  Octet bytes = 0;
  TURNOUT_UNROLL
  for (int reg = 0; reg < 8; ++reg) {
    const Octet codes = rows[reg % 2][reg / 2];
    const int shift = reg * kBits - 8 * index;
    if (shift >= 0 && shift < 8) {
      bytes |= (shift + kBits > 8 ? codes & kEachByte * (0xffU >> shift) : codes) << shift;
    } else if (shift < 0 && shift > -kBits) {
      bytes |= codes >> -shift & kEachByte * (0xffU >> -shift);
    }
  }
  return bytes;
}

}  // namespace turnout::quant
