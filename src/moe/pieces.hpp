// A very large batch goes through a layer in pieces, so that the workspace has a bound.
#pragma once

#include <algorithm>
#include <cstddef>
#include <functional>

#include "base/integers.hpp"
#include "ops/invocation.hpp"
#include "ops/operator.hpp"

namespace turnout::ops {

/// The most tokens in a piece. It leaves each expert several full tiles.
[[nodiscard]] constexpr i64 piece_tokens(i64 experts, const Numerics& numerics) {
  // 8-bit rows take memory of their own.
  return std::max<i64>(experts, 128) * (numerics.activation_bits == 8 ? 96 : 128);
}

/// Gives one piece of a tensor that has a row for each token.
using Cut = std::function<Tensor(const Tensor&)>;

/// Calls `run(cut, request)` on pieces of at most `most` of x's tokens, and returns the largest
/// workspace that any needs. `whole` has checked the uncut tensors, and checks that workspace.
std::size_t in_pieces(const Invocation& whole, const Tensor& x, i64 most, const Request& request,
                      const std::function<std::size_t(const Cut&, const Request&)>& run);

}  // namespace turnout::ops
