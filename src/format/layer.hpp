#pragma once

#include "base/integers.hpp"
#include "format/layout.hpp"

namespace turnout::format {

/// The largest layers that the routing kernels serve.
inline constexpr int kMaxExperts = 4096;
inline constexpr int kMaxTopK = 32;

/// An MoE layer as the back ends take it.
struct PackedLayer {
  /// bfloat16 [router_parts * E, H]. Expert e's logit is the sum of rows e, E + e, ...: up to three
  /// parts hold a float32 router exactly.
  PackedWeight router;
  int router_parts = 1;
  /// [E, 2P, H], where P is the intermediate size rounded up to whole panels. Up rows start at P.
  PackedWeight gate_up;
  /// [E, H, I].
  PackedWeight down;
  int top_k = 0;
  /// Whether a token's weights are a softmax over its chosen experts, or over all of them.
  bool renormalize = true;

  [[nodiscard]] constexpr i64 experts() const { return down.layout.experts; }
  [[nodiscard]] constexpr i64 hidden() const { return down.layout.rows; }
  [[nodiscard]] constexpr i64 intermediate() const { return down.layout.columns; }
};

}  // namespace turnout::format
