// Weights and layers as plain memory, for a framework that must own and move it as tensors.
#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "moe/moe_data.hpp"
#include "turnout/moe.hpp"
#include "turnout/weight.hpp"

namespace turnout::detail {

struct Buffers {
  std::vector<Array> memory;  ///< Each is uint8, with one axis.
  /// Numbers that say what the memory holds, and that only the same kernels accept. The first is a
  /// weight's N, or a layer's top-k.
  std::string descriptor;
};

[[nodiscard]] Buffers buffers_of(const Weight& weight);
[[nodiscard]] Buffers buffers_of(const MoE& layer);
/// For experts that have no shared one, and whose routing weights multiply their outputs.
[[nodiscard]] Buffers buffers_of(const Experts& experts);

/// The memory of what their constructors copied: routers, biases and a shared expert's gate.
[[nodiscard]] Buffers copies_in(const Router& router);
[[nodiscard]] Buffers copies_in(const Experts& experts);

/// These share `memory`, which may be a copy of the original on any device.
[[nodiscard]] Weight weight_over(std::span<const Array> memory, std::string_view descriptor);
[[nodiscard]] MoE layer_over(std::span<const Array> memory, std::string_view descriptor);
[[nodiscard]] Experts experts_over(std::span<const Array> memory, std::string_view descriptor);

/// The arguments that make such experts again, on the CPU.
struct ExpertsArguments {
  Weight first;
  Weight down;
  LayerExtras biases;
};

[[nodiscard]] ExpertsArguments arguments_of(const Experts& experts);

}  // namespace turnout::detail
