#pragma once

#include <cstddef>

#include "ops/operator.hpp"
#include "ops/shapes.hpp"
#include "turnout/weight.hpp"

namespace turnout::ops {

/// An operator, except that its result has a float type of the caller's choice.
struct Embedding {
  static constexpr auto kName = "embedding";
  static constexpr auto kDoc = R"(The rows `ids` of w [N, K], decoded to [..., K] of a float dtype.

ids is int32 or int64, on w's device. An id that is no row raises ValueError on
the CPU. On a GPU, where a check would wait for the stream, its row is NaN.)";
  const Tensor& ids;
  const Weight& w;

  [[nodiscard]] Dims shape() const { return followed_by(ids.shape(), {w.shape()[-1]}); }
  std::size_t run(const Tensor& out, const Request& request) const;
};

}  // namespace turnout::ops
