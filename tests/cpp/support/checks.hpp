// Comparisons with the reference. Each bounds every element, so that no mean can hide a wrong one.
#pragma once

#include <gtest/gtest.h>

#include <functional>
#include <initializer_list>
#include <string_view>

#include "support/reference.hpp"
#include "turnout/error.hpp"
#include "turnout/tensor.hpp"

namespace turnout::test {

/// Within the tolerance of `linear`, which is tighter if `actual` is float32.
::testing::AssertionResult matches_linear(const Tensor& actual, const Expected& expected);

/// Within the tolerance of SwiGLU and the convolutions.
::testing::AssertionResult matches_fused(const Tensor& actual, const Expected& expected);

/// Within the tolerance of the MoE layer, for the same routing.
::testing::AssertionResult matches_moe(const Tensor& actual, const Expected& expected);

/// Within a relative L2 error, for 8-bit activations.
::testing::AssertionResult matches_within(const Tensor& actual, const Expected& expected,
                                          double relative_l2);

/// The same experts in the same order with the same weights, but for near ties.
::testing::AssertionResult matches_routing(const Tensor& ids, const Tensor& weights,
                                           const ExpectedRouting& expected);

/// Exactly these values, in row-major order.
::testing::AssertionResult has_values(const Tensor& actual, const Values& expected);

::testing::AssertionResult same_bits(const Tensor& first, const Tensor& second);

/// Whether `call` throws an Error with this code, whose message contains all of `words`.
::testing::AssertionResult fails_with(ErrorCode code, std::initializer_list<std::string_view> words,
                                      const std::function<void()>& call);

}  // namespace turnout::test
