// Encodes what a message holds in the word that its two ends compare, and decodes it for errors.
#pragma once

#include <algorithm>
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

/// `word` is one of the two values of a failure, and `other` the other.
[[nodiscard]] inline std::string envelope_text(u64 word, u64 other) {
  if ((word & kTagBit) != 0) return concat("a message with tag ", static_cast<int>(word));
  const auto dtype = static_cast<DType>(
      std::min(word % (1 << kElementsShift) >> 1, static_cast<u64>(DType::Bool)));
  const char* const place = word % 2 == 0 ? " on the CPU" : " on a GPU";
  return concat(word >> kElementsShift, " elements of ", dtype, word % 2 == other % 2 ? "" : place);
}

}  // namespace turnout::comm
