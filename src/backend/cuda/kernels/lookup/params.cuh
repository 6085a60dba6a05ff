#pragma once

#include "backend/common/lookup.hpp"

namespace turnout::kernels {

struct LookupParams {
  backend::Lookup lookup;
  int lane_bits;  ///< 2^lane_bits threads share a row.

  [[nodiscard]] i64 threads() const { return round_up(lookup.tokens, 8) << lane_bits; }
};

}  // namespace turnout::kernels
