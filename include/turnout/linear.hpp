#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "turnout/tensor.hpp"
#include "turnout/weight.hpp"

namespace turnout {

/// out[..., N] = x[..., K] weight^T + bias[N]. `x` and `out` are both bfloat16 or both float16, or
/// on the CPU both float32; the bias is any of the three.
void linear(const Tensor& x, const Weight& weight, const std::optional<Tensor>& bias,
            const Tensor& out, const Context& context = {});

/// Enough workspace for any `linear` call with up to `max_tokens` rows, whatever its strides.
[[nodiscard]] std::size_t linear_workspace_bytes(const Weight& weight, std::int64_t max_tokens,
                                                 const Numerics& numerics = {});

/// Compiles and loads, in parallel, the kernels that `linear` uses for up to `max_tokens` rows.
void prepare_linear(const Weight& weight, DType dtype, std::int64_t max_tokens,
                    const Numerics& numerics = {});

}  // namespace turnout
