// Memory that shows what an operator left unwritten, or wrote that it should not have.
#pragma once

#include <gtest/gtest.h>

#include <cstddef>
#include <cstdint>

#include "turnout/array.hpp"
#include "turnout/tensor.hpp"

namespace turnout::test {

/// A tensor between guard bytes. Its every byte starts as 0xff: NaN in any float type, and -1 in
/// any signed integer. So do the guards and the gaps that its strides leave, which lets it serve as
/// an input too: a read outside it brings NaN into the result.
class Fenced : public Array {
 public:
  /// Contiguous, and aligned to 256 bytes.
  Fenced(DType dtype, const Dims& shape, Device device = {});
  /// The lowest element is `misalignment` bytes after a multiple of 256.
  Fenced(DType dtype, const Dims& shape, const Dims& strides, Device device,
         std::int64_t misalignment = 0);

  /// Whether every byte outside its elements is as it started.
  [[nodiscard]] ::testing::AssertionResult fence_intact() const;
  /// Whether its elements are as they started, too.
  [[nodiscard]] ::testing::AssertionResult untouched() const;

 private:
  Fenced(const Array& memory, DType dtype, const Dims& shape, const Dims& strides,
         std::int64_t misalignment);

  Array memory_;
};

/// A misaligned, fenced workspace full of garbage.
class Workspace {
 public:
  explicit Workspace(std::size_t bytes, Device device = {});

  [[nodiscard]] Context context(Stream stream = nullptr) const {
    return {stream, memory_.data(), static_cast<std::size_t>(memory_.element_count())};
  }
  [[nodiscard]] ::testing::AssertionResult fence_intact() const { return memory_.fence_intact(); }

 private:
  Fenced memory_;
};

}  // namespace turnout::test
