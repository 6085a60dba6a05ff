#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "format/layer.hpp"
#include "turnout/moe.hpp"

namespace turnout::detail {

/// The memory of a layer, in the form that `layer` describes.
struct MoEData {
  MoEData(const Tensor& router, const Weight& gate_up, const Weight& down,
          const MoEOptions& options, const MoEExtras& extras, Stream stream);
  /// The same layer on `device`.
  MoEData(const MoEData& other, Device device);

  static const MoEData& of(const MoE& layer) { return *layer.data_; }

  [[nodiscard]] Device device() const { return weights_[kDown].device(); }
  [[nodiscard]] std::size_t nbytes() const;

  MoEOptions options;
  format::PackedLayer layer;

 private:
  enum : std::uint8_t { kRouter, kGateUp, kDown, kSharedGateUp, kSharedDown };
  enum : std::uint8_t { kRouterBias, kSelectionBias, kGateUpBias, kDownBias, kBiases };

  /// Moves everything to `device`, and points `layer` at it.
  void settle(Device device);

  std::vector<Weight> weights_;
  std::array<std::optional<Array>, kBiases> biases_;
  bool gated_ = false;
};

}  // namespace turnout::detail
