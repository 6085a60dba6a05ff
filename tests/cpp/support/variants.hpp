// Suites that run once for each weight format, activation type and token count. Each is a test of
// its own, so that shards divide the kernels' compile time among them.
#pragma once

#include <gtest/gtest.h>

#include <cstdint>
#include <ostream>
#include <string>
#include <vector>

#include "support/devices.hpp"
#include "support/random.hpp"

/// Declares a suite whose TEST_Ps run as Cpu/Suite.Name/nvfp4_bfloat16_16 and so on, for the
/// arguments of `variants` that follow its device.
#define TURNOUT_SUITE_OF_VARIANTS(Suite, ...)                                                 \
  class Suite : public ::turnout::test::OnVariant {};                                         \
  INSTANTIATE_TEST_SUITE_P(                                                                   \
      Cpu, Suite,                                                                             \
      ::testing::ValuesIn(::turnout::test::variants(::turnout::Device::cpu(), __VA_ARGS__)),  \
      ::testing::PrintToStringParamName());                                                   \
  INSTANTIATE_TEST_SUITE_P(                                                                   \
      Gpu, Suite,                                                                             \
      ::testing::ValuesIn(::turnout::test::variants(::turnout::Device::cuda(), __VA_ARGS__)), \
      ::testing::PrintToStringParamName())

namespace turnout::test {

struct Variant {
  Device device;
  WeightKind kind;
  DType dtype;
  std::int64_t tokens;
};

std::ostream& operator<<(std::ostream& stream, const Variant& variant);

/// Every combination, less float32 on the GPU.
std::vector<Variant> variants(Device device, const std::vector<WeightKind>& kinds,
                              const std::vector<DType>& dtypes,
                              const std::vector<std::int64_t>& token_counts);

class OnVariant : public ::testing::TestWithParam<Variant> {
 protected:
  void SetUp() override;

  static Device device() { return GetParam().device; }
  static WeightKind kind() { return GetParam().kind; }
  static DType dtype() { return GetParam().dtype; }
  static std::int64_t tokens() { return GetParam().tokens; }
};

}  // namespace turnout::test
