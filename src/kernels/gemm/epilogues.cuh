// Epilogues, and the writer that applies one. An epilogue makes each output from `kInputs` sums,
// which come from the same place in that many equal runs of weight panels.
#pragma once

#include "base/integers.hpp"
#include "format/tiling.hpp"
#include "kernels/gemm/params.cuh"
#include "kernels/gemm/row_maps.cuh"

namespace turnout::kernels {

struct Store {
  static constexpr int kInputs = 1;
  static constexpr bool kFloat32 = false;

  __device__ static float apply(const float (&sums)[1]) { return sums[0]; }
};

struct StoreFloat32 : Store {
  static constexpr bool kFloat32 = true;
};

struct SwiGlu {
  static constexpr int kInputs = 2;
  static constexpr bool kFloat32 = false;

  __device__ static float apply(const float (&sums)[2]) {
    return __fdividef(sums[0], 1 + __expf(-sums[0])) * sums[1];
  }
};

/// Which panel each of a block's slots holds. The inputs of one output take neighbouring slots, so
/// they meet in one thread's registers.
template <class Gemm>
class PanelMap {
 public:
  __device__ PanelMap(const GemmParams& params, const Work& work)
      : run_panels_(params.panels / kInputs),
        first_(work.row_block * (kSlots / kInputs)),
        expert_start_(i64{work.tile.expert} * params.panels) {}

  __device__ int used_slots() const { return min(kSlots, (run_panels_ - first_) * kInputs); }
  __device__ int output_panel(int slot) const { return first_ + slot / kInputs; }
  /// Counted from the first expert's first panel.
  __device__ i64 weight_panel(int slot) const {
    return expert_start_ + slot % kInputs * run_panels_ + output_panel(slot);
  }

 private:
  static constexpr int kInputs = Gemm::Epilogue::kInputs;
  static constexpr int kSlots = Gemm::kTiling.panels();
  static_assert(Gemm::kTiling.group_panels % kInputs == 0);

  int run_panels_;
  int first_;
  i64 expert_start_;
};

/// A math thread's place in its block.
struct Seat {
  int k_group;
  int row_group;
  int tile;
  int lane;
};

/// Stores a thread's sums straight from registers. Eight lanes cover a token's 16 neighbouring
/// outputs, a whole 32-byte sector, so no pass through shared memory and no barrier is needed.
template <class Gemm>
class Writer {
 public:
  static constexpr int kPanels = Gemm::kTiling.group_panels;

  /// Made before the main loop, which hides the latency of its loads.
  __device__ Writer(const GemmParams& params, const Work& work, const Seat& seat)
      : params_(params), tile_(work.tile), lane_token_(seat.lane % 4 * 2) {
    const PanelMap<Gemm> map(params, work);
    const int first_slot = seat.row_group * kPanels;
    const int row = seat.tile * format::kTileRows + seat.lane / 4 * 2;
    column_ = map.output_panel(first_slot) * format::kPanelRows + row;
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      const int slot = min(first_slot + panel, map.used_slots() - 1);
      scales_[panel] = __ldcg(reinterpret_cast<const float2*>(
          params.row_scales + map.weight_panel(slot) * format::kPanelRows + row));
    }
  }

  /// Calls `visit(write)`, where `write(fragment, sums)` stores one fragment, and `sums(panel)`
  /// points at that panel's four values.
  template <class Visit>
  __device__ void write_all(const Visit& visit) {
    float2 biases[kPanels];
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      scales_[panel].x *= Gemm::Decoder::kSumScale;
      scales_[panel].y *= Gemm::Decoder::kSumScale;
      biases[panel] = {bias(panel, 0), bias(panel, 1)};
    }
    u8* const out = static_cast<u8*>(params_.out) +
                    ((i64{tile_.first} + lane_token_) * params_.out_stride + column_) * kOutBytes;
    const i64 stride = params_.out_stride * kOutBytes;
    const bool paired = (reinterpret_cast<u64>(out) | stride) % (2 * kOutBytes) == 0 &&
                        column_ + (kOutputs - 1) * format::kPanelRows + 1 < params_.out_width;
    // Two copies of the loop, so that the usual one has no tests on columns.
    if (paired) {
      visit([&](int fragment, const auto& sums) {
        write<true>(out, stride, biases, fragment, sums);
      });
    } else {
      visit([&](int fragment, const auto& sums) {
        write<false>(out, stride, biases, fragment, sums);
      });
    }
  }

 private:
  using Epilogue = typename Gemm::Epilogue;
  static constexpr int kInputs = Epilogue::kInputs;
  static constexpr int kOutputs = kPanels / kInputs;
  static constexpr int kOutBytes = Epilogue::kFloat32 ? 4 : 2;

  __device__ float bias(int panel, int row) const {
    const int column = column_ + panel / kInputs * format::kPanelRows + row;
    if (params_.bias.data == nullptr || column >= params_.out_width) return 0;
    return params_.bias[panel % kInputs * params_.out_width + column];
  }

  /// A fragment's values are (row 0, token 0), (row 0, token 1), (row 1, token 0), (row 1, token
  /// 1).
  template <bool kPaired, class Sums>
  __device__ void write(u8* out, i64 stride, const float2 (&biases)[kPanels], int fragment,
                        const Sums& sums) const {
#pragma unroll
    for (int next = 0; next < 2; ++next) {
      const int token = fragment * format::kFragmentTokens + next;
#pragma unroll
      for (int output = 0; output < kOutputs; ++output) {
        float even[kInputs];
        float odd[kInputs];
#pragma unroll
        for (int input = 0; input < kInputs; ++input) {
          const int panel = output * kInputs + input;
          even[input] = fmaf(sums(panel)[next], scales_[panel].x, biases[panel].x);
          odd[input] = fmaf(sums(panel)[2 + next], scales_[panel].y, biases[panel].y);
        }
        const int offset = output * format::kPanelRows;
        if (token < tile_.tokens - lane_token_) {
          store<kPaired>(out + token * stride + offset * kOutBytes, Epilogue::apply(even),
                         Epilogue::apply(odd), params_.out_width - column_ - offset);
        }
      }
    }
  }

  template <bool kPaired>
  __device__ static void store(u8* address, float even, float odd, int room) {
    if constexpr (Epilogue::kFloat32) {
      store_pair<kPaired>(reinterpret_cast<float*>(address), float2{even, odd}, room);
    } else {
      const u32 pair = Gemm::Half::pack(even, odd);
      if constexpr (kPaired) {
        *reinterpret_cast<u32*>(address) = pair;
      } else {
        const ushort2 halves = {static_cast<u16>(pair), static_cast<u16>(pair >> 16)};
        store_pair<false>(reinterpret_cast<u16*>(address), halves, room);
      }
    }
  }

  template <bool kPaired, class Element, class Pair>
  __device__ static void store_pair(Element* address, Pair pair, int room) {
    if constexpr (kPaired) {
      *reinterpret_cast<Pair*>(address) = pair;
    } else {
      if (room > 0) address[0] = pair.x;
      if (room > 1) address[1] = pair.y;
    }
  }

  const GemmParams& params_;
  TokenTile tile_;
  int lane_token_;
  int column_;
  float2 scales_[kPanels];
};

}  // namespace turnout::kernels
