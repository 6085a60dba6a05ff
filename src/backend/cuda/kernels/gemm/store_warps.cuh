// The epilogue's store warps move a finished tile from shared to global memory. All blocks finish a
// tile at about the same time, which is more than L2 takes at once, so the consumers start their
// next tile meanwhile.
#pragma once

#include "backend/cuda/kernels/gemm/epilogues.cuh"
#include "backend/cuda/kernels/gemm/panel_map.cuh"
#include "backend/cuda/kernels/gemm/ring.cuh"
#include "backend/cuda/kernels/gemm/row_maps.cuh"
#include "backend/cuda/kernels/tiling.hpp"
#include "base/integers.hpp"

namespace turnout::kernels {

/// Reads eight neighbouring results of a token, which the consumers have finished.
template <class Gemm, bool kScaledTokens>
struct StagedResults {
  static constexpr int kInFlight = 4;

  __device__ StagedResults(const GemmParams& /*params*/, const TokenTile& /*tile*/,
                           const GemmTarget& /*target*/, int /*first_column*/) {}

  __device__ uint4 piece(const u8* place, const u16* /*token_scale*/) const {
    return *reinterpret_cast<const uint4*>(place);
  }
};

/// The same from bfloat16 sums, which lack the token's scale, the bias and the epilogue. Two warps
/// must keep up with the tensor cores, so the first two are one packed instruction.
template <class Gemm>
class StagedResults<Gemm, true> {
  using Epilogue = typename Gemm::Epilogue;
  static constexpr int kInputs = Epilogue::kInputs;

 public:
  static constexpr int kInFlight = 4 / kInputs;

  /// For a whole warp.
  __device__ StagedResults(const GemmParams& params, const TokenTile& tile,
                           const GemmTarget& target, int first_column)
      : params_(params) {
    const int lane = threadIdx.x % kWarpThreads;
#pragma unroll
    for (int input = 0; input < kInputs; ++input) {
      const auto bias = [&](int i) {
        return bias_at<Epilogue>(params, target, tile.expert, input, first_column + 2 * lane + i);
      };
      const float share = is_halved(input) ? 0.5F : 1;
      const u32 own = ptx::BFloat16::pack(bias(0) * share, bias(1) * share);
#pragma unroll
      for (int pair = 0; pair < 4; ++pair)
        biases_[input][pair] = __shfl_sync(~0U, own, lane % 8 * 4 + pair);
    }
  }

  __device__ uint4 piece(const u8* place, const u16* token_scale) const {
    const u32 scale = ptx::broadcast(*token_scale, 0);
    const u32 half_scale = ptx::BFloat16::multiply(scale, ptx::BFloat16::power_of_two(-1));
    uint4 sums[kInputs];
#pragma unroll
    for (int input = 0; input < kInputs; ++input) {
      sums[input] =
          *reinterpret_cast<const uint4*>(place + input * Gemm::kTiling.tokens * kTokenChunkBytes);
    }
    const auto finish = [&](int pair, u32 uint4::* word) {
      u32 pairs[kInputs];
#pragma unroll
      for (int input = 0; input < kInputs; ++input) {
        pairs[input] = ptx::BFloat16::fma(sums[input].*word, is_halved(input) ? half_scale : scale,
                                          biases_[input][pair]);
      }
      return activated(pairs);
    };
    return {finish(0, &uint4::x), finish(1, &uint4::y), finish(2, &uint4::z), finish(3, &uint4::w)};
  }

 private:
  static constexpr bool is_halved(int input) { return Epilogue::kIsSwiGlu && input == 0; }

  /// Every instruction here takes time from the consumers, so the usual activation stays packed,
  /// and uses that silu(2h) is h + h tanh(h).
  __device__ u32 activated(const u32 (&pairs)[kInputs]) const {
    using ptx::BFloat16;
    if constexpr (Epilogue::kIsSwiGlu) {
      const float2 h = BFloat16::unpack(pairs[0]);
      const u32 gate =
          BFloat16::pack(fmaf(h.x, ptx::tanh(h.x), h.x), fmaf(h.y, ptx::tanh(h.y), h.y));
      return ptx::convert<typename Gemm::Output, BFloat16>(BFloat16::multiply(gate, pairs[1]));
    } else if constexpr (!Epilogue::kActivates && Gemm::Output::kIsBFloat16) {
      return pairs[0];
    } else {
      float even[kInputs];
      float odd[kInputs];
#pragma unroll
      for (int input = 0; input < kInputs; ++input) {
        even[input] = BFloat16::unpack(pairs[input]).x;
        odd[input] = BFloat16::unpack(pairs[input]).y;
      }
      return pack_results<Gemm>(Epilogue::template apply<true>(params_, even),
                                Epilogue::template apply<true>(params_, odd));
    }
  }

  const GemmParams& params_;
  u32 biases_[kInputs][4];
};

template <class Gemm>
class StoreWarps {
 public:
  static constexpr int kThreads = 2 * kWarpThreads;

  __device__ StoreWarps(typename Gemm::Ring& ring, int thread)
      : ring_(ring), first_token_(thread / 8), piece_(thread % 8) {}

  __device__ void run(const GemmParams& params, const WorkTile& work, ChunkRange /*range*/) {
    const PanelMap<Gemm> map(params, work);
    constexpr bool kScattered = Gemm::RowMap::kScattered;
    if constexpr (Gemm::kScaledTokens) fetch_scales(params, work.tile);
    ring_.staging_barriers.full.wait(parity_);
#pragma unroll 1
    for (int output = 0; output < Gemm::kTiling.panels() / kInputs; ++output) {
      const GemmTarget& target = map.target(output * kInputs);
      const i64 stride = target.out_stride;
      const auto scatter = [&](int token) {
        return kScattered ? __ldg(params.sorted.slots + work.tile.first + token) * stride : 0;
      };
      const int column = map.first_column(output * kInputs) + piece_ * 8;
      const int room = target.out_width - column;
      const int skipped = Gemm::Epilogue::kSplits ? max(0, -column) : 0;
      const u8* source = ring_.staging(output * (Gemm::kScaledTokens ? kInputs : 1)) +
                         swizzled_offset(first_token_, piece_);
      const Results results(params, work.tile, target, map.first_column(output * kInputs));
      u16* destination = static_cast<u16*>(target.out) + column +
                         (kScattered ? 0 : work.tile.first + first_token_) * stride;
      const bool aligned = (reinterpret_cast<u64>(destination) | stride * 2) % 16 == 0;
      if (aligned && room >= 8 && skipped == 0) {
#pragma unroll(Results::kInFlight)
        for (int token = first_token_; token < work.tile.tokens; token += kPassTokens) {
          deliver<Gemm>(reinterpret_cast<uint4*>(destination + scatter(token)),
                        results.piece(source, ring_.token_scales + token));
          source += kSwizzleAlignment;
          if constexpr (!kScattered) destination += kPassTokens * stride;
        }
      } else {
#pragma unroll 1
        for (int token = first_token_; token < work.tile.tokens; token += kPassTokens) {
          const uint4 piece = results.piece(source, ring_.token_scales + token);
#pragma unroll 1
          for (int i = skipped; i < min(8, room); ++i) {
            const u32 pair = i < 4 ? (i < 2 ? piece.x : piece.y) : (i < 6 ? piece.z : piece.w);
            deliver<Gemm>(destination + scatter(token) + i, static_cast<u16>(pair >> i % 2 * 16));
          }
          source += kSwizzleAlignment;
          if constexpr (!kScattered) destination += kPassTokens * stride;
        }
      }
    }
    ring_.staging_barriers.empty.arrive();
    parity_ ^= 1;
  }

 private:
  using Results = StagedResults<Gemm, Gemm::kScaledTokens>;
  static constexpr int kInputs = Gemm::Epilogue::kInputs;
  static constexpr int kPassTokens = kThreads / 8;
  static_assert(kPassTokens * kTokenChunkBytes == kSwizzleAlignment);

  /// Each warp fetches the scales of its own tokens, while the consumers still multiply.
  __device__ void fetch_scales(const GemmParams& params, const TokenTile& tile) const {
    ptx::wait_for_predecessor();
    __syncwarp();
#pragma unroll
    for (int pass = 0; pass < Gemm::kTiling.tokens; pass += kThreads) {
      if (const int token = pass + piece_ * kPassTokens + first_token_; token < tile.tokens)
        ring_.token_scales[token] =
            __float_as_uint(__ldcg(params.token_scales + tile.first + token)) >> 16;
    }
    __syncwarp();
  }

  typename Gemm::Ring& ring_;
  int first_token_;
  int piece_;
  u32 parity_ = 0;
};

}  // namespace turnout::kernels
