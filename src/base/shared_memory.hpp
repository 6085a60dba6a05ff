// Freestanding: NVRTC compiles this header too.
#pragma once

namespace turnout {

/// A kernel's shared memory is static up to this size, which is CUDA's limit, and dynamic above.
inline constexpr int kMaxStaticSharedBytes = 48 * 1024;

}  // namespace turnout
