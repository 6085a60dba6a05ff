// backend/common/epilogues.hpp, as the GEMM takes it.
#pragma once

#include "backend/common/epilogues.hpp"
#include "backend/cuda/kernels/gemm/params.cuh"
#include "backend/cuda/kernels/ptx/add.cuh"
#include "backend/cuda/kernels/ptx/approximate.cuh"
#include "backend/cuda/kernels/ptx/half.cuh"

namespace turnout::kernels {

__device__ __forceinline__ float silu(float value, float slope = 1) {
  constexpr float kLog2E = 1.44269504F;
  return __fdividef(value, 1 + ptx::exp2(slope * value * -kLog2E));
}

/// With `kRough`, the sigmoid is within 3e-4, for results that have the error of 8-bit operands.
template <bool kRough>
struct DeviceMath {
  __device__ static float relu(float value) { return max(value, 0.0F); }
  /// An exact one would spill registers in the largest tiles.
  __device__ static float tanh(float value) { return ptx::tanh(value); }
  __device__ static float silu(float value, float slope) {
    if constexpr (!kRough) return kernels::silu(value, slope);
    const float half = value / 2;
    return fmaf(half, ptx::tanh(slope * half), half);
  }

  /// The normal distribution function as the sigmoid of an odd polynomial, which costs four more
  /// instructions than SiLU. The result is within 3e-5 of the exact GELU.
  __device__ static float gelu(float value) {
    const float square = min(value * value, 49.0F);  // Beyond it the sigmoid is 0 or 1.
    return silu(value, fmaf(fmaf(-0.000703033F, square, 0.0740113F), square, 1.5950158F));
  }
};

using FastMath = DeviceMath<false>;

template <backend::Epilogue kEpilogue>
struct Finish {
  static constexpr backend::EpilogueTraits kTraits = traits_of(kEpilogue);
  static constexpr int kInputs = kTraits.inputs;
  static constexpr bool kFloat32 = kTraits.float32;
  static constexpr bool kTakesBias = kTraits.takes_bias;
  static constexpr bool kAdds = kTraits.adds;
  static constexpr bool kSplits = kTraits.splits;
  static constexpr bool kActivates = kEpilogue != backend::Epilogue::Store && !kAdds && !kSplits;
  static constexpr bool kIsSwiGlu = kEpilogue == backend::Epilogue::SwiGlu;
  static constexpr bool kExpertBias = false;
  static constexpr bool kRowFactors = false;
  static constexpr bool kSharedExpert = false;

  template <bool kRough = false>
  __device__ static float apply(const GemmParams& params, const float (&acc)[kInputs]) {
    return backend::finish<kEpilogue, DeviceMath<kRough>>(acc, params.clamp);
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

/// The factor that `Source` leaves out of the accumulators goes into the row scales, up to what the
/// largest scale can take without overflow. The rest multiplies the accumulators.
template <class Source>
struct AccumulatorFactors {
  static constexpr float kOnScales =
      Source::kAccumulatorScale < 0x1p9F ? Source::kAccumulatorScale : 0x1p9F;
  static constexpr float kOnAccumulators = Source::kAccumulatorScale / kOnScales;
};

/// The bias on one input of an output column.
template <class Epilogue>
__device__ __forceinline__ float bias_at(const GemmParams& params, const GemmTarget& target,
                                         int expert, int input, int column) {
  if constexpr (Epilogue::kExpertBias) {
    const int run = target.panels / Epilogue::kInputs * quant::kPanelRows;
    return static_cast<const float*>(
        params.bias.data)[(i64{expert} * Epilogue::kInputs + input) * run + min(column, run - 1)];
  }
  if constexpr (!Epilogue::kTakesBias) return 0;
  if (params.bias.data == nullptr || column >= target.out_width) return 0;
  return params.bias[input * target.out_width + column];
}

/// A product can be twice float16's largest value while its sum with the residual is in range, so
/// such a kernel rounds half of it.
template <class Gemm>
inline constexpr bool kAddsHalves = Gemm::Epilogue::kAdds && !Gemm::Output::kIsBFloat16;

template <class Gemm>
__device__ __forceinline__ u32 pack_results(float even, float odd) {
  return kAddsHalves<Gemm> ? Gemm::Output::pack(even / 2, odd / 2) : Gemm::Output::pack(even, odd);
}

/// Doubles float16 values, unless that could overflow. Returns whether it did.
template <class Results>
__device__ __forceinline__ bool try_doubling(Results& results) {
  const auto each = [&](const auto& visit) {
    if constexpr (sizeof(Results) == sizeof(uint4)) {
      results = {visit(results.x), visit(results.y), visit(results.z), visit(results.w)};
    } else {
      results = static_cast<Results>(visit(results));
    }
  };
  u32 carries = 0;  // A magnitude of 2^15 or more carries into the sign bit.
  each([&](u32 pair) {
    carries |= (pair & 0x78007800U) + 0x08000800U;
    return pair;
  });
  if ((carries & 0x80008000U) != 0) return false;
  each([](u32 pair) { return ptx::Float16::multiply(pair, ptx::Float16::power_of_two(1)); });
  return true;
}

/// Puts finished results in the output.
template <class Gemm, class Results>
__device__ __forceinline__ void deliver(Results* place, Results results) {
  if constexpr (kAddsHalves<Gemm>) {
    if (!try_doubling(results)) ptx::add_to<typename Gemm::Output>(place, results);
  }
  if constexpr (Gemm::Epilogue::kAdds) {
    ptx::add_to<typename Gemm::Output>(place, results);
  } else {
    *place = results;
  }
}

}  // namespace turnout::kernels
