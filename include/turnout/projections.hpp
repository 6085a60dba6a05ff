// Projections with the next step fused in. L is x[..., K] weight^T. Activations, outputs and state
// share one type: bfloat16 or float16, or on the CPU float32. Coefficients are any of the three.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>

#include "turnout/tensor.hpp"
#include "turnout/weight.hpp"

namespace turnout {

/// residual[..., N] += L.
void linear_add(const Tensor& x, const Weight& weight, const Tensor& residual,
                const Context& context = {});

/// Two products of one input. They are one launch if the weights are stored alike.
void linear_pair(const Tensor& x, const Weight& weight0, const Weight& weight1, const Tensor& out0,
                 const Tensor& out1, const Context& context = {});

/// out[..., N/2] = silu(L[..., :N/2]) * L[..., N/2:].
void linear_swiglu(const Tensor& x, const Weight& weight, const Tensor& out,
                   const Context& context = {});

/// L, cut into up to four outputs whose widths add up to N.
void attn_input_proj(const Tensor& x, const Weight& weight, std::span<const Tensor> outs,
                     const Context& context = {});

/// A depthwise convolution over the last four tokens of each sequence.
struct CausalConv {
  /// [C,4] or [C,1,4], the oldest token's tap first.
  Tensor weights;
  /// [slots,3,C]: the rows before each sequence, oldest first. The call replaces them with its last
  /// three. Without it, zeros precede every sequence.
  std::optional<Tensor> state = std::nullopt;
  /// Integers [B]: each sequence's slot, or a negative number for none. The default is 0, 1, 2...
  std::optional<Tensor> state_slots = std::nullopt;
  /// Integers [B+1]: where each sequence starts among all the tokens, and where the last one ends.
  /// Without it, x is [B..., T, K].
  std::optional<Tensor> seq_offsets = std::nullopt;
};

/// L, cut into `qkv` [..., C] and `z`. With `conv`, `qkv` is silu of the convolution of its rows.
void gdn_input_proj(const Tensor& x, const Weight& weight, const std::optional<CausalConv>& conv,
                    const Tensor& qkv, const Tensor& z, const Context& context = {});

/// For u [B,T,H], base [2,H], delta [B,T,2,H/16] and g = h/16:
/// out[b,t,h] = sum over j in {0,1}, with j <= t, of (base[j,h] + delta[b,t,j,g]) u[b,t-j,h].
void dynamic_grouped_conv(const Tensor& u, const Tensor& base, const Tensor& delta,
                          const Tensor& out, const Context& context = {});

/// residual += dynamic_grouped_conv(L, base, delta), for x [B,T,K].
void linear_dynamic_grouped_conv_add(const Tensor& x, const Weight& weight, const Tensor& base,
                                     const Tensor& delta, const Tensor& residual,
                                     const Context& context = {});

/// Enough workspace for any projection of this weight with up to `max_tokens` rows, whatever its
/// strides. `linear_pair` needs the sum for its two weights. A state, slots or offsets that are not
/// aligned to their elements each need their own size more, rounded up to 256 bytes.
[[nodiscard]] std::size_t projection_workspace_bytes(const Weight& weight, std::int64_t max_tokens,
                                                     const Numerics& numerics = {});

/// The same for `dynamic_grouped_conv`, with up to `max_tokens` rows of `width`.
[[nodiscard]] std::size_t dynamic_grouped_conv_workspace_bytes(std::int64_t width,
                                                               std::int64_t max_tokens);

}  // namespace turnout
