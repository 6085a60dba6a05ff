// Batched products whose operands are chosen by indices, with MLX's meaning. An index out of range
// is an error on the CPU. On the GPU, that output is zero.
#pragma once

#include <cstddef>
#include <optional>

#include "turnout/tensor.hpp"
#include "turnout/weight.hpp"

namespace turnout {

/// Integers that address an operand's flattened batch axes. A missing one counts through its
/// operand's batch, in that shape. The two broadcast to a shape S.
struct GatherIndices {
  std::optional<Tensor> lhs = std::nullopt;
  std::optional<Tensor> rhs = std::nullopt;
};

/// out[s] = a[lhs[s]] b[rhs[s]], from a [...,M,K] and b [...,K,N] to S + [M,N]. An operand with one
/// axis is promoted to a matrix, and that axis is left out of the result. All three are bfloat16,
/// float16 or float32.
void gather_mm(const Tensor& a, const Tensor& b, const GatherIndices& indices, const Tensor& out,
               const Context& context);

/// The same with the transposes of a weight [E,N,K] or [N,K], and the types that `linear` takes.
void gather_qmm(const Tensor& x, const Weight& weight, const GatherIndices& indices,
                const Tensor& out, const Context& context);

/// out[s] = a[:, lo:hi] b[lo:hi, :] for each pair (lo, hi) of the integers `segments` [...,2], from
/// a [M,K] and b [K,N] to [...,M,N]. A segment with hi <= lo gives zeros.
void segmented_mm(const Tensor& a, const Tensor& b, const Tensor& segments, const Tensor& out,
                  const Context& context);

/// What a call makes and needs.
struct GatherSizes {
  Dims out_shape;
  /// Enough for an output with any strides.
  std::size_t workspace_bytes = 0;
};

// These read no memory, so the tensors' data may be null.
[[nodiscard]] GatherSizes gather_mm_sizes(const Tensor& a, const Tensor& b,
                                          const GatherIndices& indices);
[[nodiscard]] GatherSizes gather_qmm_sizes(const Tensor& x, const Weight& weight,
                                           const GatherIndices& indices,
                                           const Numerics& numerics = {});
[[nodiscard]] GatherSizes segmented_mm_sizes(const Tensor& a, const Tensor& b,
                                             const Tensor& segments);

}  // namespace turnout
