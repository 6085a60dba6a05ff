#include "moe/pieces.hpp"

#include "ops/shapes.hpp"

namespace turnout::ops {
namespace {

Tensor narrowed(const Tensor& tensor, int axis, i64 first, i64 count) {
  Dims shape = tensor.shape();
  shape[axis] = count;
  const i64 offset = first * tensor.strides()[axis] * static_cast<i64>(size_of(tensor.dtype()));
  return {static_cast<std::byte*>(tensor.data()) + offset, tensor.dtype(), shape, tensor.strides(),
          tensor.device()};
}

/// Cuts `axis` into even parts, and the axes after it too if one index of it is too much.
void for_each_cut(const Dims& tokens, int axis, i64 most, const Cut& outer,
                  const std::function<void(const Cut&)>& visit) {
  i64 inside = 1;
  for (int later = axis + 1; later < tokens.size(); ++later) inside *= tokens[later];
  const i64 extent = tokens[axis];
  const i64 step = ceil_div(extent, ceil_div(extent, std::max<i64>(most / inside, 1)));
  for (i64 first = 0; first < extent; first += step) {
    const Cut cut = [&](const Tensor& tensor) {
      return narrowed(outer(tensor), axis, first, std::min(step, extent - first));
    };
    if (inside > most) {
      for_each_cut(tokens, axis + 1, most, cut, visit);
    } else {
      visit(cut);
    }
  }
}

}  // namespace

std::size_t in_pieces(const Invocation& whole, const Tensor& x, i64 most, const Request& request,
                      const std::function<std::size_t(const Cut&, const Request&)>& run) {
  const auto each = [&](const std::function<void(const Cut&)>& visit) {
    for_each_cut(without_last(x.shape(), 1), 0, most, std::identity(), visit);
  };
  std::size_t needed = 0;
  each([&](const Cut& cut) { needed = std::max(needed, run(cut, {request.context, false})); });
  if (!request.computes) return needed;
  whole.check_workspace(request.context, needed);
  each([&](const Cut& cut) { run(cut, request); });
  return needed;
}

}  // namespace turnout::ops
