// Memory that shows what an operator left unwritten, or wrote that it should not have.
#pragma once

#include <gtest/gtest.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <string>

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

  /// Makes every byte 0xff again.
  void reset() const;

  /// Whether every byte outside its elements is as it started.
  [[nodiscard]] ::testing::AssertionResult fence_intact() const;
  /// Whether its elements are as they started, too.
  [[nodiscard]] ::testing::AssertionResult untouched() const;

 private:
  Fenced(const Array& memory, DType dtype, const Dims& shape, const Dims& strides,
         std::int64_t misalignment);

  Array memory_;
};

/// Ways for a tensor to lie in memory.
enum class Placement : std::uint8_t {
  Plain,
  PaddedRows,     ///< Rows are aligned to 16 bytes, with a gap between them.
  OddRowStride,   ///< Rows are an odd number of elements apart.
  ElementOffset,  ///< Aligned to its elements only.
  ByteOffset,     ///< Not even to those.
  ColumnMajor,
  EveryOther,  ///< A gap follows each element.
  Reversed,    ///< Every stride is negative.
};

inline constexpr std::array kPlacements{Placement::Plain,        Placement::PaddedRows,
                                        Placement::OddRowStride, Placement::ElementOffset,
                                        Placement::ByteOffset,   Placement::ColumnMajor,
                                        Placement::EveryOther,   Placement::Reversed};

std::string name_of(Placement placement);

Fenced fenced(DType dtype, const Dims& shape, Device device, Placement placement);
Fenced fenced_copy(const Tensor& values, Device device, Placement placement = Placement::Plain);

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
