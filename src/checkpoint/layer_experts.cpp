#include "checkpoint/layer_experts.hpp"

#include <utility>

#include "checkpoint/checkpoint_data.hpp"

namespace turnout::checkpoint {

LayerExperts::LayerExperts(Checkpoint checkpoint, const std::string& prefix,
                           const ExpertsForm& form)
    : checkpoint_(std::move(checkpoint)),
      architecture_{.storage = {.routers = {},
                                .biases = form.biases,
                                .transposed = form.transposed,
                                .interleaved = form.interleaved,
                                .stacks = form.stacks,
                                .flattened = form.flattened},
                    .moe_layers = {},
                    .experts = form.experts,
                    .hidden = form.hidden,
                    .intermediate = form.intermediate,
                    .options = {.activation = form.activation}},
      stored_(detail::CheckpointData::of(checkpoint_).finder(), architecture_, prefix) {}

std::vector<std::string> LayerExperts::names() const {
  std::vector<std::string> all;
  for (const StoredWeight* weight : stored_.weights()) {
    all.push_back(weight->module);
    for (const NamedTensor* tensor : weight->tensors()) {
      if (tensor != nullptr) all.push_back(tensor->name);
    }
  }
  for (const StoredTensor* bias : stored_.biases()) all.push_back(bias->name);
  return all;
}

std::vector<std::string> LayerExperts::projections() const {
  const auto module = [&](Role role) { return stored_.matrix(role, 0).weight->module; };
  return {module(Role::Gate), module(Role::Up), module(Role::Down)};
}

bool LayerExperts::is_stacked() const { return stored_.matrix(Role::Down, 0).weight->is_stack(); }

bool LayerExperts::is_quantized() const {
  return stored_.matrix(Role::Up, 0).weight->is_quantized() ||
         stored_.matrix(Role::Down, 0).weight->is_quantized();
}

Experts LayerExperts::load(const LoadOptions& options) const {
  const LayerExtras extras = stored_.extras(options);
  return {stored_.gate_up(options),
          stored_.down(options),
          {architecture_.options.activation, {extras.gate_up_bias, extras.down_bias}}};
}

}  // namespace turnout::checkpoint
