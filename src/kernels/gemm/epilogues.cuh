// Epilogues, and the writer that applies one. An epilogue makes each output from `kInputs` sums,
// which come from the same place in that many equal runs of weight panels.
#pragma once

#include "base/integers.hpp"
#include "format/tiling.hpp"
#include "kernels/gemm/params.cuh"
#include "kernels/gemm/ring.cuh"
#include "kernels/gemm/row_maps.cuh"
#include "kernels/ptx/pin.cuh"
#include "kernels/ptx/shared.cuh"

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

/// Finishes a thread's sums and stores them from its registers. Eight lanes cover a token's 16
/// neighbouring outputs, a whole 32-byte sector. Its addresses start from pinned values, or the
/// compiler would work them all out ahead of the main loop, and spill them.
template <class Gemm>
class Writer {
 public:
  static constexpr int kPanels = Gemm::kTiling.group_panels;

  /// Made before the main loop, which hides the latency of its loads.
  __device__ Writer(const GemmParams& params, const Work& work, const Seat& seat)
      : params_(params), seat_(seat), first_row_(work.tile.first), tokens_(work.tile.tokens) {
    const PanelMap<Gemm> map(params, work);
    const int first_slot = seat.row_group * kPanels;
    column_ = map.output_panel(first_slot) * format::kPanelRows + row();
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      const int slot = min(first_slot + panel, map.used_slots() - 1);
      scales_[panel] = __ldcg(reinterpret_cast<const float2*>(
          params.row_scales + map.weight_panel(slot) * format::kPanelRows + row()));
    }
  }

  /// Calls `visit(write)`, where `write(fragment, sums)` stores one fragment to global memory, and
  /// `sums(panel)` points at that panel's four values.
  template <class Visit>
  __device__ void write_all(const Visit& visit) const {
    u8* const out = static_cast<u8*>(params_.out) +
                    ((i64{first_row_} + lane_token()) * params_.out_stride + column_) * kOutBytes;
    i64 stride = params_.out_stride * kOutBytes;
    ptx::pin(stride);
    const auto write = [&]<bool kPaired>() {
      finish_all(visit, [&](int token, int output, float even, float odd) {
        const int offset = output * format::kPanelRows;
        if (token >= tokens_ - lane_token()) return;
        store<kPaired>(out + token * stride + offset * kOutBytes, even, odd,
                       params_.out_width - column_ - offset);
      });
    };
    // Two copies of the loop, so that the usual one has no tests on columns.
    if ((reinterpret_cast<u64>(out) | stride) % (2 * kOutBytes) == 0 &&
        column_ + (kOutputs - 1) * format::kPanelRows + 1 < params_.out_width) {
      write.template operator()<true>();
    } else {
      write.template operator()<false>();
    }
  }

  /// The same, into the ring's staging memory.
  template <class Visit>
  __device__ void stage_all(typename Gemm::Ring& ring, const Visit& visit) const {
    static_assert(!Epilogue::kFloat32);
    const u32 start = ptx::shared_address(ring.staging(seat_.row_group * kOutputs)) + row() % 8 * 2;
    u32 places[] = {start + format::swizzled_offset(lane_token(), row() / 8),
                    start + format::swizzled_offset(lane_token() + 1, row() / 8)};
    for (u32& place : places) ptx::pin(place);
    finish_all(visit, [&](int token, int output, float even, float odd) {
      ptx::store_shared(places[token % 2] + token / 8 * format::kSwizzleAlignment +
                            output * sizeof(ring.tiles[0]),
                        Gemm::Half::pack(even, odd));
    });
  }

 private:
  using Epilogue = typename Gemm::Epilogue;
  static constexpr int kInputs = Epilogue::kInputs;
  static constexpr int kOutputs = kPanels / kInputs;
  static constexpr int kOutBytes = Epilogue::kFloat32 ? 4 : 2;

  /// The first of this thread's two rows of a panel, and of its two tokens of a fragment.
  __device__ int row() const { return seat_.tile * format::kTileRows + seat_.lane / 4 * 2; }
  __device__ int lane_token() const { return seat_.lane % 4 * 2; }

  __device__ float bias(int panel, int row) const {
    const int column = column_ + panel / kInputs * format::kPanelRows + row;
    if (params_.bias.data == nullptr || column >= params_.out_width) return 0;
    return params_.bias[panel % kInputs * params_.out_width + column];
  }

  /// Calls `put(token, output, even, odd)` with the results of two neighbouring rows. `token`
  /// counts from `lane_token()`.
  template <class Visit, class Put>
  __device__ void finish_all(const Visit& visit, const Put& put) const {
    float2 scales[kPanels];
    float2 biases[kPanels];
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      scales[panel] = {scales_[panel].x * Gemm::Decoder::kSumScale,
                       scales_[panel].y * Gemm::Decoder::kSumScale};
      biases[panel] = {bias(panel, 0), bias(panel, 1)};
    }
    // A fragment holds two tokens of the even row, and then of the odd one.
    visit([&](int fragment, const auto& sums) {
#pragma unroll
      for (int next = 0; next < 2; ++next) {
#pragma unroll
        for (int output = 0; output < kOutputs; ++output) {
          float even[kInputs];
          float odd[kInputs];
#pragma unroll
          for (int input = 0; input < kInputs; ++input) {
            const int panel = output * kInputs + input;
            even[input] = fmaf(sums(panel)[next], scales[panel].x, biases[panel].x);
            odd[input] = fmaf(sums(panel)[2 + next], scales[panel].y, biases[panel].y);
          }
          put(fragment * format::kFragmentTokens + next, output, Epilogue::apply(even),
              Epilogue::apply(odd));
        }
      }
    });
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
  Seat seat_;
  int first_row_;
  int tokens_;
  int column_;
  float2 scales_[kPanels];
};

}  // namespace turnout::kernels
