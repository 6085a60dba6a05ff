#include "backend/cpu/activations.hpp"

#include <gtest/gtest.h>

#include <cmath>
#include <numbers>

namespace turnout::cpu {
namespace {

/// Within `tolerance` of each value, for both signs, from 1e-30 to 1e30.
void expect_close(float (*actual)(float), double (*exact)(double), double tolerance) {
  for (u32 bits = bits_of(1e-30F); bits < bits_of(1e30F); bits += 10007) {
    for (const float value : {float_from(bits), -float_from(bits)}) {
      const double expected = exact(value);
      ASSERT_NEAR(actual(value), expected, tolerance * std::abs(expected) + 1e-36) << value;
    }
  }
  EXPECT_EQ(actual(0), 0);
  EXPECT_EQ(actual(INFINITY), exact(INFINITY));
  EXPECT_TRUE(std::isnan(actual(NAN)));
  EXPECT_TRUE(std::isnan(actual(-NAN)));
}

TEST(VectorMath, Silu) {
  expect_close([](float x) { return VectorMath::silu(x, 1); },
               [](double x) { return x / (1 + std::exp(-x)); }, 5e-7);
}

TEST(VectorMath, Tanh) {
  expect_close(VectorMath::tanh, [](double x) { return std::tanh(x); }, 5e-7);
}

TEST(VectorMath, Gelu) {
  // Far below zero, rounding the square alone costs 4e-6.
  expect_close(
      VectorMath::gelu, [](double x) { return x / 2 * std::erfc(-x / std::numbers::sqrt2); }, 5e-6);
}

}  // namespace
}  // namespace turnout::cpu
