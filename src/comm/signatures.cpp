// From the high bits down: the collective, the dtype, whether the shape is exact or hashed, the
// root and the reduction of collectives that have them, and the shape.
#include "comm/signatures.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <optional>
#include <vector>

#include "base/fail.hpp"
#include "turnout/comm.hpp"

namespace turnout::comm {
namespace {

constexpr int kCollectiveShift = 61;
constexpr int kDTypeShift = 56;
constexpr int kSpelledShift = 55;
constexpr int kRootBits = std::bit_width(unsigned{kMaxRanks - 1});
constexpr int kWidthBits = 5;
constexpr u64 kGolden = 0x9e3779b97f4a7c15;  // Multiplying by it mixes the high bits well.

constexpr u64 low_bits(u64 word, int count) { return word % (u64{1} << count); }

constexpr int root_bits(Collective collective) {
  return collective == Collective::Broadcast || collective == Collective::Reduce ? kRootBits : 0;
}

constexpr int reduction_bits(Collective collective) { return reduces(collective) ? 3 : 0; }

constexpr int shape_bits(Collective collective) {
  return kSpelledShift - root_bits(collective) - reduction_bits(collective);
}

/// A variable-length code: a 1 bit, then for each extent the bits of extent + 1 below its leading
/// 1, and their count.
std::optional<u64> spell(const Dims& shape, int room) {
  u64 word = 1;
  for (const i64 extent : shape) {
    const u64 value = static_cast<u64>(extent) + 1;
    const int width = static_cast<int>(std::bit_width(value)) - 1;
    if (width >= 1 << kWidthBits ||
        static_cast<int>(std::bit_width(word)) + width + kWidthBits > room)
      return std::nullopt;
    word = (word << width | low_bits(value, width)) << kWidthBits | static_cast<u64>(width);
  }
  return word;
}

Dims read_shape(u64 word) {
  std::vector<i64> extents;
  while (word > 1) {
    const auto width = static_cast<int>(low_bits(word, kWidthBits));
    word >>= kWidthBits;
    extents.insert(extents.begin(), static_cast<i64>(u64{1} << width | low_bits(word, width)) - 1);
    word >>= width;
  }
  return Dims(extents);
}

}  // namespace

const char* to_string(Collective collective) {
  constexpr std::array kNames = {"all_reduce", "all_gather", "reduce_scatter", "all_to_all",
                                 "broadcast",  "barrier",    "reduce",         "all_to_all_uneven"};
  return kNames.at(static_cast<std::size_t>(collective) % kNames.size());
}

Signature signature_of(Collective collective, DType dtype, const Dims& shape, int root,
                       Reduction reduction) {
  const int room = shape_bits(collective);
  u64 bits =
      static_cast<u64>(collective) << kCollectiveShift | static_cast<u64>(dtype) << kDTypeShift |
      (static_cast<u64>(root) << reduction_bits(collective) | static_cast<u64>(reduction)) << room;
  if (const std::optional<u64> spelled = spell(shape, room)) {
    bits |= u64{1} << kSpelledShift | *spelled;
  } else {
    u64 hash = 1;
    for (const i64 extent : shape)
      hash = std::rotl((hash ^ static_cast<u64>(extent)) * kGolden, 32);
    bits |= low_bits(hash, room);
  }
  return {collective, reduction, static_cast<int>(dtype), root, bits};
}

Collective collective_in(u64 bits) { return static_cast<Collective>(bits >> kCollectiveShift); }

std::string call_text(u64 bits) {
  const Collective collective = collective_in(bits);
  if (collective == Collective::Barrier) return to_string(collective);
  const int room = shape_bits(collective);
  const auto dtype = static_cast<DType>(
      std::min(low_bits(bits, kCollectiveShift) >> kDTypeShift, static_cast<u64>(DType::Bool)));
  if (collective == Collective::AllToAllUneven) return concat(to_string(collective), " on ", dtype);
  std::string input = concat(dtype, " of a shape whose hash is ", low_bits(bits, room));
  if ((bits >> kSpelledShift & 1) != 0) {
    const Dims shape = read_shape(low_bits(bits, room));
    input = shape.size() == 1 ? concat(shape[0], " elements of ", dtype)
                              : concat(dtype, " of shape ", shape);
  }
  std::string text = concat(to_string(collective), " on ", input);
  if (const u64 reduction = low_bits(bits >> room, reduction_bits(collective)); reduction != 0)
    text += concat(" with ", kReductionNames.at(reduction % kReductionNames.size()));
  if (root_bits(collective) == 0) return text;
  return concat(text, collective == Collective::Reduce ? " to rank " : " from rank ",
                low_bits(bits >> (room + reduction_bits(collective)), kRootBits));
}

}  // namespace turnout::comm
