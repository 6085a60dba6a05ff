#pragma once

#include <gtest/gtest.h>

#include <cstdint>
#include <functional>
#include <vector>

#include "support/buffers.hpp"
#include "support/random.hpp"

namespace turnout::test {

/// One call of a property test. The seed decides its values, where its tensors lie, and on the GPU
/// whether it runs through a graph.
class Trial {
 public:
  Trial(Device device, std::uint64_t seed);

  /// A copy on the device, in a placement of its own.
  Fenced place(const Tensor& values);
  Fenced input(DType dtype, const Dims& shape, double deviation = 1);
  Fenced output(DType dtype, const Dims& shape);
  /// Of any integer type that holds them.
  Fenced integers(const Dims& shape, const Values& values);

  /// Makes the call once and waits for it. Fails if it wrote around any of the tensors above.
  ::testing::AssertionResult run(std::size_t workspace_bytes,
                                 const std::function<void(const Context&)>& call);

  Random random;
  /// Otherwise, every tensor is plain.
  bool scatters;

 private:
  Device device_;
  bool captures_;
  std::vector<Fenced> tensors_;
};

}  // namespace turnout::test
