// A GEMV warp's stages: how its lanes fill one, and how they multiply it.
#pragma once

#include "backend/cuda/kernels/gemm/mma_loop.cuh"
#include "backend/cuda/kernels/gemm/panel_map.cuh"
#include "backend/cuda/kernels/gemv/params.cuh"
#include "backend/cuda/kernels/ptx/copy.cuh"
#include "backend/cuda/kernels/ptx/pin.cuh"
#include "base/integers.hpp"

namespace turnout::kernels {

/// 16 weight rows, or with a gated activation twice that, by the tokens that need them.
struct alignas(16) Item {
  u32 tile;  ///< Counted through the output's panels.
  /// Its first partial sum, and how many more it has. Only the block's table has them.
  u16 first_part = 0;
  u16 more_parts = 0;

  template <class Spec>
  [[nodiscard]] __device__ PanelMap<Spec> panels(const GemmParams& params) const {
    return {params, {{}, static_cast<int>(tile / quant::kPanelTiles)}};
  }
  /// Within its panel.
  [[nodiscard]] __device__ u32 first_row() const {
    return tile % quant::kPanelTiles * quant::kTileRows;
  }
};

/// Consecutive items, by every token.
struct Items {
  u32 first;
  u32 tokens;

  __device__ Item operator[](u32 index) const { return {first + index}; }
};

/// A stage has its chunks' tokens, and then a piece of weights for each chunk and input.
template <class Spec>
struct Stage {
  static constexpr int kRows = Spec::kTiling.tokens;
  static constexpr int kFragments = ceil_div(kRows, kFragmentTokens);
  static constexpr int kInputs = Spec::Epilogue::kInputs;
  static constexpr int kChunks = Spec::kTiling.group_chunks;
  static constexpr int kPieces = kChunks * kInputs;
  static constexpr TilePiece kPiece = TilePiece(Spec::kEncoding);
  static constexpr int kTokensBytes = kRows * kTokenChunkBytes;
  static constexpr int kWeightsStart = kChunks * kTokensBytes;

  static constexpr quant::Encoding encoding() { return Spec::kEncoding; }

  __device__ static void multiply(u32 stage, u32 lane, float (&acc)[kPieces][kFragments * 4]) {
    const int row = lane / 4 * 2;
    const u32 codes = Spec::Decoder::lane_offset(0, lane);
    const u32 scales =
        kPiece.codes + encoding().scale_offset(row, 0) - encoding().scale_offset(0, 0);
    const u32 zeros = kPiece.codes + kPiece.scales + encoding().zero_offset(row, 0) -
                      encoding().zero_offset(0, 0);
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      typename Spec::Decoder decoders[kInputs];
#pragma unroll
      for (int input = 0; input < kInputs; ++input) {
        const u32 piece = stage + kWeightsStart + (chunk * kInputs + input) * kPiece.bytes();
        decoders[input].load(piece + codes, piece + scales, piece + zeros);
      }
      multiply_chunk<typename Spec::Half, kFragments * kFragmentTokens>(
          decoders, stage + chunk * kTokensBytes, lane % (kRows / kFragments), lane,
          [&](int input) { return acc[chunk * kInputs + input]; });
    }
  }
};

/// A lane's share of the copies into its warp's stages. Eight lanes copy a token's chunk. Rows
/// without a token are left as they are, and reach only accumulators of their own.
template <class Spec>
class StageLoader : Stage<Spec> {
  using Base = Stage<Spec>;
  using Base::encoding, Base::kChunks, Base::kInputs, Base::kPiece, Base::kPieces, Base::kRows;

 public:
  __device__ StageLoader(u32 item, u32 step, u32 lane)
      : item_(item),
        step_(step),
        lane_(lane),
        side_place_(Base::kWeightsStart + lane / kSideUnits * kPiece.bytes() + kPiece.codes +
                    lane % kSideUnits * 16) {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const u32 line = pass * 4 + lane / 8;
      token_places_[pass] =
          line / kRows * Base::kTokensBytes + swizzled_offset(line % kRows, lane % 8);
    }
  }

  /// Otherwise, ptxas works out these offsets again for each stage.
  __device__ void pin() {
    ptx::pin(side_place_);
#pragma unroll
    for (u32& place : token_places_) ptx::pin(place);
  }

  /// Works out the next stage's addresses.
  __device__ void prepare(const GemmParams& params, const Items& items, u32 steps) {
    if (left_ == 0) enter(params, items, steps);
  }

  /// Moves on by a stage, and copies its weights, its tokens or both.
  template <bool kWeights, bool kTokens>
  __device__ void load(const GemmParams& params, const Items& items, u32 steps, u32 stage) {
    prepare(params, items, steps);
    --left_;
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      if (kTokens)
        ptx::copy_async(stage + token_places_[pass], tokens_[pass], has_token_[pass] != 0);
      tokens_[pass] += kChunks * kTokenChunkBytes;
    }
    if constexpr (kWeights) copy_weights(stage);
#pragma unroll
    for (const u8*& place : codes_) place += kChunks * kChunkBytes;
    side_ += kChunks * kChunkBytes;
  }

  /// Brings the next stage's weights to L2. Two lanes share a sector.
  __device__ void prefetch(const GemmParams& params, const Items& items, u32 steps) {
    prepare(params, items, steps);
#pragma unroll
    for (int piece = 0; piece < kPieces; ++piece) {
#pragma unroll
      for (int offset = 0; offset < kPiece.codes; offset += quant::kVectorBytes) {
        if (lane_ % 2 == 0 && has_codes(offset)) ptx::prefetch_line_to_l2(codes(piece, offset));
      }
    }
    if (has_side()) ptx::prefetch_line_to_l2(side_);
  }

 private:
  static constexpr int kChunkBytes = encoding().chunk_bytes();
  /// The scales and zero points of a piece.
  static constexpr int kSideBytes = kPiece.bytes() - kPiece.codes;
  static constexpr u32 kSideUnits = kSideBytes > 0 ? kSideBytes / 16 : 1;
  static constexpr int kPasses = ceil_div(kChunks * kRows, 4);
  static_assert(kSideUnits * kPieces <= kWarpThreads);

  __device__ const u8* codes(int piece, int offset) const {
    return codes_[piece % kInputs] + (piece / kInputs * kChunkBytes + offset);
  }
  __device__ bool has_codes(int offset) const {
    return offset + quant::kVectorBytes <= kPiece.codes || offset + lane_ * 16 < kPiece.codes;
  }
  __device__ bool has_side() const { return kSideBytes > 0 && lane_ < kPieces * kSideUnits; }

  __device__ void copy_weights(u32 stage) const {
#pragma unroll
    for (int piece = 0; piece < kPieces; ++piece) {
#pragma unroll
      for (int offset = 0; offset < kPiece.codes; offset += quant::kVectorBytes) {
        ptx::copy_async(
            stage + lane_ * 16 + (Base::kWeightsStart + piece * kPiece.bytes() + offset),
            codes(piece, offset), has_codes(offset));
      }
    }
    const bool wanted = has_side();
    const bool half = encoding().chunk_zeros() == 1 && lane_ % kSideUnits == kSideUnits - 1;
    if constexpr (kSideBytes > 0) ptx::copy_async(stage + side_place_, side_, wanted && !half);
    if (wanted && half) ptx::copy_async_8(stage + side_place_, side_);
  }

  __device__ void enter(const GemmParams& params, const Items& items, u32 steps) {
    const Item item = items[item_++];
    const PanelMap<Spec> map = item.template panels<Spec>(params);
    const u32 row = item.first_row();
    const auto chunk = [&](int input, u32 ahead) {
      return map.target(0).weight +
             u64{map.weight_panel(input) * params.chunks + step_ * kChunks + ahead} * kChunkBytes;
    };
#pragma unroll
    for (int input = 0; input < kInputs; ++input)
      codes_[input] = chunk(input, 0) + (row / quant::kTileRows * kPiece.codes + lane_ * 16);
    const u32 piece = lane_ / kSideUnits;
    const u32 offset = lane_ % kSideUnits * 16;
    side_ = chunk(piece % kInputs, piece / kInputs) +
            (offset < kPiece.scales ? encoding().scale_offset(row, 0) + offset
                                    : encoding().zero_offset(row, 0));
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const u32 line = pass * 4 + lane_ / 8;
      has_token_[pass] = line < kChunks * kRows && line % kRows < items.tokens;
      tokens_[pass] = params.x + u64{line % kRows} * params.x_stride_bytes +
                      ((step_ * kChunks + line / kRows) * kTokenChunkBytes + lane_ % 8 * 16);
    }
    left_ = steps - step_;
    step_ = 0;
  }

  u32 item_;
  u32 step_;      ///< Where it enters the next item.
  u32 left_ = 0;  ///< Steps of the current one.
  u32 lane_;
  u32 side_place_;
  u32 token_places_[kPasses];
  u32 has_token_[kPasses];
  const u8* codes_[kInputs];
  const u8* side_;
  const u8* tokens_[kPasses];
};

}  // namespace turnout::kernels
