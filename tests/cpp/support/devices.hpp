#pragma once

#include <gtest/gtest.h>

#include <optional>
#include <ostream>
#include <string>

#include "turnout/tensor.hpp"

/// Leaves the test if there is no GPU: skipped, or failed under TURNOUT_REQUIRE_GPU=1.
#define TURNOUT_SKIP_WITHOUT_GPU()                            \
  do {                                                        \
    if (const auto& reason = ::turnout::test::why_no_gpu()) { \
      if (::turnout::test::gpu_required()) FAIL() << *reason; \
      GTEST_SKIP() << *reason;                                \
    }                                                         \
  } while (false)

/// Declares a suite whose TEST_Ps run twice, as Cpu/Suite.Name/0 and Gpu/Suite.Name/0.
// NOLINTBEGIN(bugprone-macro-parentheses): it declares a class.
#define TURNOUT_SUITE_ON_BOTH_DEVICES(Suite)                                         \
  class Suite : public ::turnout::test::OnDevice {};                                 \
  INSTANTIATE_TEST_SUITE_P(Cpu, Suite, ::testing::Values(::turnout::Device::cpu())); \
  INSTANTIATE_TEST_SUITE_P(Gpu, Suite, ::testing::Values(::turnout::Device::cuda()))
// NOLINTEND(bugprone-macro-parentheses)

namespace turnout {

inline std::ostream& operator<<(std::ostream& stream, Device device) {
  return stream << to_string(device);
}

namespace test {

/// Empty if cuda:0 can be used.
const std::optional<std::string>& why_no_gpu();
bool gpu_required();

class OnDevice : public ::testing::TestWithParam<Device> {
 protected:
  void SetUp() override {
    if (device().is_cuda()) TURNOUT_SKIP_WITHOUT_GPU();
  }

  static Device device() { return GetParam(); }
};

}  // namespace test
}  // namespace turnout
