// Encodes what a message holds in the word that its two ends compare, and decodes it for errors.
#pragma once

#include <algorithm>
#include <limits>
#include <string>

#include "base/fail.hpp"
#include "comm/kernels/message_params.hpp"

namespace turnout::comm {

[[nodiscard]] inline Transfer transfer_of(const Message& message, bool sends) {
  const Tensor& tensor = message.tensor;
  return {static_cast<char*>(tensor.data()),
          static_cast<u64>(tensor.element_count()) << kElementsShift |
              static_cast<u64>(tensor.dtype()) << 1 | (tensor.device().is_cuda() ? 1 : 0),
          message.tag,
          static_cast<short>(message.peer),
          sends,
          static_cast<u8>(size_of(tensor.dtype()))};
}

/// The lowest tags are for gathers and scatters that are made of messages.
inline constexpr int kLowestTag = std::numeric_limits<int>::min();
inline constexpr int kCollectiveTags = 1 << 20;

/// A part of the `nth` such call pairs with no message of the program's, and with no other call's.
[[nodiscard]] inline int collective_tag(bool gathers, u64 nth) {
  return kLowestTag + static_cast<int>((2 * nth + (gathers ? 1 : 0)) % kCollectiveTags);
}

[[nodiscard]] inline std::string tag_text(int tag) {
  if (tag >= kLowestTag + kCollectiveTags) return concat("a message with tag ", tag);
  return concat("a part of a ", tag % 2 != 0 ? "gather" : "scatter", " (number ",
                (tag - kLowestTag) / 2, " of its gathers and scatters)");
}

/// `word` is one of the two values of a failure, and `other` the other.
[[nodiscard]] inline std::string envelope_text(u64 word, u64 other) {
  if ((word & kTagBit) != 0) return tag_text(static_cast<int>(word));
  const auto dtype = static_cast<DType>(
      std::min(word % (1 << kElementsShift) >> 1, static_cast<u64>(DType::Bool)));
  const char* const place = word % 2 == 0 ? " on the CPU" : " on a GPU";
  return concat(word >> kElementsShift, " elements of ", dtype, word % 2 == other % 2 ? "" : place);
}

}  // namespace turnout::comm
