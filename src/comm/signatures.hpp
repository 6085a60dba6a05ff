// Encodes a collective call in the 64-bit signature that ranks compare, and decodes it for
// messages.
#pragma once

#include <array>
#include <string>

#include "comm/kernels/signature.hpp"
#include "turnout/tensor.hpp"

namespace turnout::comm {

inline constexpr std::array kReductionNames = {"sum", "avg", "product", "min", "max"};

[[nodiscard]] const char* to_string(Collective collective);

[[nodiscard]] constexpr bool reduces(Collective collective) {
  return collective == Collective::AllReduce || collective == Collective::ReduceScatter ||
         collective == Collective::Reduce;
}

/// The signature holds the shape itself where that fits, and otherwise a hash of it.
[[nodiscard]] Signature signature_of(Collective collective, DType dtype, const Dims& shape,
                                     int root = 0, Reduction reduction = Reduction::Sum);

[[nodiscard]] Collective collective_in(u64 bits);
[[nodiscard]] std::string call_text(u64 bits);

}  // namespace turnout::comm
