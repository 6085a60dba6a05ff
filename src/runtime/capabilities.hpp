#pragma once

#include <cstddef>
#include <string>

namespace turnout::cuda {

/// A compute capability, such as {9, 0} for Hopper.
struct Architecture {
  int major = 0;
  int minor = 0;

  /// As in "sm_90".
  [[nodiscard]] constexpr int number() const noexcept { return major * 10 + minor; }
};

inline constexpr Architecture kOldestArchitecture{8, 0};

/// Throws Unavailable for a GPU older than that.
void require_supported(Architecture architecture);

/// What a device can do. A missing feature is false or zero.
struct Capabilities {
  std::string name;
  int major = 0;
  int minor = 0;
  int sm_count = 0;
  int shared_bytes_per_block = 0;  ///< The opt-in limit.
  int shared_bytes_per_sm = 0;
  std::size_t l2_bytes = 0;
  std::size_t policy_window_bytes = 0;  ///< The most for which a launch can set L2's policy.
  std::size_t memory_bytes = 0;
  double memory_bytes_per_second = 0;  ///< From the memory clock and bus width.
  double clock_hertz = 0;
  bool wgmma = false;
  bool tma = false;
  bool clusters = false;
  bool pdl = false;
};

/// Zero without a driver.
[[nodiscard]] int device_count() noexcept;

/// Filled once per device. Throws Unavailable without a driver or such a device.
[[nodiscard]] const Capabilities& capabilities(int device);

}  // namespace turnout::cuda
