#pragma once

#include "format/mixers.hpp"

namespace turnout::kernels {

inline constexpr int kMixThreads = 128;
/// The columns of one thread.
inline constexpr int kMixWidth = 2;

struct MixKernelParams {
  format::MixParams mix;
  int run_tokens = 1;  ///< The tokens of one thread.
};

}  // namespace turnout::kernels
