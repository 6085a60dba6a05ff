// Inputs of collectives that every rank can work out for every other, and their sums.
#pragma once

#include <span>

#include "base/integers.hpp"
#include "turnout/tensor.hpp"

namespace turnout::test {

struct CollectiveValues {
  DType dtype;
  int seed;

  /// Elements `first` to `first + count` of one rank's input.
  void write_input(char* place, int sender, i64 first, i64 count) const;
  /// The same of the sum over all ranks: within each node, and then over the nodes.
  void write_sum(char* place, std::span<const int> nodes, i64 first, i64 count) const;
};

}  // namespace turnout::test
