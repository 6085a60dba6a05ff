// An epilogue makes each output from `kInputs` sums, which come from the same place in that many
// equal runs of weight panels.
#pragma once

#include "base/integers.hpp"
#include "kernels/gemm/params.cuh"
#include "kernels/ptx/add.cuh"

namespace turnout::kernels {

__device__ __forceinline__ float silu(float value, float slope = 1) {
  return __fdividef(value, 1 + __expf(-slope * value));
}

struct Store {
  static constexpr int kInputs = 1;
  static constexpr bool kFloat32 = false;
  static constexpr bool kTakesBias = true;
  static constexpr bool kAdds = false;
  /// Whether there are several targets, which may start within a panel.
  static constexpr bool kSplits = false;
  static constexpr bool kExpertBias = false;
  static constexpr bool kRowFactors = false;
  static constexpr bool kSharedExpert = false;

  __device__ static float apply(const GemmParams& /*params*/, const float (&sums)[1]) {
    return sums[0];
  }
};

struct StoreFloat32 : Store {
  static constexpr bool kFloat32 = true;
};

struct SwiGlu : Store {
  static constexpr int kInputs = 2;

  __device__ static float apply(const GemmParams& /*params*/, const float (&sums)[2]) {
    return silu(sums[0]) * sums[1];
  }
};

struct ClampedSwiGlu : SwiGlu {
  __device__ static float apply(const GemmParams& params, const float (&sums)[2]) {
    return params.clamp(sums[0], sums[1],
                        [](float value, float slope) { return silu(value, slope); });
  }
};

/// With a float32 bias for each padded weight row of each expert, with `SortedSlots::factors`, or
/// with one more expert in the second target.
template <class Base, bool kBias, bool kFactors, bool kShared>
struct ForExperts : Base {
  static constexpr bool kTakesBias = false;
  static constexpr bool kExpertBias = kBias;
  static constexpr bool kRowFactors = kFactors;
  static constexpr bool kSharedExpert = kShared;
};

struct Add : Store {
  static constexpr bool kTakesBias = false;
  static constexpr bool kAdds = true;
};

struct Split : Store {
  static constexpr bool kTakesBias = false;
  static constexpr bool kSplits = true;
};

/// Puts finished results in the output.
template <class Gemm, class Results>
__device__ __forceinline__ void deliver(Results* place, Results results) {
  if constexpr (Gemm::Epilogue::kAdds) {
    ptx::add_to<typename Gemm::Half>(place, results);
  } else {
    *place = results;
  }
}

}  // namespace turnout::kernels
