#pragma once

#include "backend/cuda/kernels/gemm/epilogues.cuh"
#include "backend/cuda/kernels/gemm/panel_map.cuh"
#include "backend/cuda/kernels/gemm/params.cuh"
#include "backend/cuda/kernels/gemm/ring.cuh"
#include "backend/cuda/kernels/gemm/row_maps.cuh"
#include "backend/cuda/kernels/ptx/copy.cuh"
#include "backend/cuda/kernels/ptx/pin.cuh"
#include "backend/cuda/kernels/ptx/shared.cuh"
#include "backend/cuda/kernels/tiling.hpp"
#include "base/integers.hpp"

namespace turnout::kernels {

/// Finishes a thread's accumulators and stores them from its registers. Eight lanes cover a token's
/// 16 neighbouring outputs, a whole 32-byte sector. Its addresses start from pinned values, or the
/// compiler would work them all out ahead of the main loop, and spill them.
template <class Gemm>
class Writer {
 public:
  static constexpr int kPanels = Gemm::kTiling.group_panels;

  /// Made before the main loop, which hides the latency of its loads.
  __device__ Writer(const GemmParams& params, const WorkTile& work, const WarpCoord& coord)
      : Writer(params, work, coord, PanelMap<Gemm>(params, work)) {}

  /// Calls `visit(write)`, where `write(fragment, acc)` stores one fragment to global memory, and
  /// `acc(panel)` points at that panel's four values.
  template <class Visit>
  __device__ void write_all(const Visit& visit) const {
    const i64 own_row = i64{first_row_} + lane_token();
    u8* const out = static_cast<u8*>(target_.out) +
                    ((kScattered ? 0 : own_row) * target_.out_stride + column_) * kOutBytes;
    i64 stride = target_.out_stride * kOutBytes;
    ptx::pin(stride);
    const auto write = [&]<bool kPaired>() {
      finish_all(visit, [&](int token, int output, float even, float odd) {
        const int offset = output * quant::kPanelRows;
        // A read-only load without a branch need not wait for the stores before it.
        const int row =
            kScattered ? __ldg(slots() + min(lane_token() + token, tokens_ - 1)) : token;
        u8* const place =
            kPaired ? ptx::strided(out, row, static_cast<u32>(stride)) : out + row * stride;
        if (token >= tokens_ - lane_token()) return;
        store<kPaired>(place + offset * kOutBytes, even, odd, column_ + offset);
      });
    };
    // Two copies of the loop, so that the usual one has no bounds checks on columns, and one
    // instruction for each address.
    if ((reinterpret_cast<u64>(out) | stride) % (2 * kOutBytes) == 0 && stride >> 32 == 0 &&
        (!Epilogue::kSplits || column_ >= 0) &&
        column_ + (kOutputs - 1) * quant::kPanelRows + 1 < target_.out_width) {
      write.template operator()<true>();
    } else {
      write.template operator()<false>();
    }
  }

  /// The same, into the ring's staging memory.
  template <class Visit>
  __device__ void stage_all(typename Gemm::Ring& ring, const Visit& visit) const {
    static_assert(!Epilogue::kFloat32);
    const u32 start =
        ptx::shared_address(ring.staging(coord_.row_group * kOutputs)) + row() % 8 * 2;
    u32 places[] = {start + swizzled_offset(lane_token(), row() / 8),
                    start + swizzled_offset(lane_token() + 1, row() / 8)};
    for (u32& place : places) ptx::pin(place);
    finish_all(visit, [&](int token, int output, float even, float odd) {
      ptx::store_shared(
          places[token % 2] + token / 8 * kSwizzleAlignment + output * sizeof(ring.tiles[0]),
          kFinishes ? pack_results<Gemm>(even, odd) : ptx::BFloat16::pack(even, odd));
    });
  }

 private:
  using Epilogue = typename Gemm::Epilogue;
  static constexpr bool kFinishes = !Gemm::kScaledTokens;
  static constexpr int kInputs = kFinishes ? Epilogue::kInputs : 1;
  static constexpr int kOutputs = kPanels / kInputs;
  static constexpr int kOutBytes = Epilogue::kFloat32 ? 4 : 2;
  static constexpr bool kScattered = Gemm::RowMap::kScattered;
  using Factors = AccumulatorFactors<typename Gemm::Operand>;

  __device__ Writer(const GemmParams& params, const WorkTile& work, const WarpCoord& coord,
                    const PanelMap<Gemm>& map)
      : params_(params),
        target_(map.target(coord.row_group * kPanels)),
        coord_(coord),
        first_row_(work.tile.first),
        tokens_(work.tile.tokens),
        expert_(work.tile.expert) {
    if constexpr (kScattered) ptx::prefetch(slots() + min(coord.lane * 8, tokens_ - 1));
    const int first_slot = coord.row_group * kPanels;
    column_ = map.first_column(first_slot) + row();
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      scales_[panel] = {1, 1};
      if (const int slot = first_slot + panel; Gemm::Decoder::kPacked && map.holds(slot)) {
        scales_[panel] = __ldcg(reinterpret_cast<const float2*>(
            target_.row_scales + u64{map.weight_panel(slot)} * quant::kPanelRows + row()));
      }
    }
  }

  /// The first of this thread's two rows of a panel, and of its two tokens of a fragment.
  __device__ int row() const { return coord_.tile * quant::kTileRows + coord_.lane / 4 * 2; }
  __device__ int lane_token() const { return coord_.lane % 4 * 2; }

  __device__ const int* slots() const { return params_.sorted.slots + first_row_; }

  __device__ float bias(int panel, int row) const {
    if constexpr (!kFinishes) return 0;
    return bias_at<Epilogue>(params_, target_, expert_, panel % kInputs,
                             column_ + panel / kInputs * quant::kPanelRows + row);
  }

  /// Calls `put(token, output, even, odd)` with the results of two neighbouring rows. `token`
  /// counts from `lane_token()`.
  template <class Visit, class Put>
  __device__ void finish_all(const Visit& visit, const Put& put) const {
    float2 scales[kPanels];
    float2 biases[kPanels];
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      scales[panel] = {scales_[panel].x * Factors::kOnScales,
                       scales_[panel].y * Factors::kOnScales};
      biases[panel] = {bias(panel, 0), bias(panel, 1)};
    }
    // A fragment holds two tokens of the even row, and then of the odd one.
    visit([&](int fragment, const auto& acc) {
#pragma unroll
      for (int next = 0; next < 2; ++next) {
        const int token = fragment * kFragmentTokens + next;
        float factor = Factors::kOnAccumulators;
        if constexpr (kFinishes && Epilogue::kRowFactors) {
          factor *= params_.sorted.factors[first_row_ + min(lane_token() + token, tokens_ - 1)];
        }
#pragma unroll
        for (int output = 0; output < kOutputs; ++output) {
          float even[kInputs];
          float odd[kInputs];
#pragma unroll
          for (int input = 0; input < kInputs; ++input) {
            const int panel = output * kInputs + input;
            even[input] = fmaf(acc(panel)[next] * factor, scales[panel].x, biases[panel].x);
            odd[input] = fmaf(acc(panel)[2 + next] * factor, scales[panel].y, biases[panel].y);
          }
          if constexpr (kFinishes) {
            put(token, output, Epilogue::apply(params_, even), Epilogue::apply(params_, odd));
          } else {
            put(token, output, even[0], odd[0]);
          }
        }
      }
    });
  }

  template <bool kPaired>
  __device__ void store(u8* address, float even, float odd, int column) const {
    const auto put_each = [&]<class Element>(Element first, Element second) {
      auto* place = reinterpret_cast<Element*>(address);
      if (holds(column)) deliver<Gemm>(place, first);
      if (holds(column + 1)) deliver<Gemm>(place + 1, second);
    };
    if constexpr (Epilogue::kFloat32 && kPaired) {
      deliver<Gemm>(reinterpret_cast<float2*>(address), float2{even, odd});
    } else if constexpr (Epilogue::kFloat32) {
      put_each(even, odd);
    } else if constexpr (const u32 pair = pack_results<Gemm>(even, odd); kPaired) {
      deliver<Gemm>(reinterpret_cast<u32*>(address), pair);
    } else {
      put_each(static_cast<u16>(pair), static_cast<u16>(pair >> 16));
    }
  }

  __device__ bool holds(int column) const {
    return column < target_.out_width && (!Epilogue::kSplits || column >= 0);
  }

  const GemmParams& params_;
  const GemmTarget& target_;
  WarpCoord coord_;
  int first_row_;
  int tokens_;
  int expert_;
  int column_;
  float2 scales_[kPanels];
};

}  // namespace turnout::kernels
