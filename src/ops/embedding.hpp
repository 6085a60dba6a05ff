#pragma once

#include <cstddef>

#include "base/integers.hpp"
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

/// The same decoder, for the product with a transposed weight that a gradient needs.
struct DecodeColumns {
  static constexpr auto kName = "decode_columns";
  static constexpr auto kDoc = R"(w[..., start:stop], decoded to the float dtype of `like`.

start is a multiple of 16. The result is in the library and on the stream of `like`.)";
  const Weight& w;
  i64 start;
  i64 stop;

  /// Throws for columns that the weight lacks.
  [[nodiscard]] Dims shape() const;
  std::size_t run(const Tensor& out, const Request& request) const;
};

}  // namespace turnout::ops
