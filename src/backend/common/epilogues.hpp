// Epilogues: what turns a GEMM's accumulators into outputs, on either back end. Freestanding: NVRTC
// compiles this header too.
#pragma once

#include "backend/common/gating.hpp"
#include "base/integers.hpp"

namespace turnout::backend {

enum class Epilogue : u8 {
  Store,
  StoreFloat32,
  SwiGlu,
  Add,
  Split,
  ClampedSwiGlu,
  GeGlu,
  GeGluTanh,
  Relu2,
  SoftcappedSwiGlu,
  Count
};

inline constexpr int kMaxInputs = 2;
/// The most outputs that one product is split into.
inline constexpr int kMaxTargets = 4;

struct EpilogueTraits {
  /// The accumulators that make one output: 2 for gate and up. The weight is that many equal runs
  /// of panels, and each gives one.
  int inputs = 1;
  bool float32 = false;
  bool takes_bias = true;
  bool adds = false;
  bool splits = false;  ///< Whether there are several targets, which may start within a panel.
};

constexpr EpilogueTraits traits_of(Epilogue epilogue) {
  switch (epilogue) {
    case Epilogue::StoreFloat32:
      return {.float32 = true};
    case Epilogue::SwiGlu:
    case Epilogue::ClampedSwiGlu:
    case Epilogue::GeGlu:
    case Epilogue::GeGluTanh:
    case Epilogue::SoftcappedSwiGlu:
      return {.inputs = 2};
    case Epilogue::Add:
      return {.takes_bias = false, .adds = true};
    case Epilogue::Split:
      return {.takes_bias = false, .splits = true};
    default:
      return {};
  }
}

/// One output. `Math` has the back end's `relu`, `gelu`, `tanh` and `silu(value, slope)`, which is
/// value * sigmoid(slope * value). NaN stays NaN.
template <Epilogue kEpilogue, class Math>
float finish(const float (&sums)[traits_of(kEpilogue).inputs], const Clamp& clamp) {
  float gate = sums[0];
  if constexpr (kEpilogue == Epilogue::SwiGlu) {
    return Math::silu(gate, 1) * sums[1];
  } else if constexpr (kEpilogue == Epilogue::ClampedSwiGlu) {
    float up = sums[1];
    if (gate > clamp.limit) gate = clamp.limit;
    if (up > clamp.limit) up = clamp.limit;
    if (up < -clamp.limit) up = -clamp.limit;
    return (up + clamp.beta) * Math::silu(gate, clamp.alpha);
  } else if constexpr (kEpilogue == Epilogue::GeGlu) {
    return Math::gelu(gate) * sums[1];
  } else if constexpr (kEpilogue == Epilogue::GeGluTanh) {
    // (1 + tanh(z)) / 2 is sigmoid(2 z), and here z = sqrt(2 / pi) (g + 0.044715 g^3).
    return Math::silu(gate, 1.5957691F + 0.071354816F * (gate * gate)) * sums[1];
  } else if constexpr (kEpilogue == Epilogue::Relu2) {
    return gate * Math::relu(gate);
  } else if constexpr (kEpilogue == Epilogue::SoftcappedSwiGlu) {
    const auto capped = [](float value, const Softcap& by) {
      return by.cap * Math::tanh(value * by.reciprocal);
    };
    return capped(gate, clamp.gate) * Math::silu(1, gate) * capped(sums[1], clamp.up);
  } else {
    return gate;
  }
}

}  // namespace turnout::backend
