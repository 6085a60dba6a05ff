#pragma once

#include "backend/cuda/kernels/gemm/params.cuh"
#include "backend/cuda/kernels/gemm/row_maps.cuh"
#include "base/integers.hpp"
#include "quant/layout.hpp"

namespace turnout::kernels {

/// The panel that each of a block's slots holds. The inputs of one output take neighbouring slots,
/// so they meet in one thread's registers, or else in the staging buffer. All of a warpgroup's
/// slots serve one target.
template <class Gemm>
class PanelMap {
 public:
  __device__ PanelMap(const GemmParams& params, const WorkTile& work)
      : params_(params),
        shared_(Gemm::Epilogue::kSharedExpert && work.tile.expert == params.shared_expert),
        expert_(shared_ ? 0 : work.tile.expert),
        first_place_(work.row_block * (Gemm::kTiling.panels() / kInputs)) {}

  __device__ const GemmTarget& target(int slot) const {
    int index = shared_;
    if constexpr (kSplits) {
#pragma unroll
      for (int next = 1; next < backend::kMaxTargets; ++next) {
        index +=
            first_place_ + slot / kGroupPanels * kGroupPanels >= params_.targets[next].first_place;
      }
    }
    return params_.targets[index];
  }

  __device__ bool holds(int slot) const { return output_panel(slot) < run_panels(slot); }
  /// The output column of a slot's first row, which is negative if that row is skipped.
  __device__ int first_column(int slot) const {
    return output_panel(slot) * quant::kPanelRows - (kSplits ? target(slot).skipped_rows : 0);
  }
  /// Counted from the first expert's first panel. No card has room for 2^32 chunks.
  __device__ u32 weight_panel(int slot) const {
    return expert_ * target(slot).panels + slot % kInputs * run_panels(slot) + output_panel(slot);
  }

 private:
  static constexpr bool kSplits = Gemm::Epilogue::kSplits;
  static constexpr int kInputs = Gemm::Epilogue::kInputs;
  static constexpr int kGroupPanels = Gemm::kTiling.group_panels;
  static_assert((Gemm::kTiling.operand == Operand::Fp8 ? Gemm::kTiling.panels() : kGroupPanels) %
                    kInputs ==
                0);
  static_assert(kInputs == 1 || !kSplits);

  __device__ int run_panels(int slot) const { return target(slot).panels / kInputs; }
  __device__ int output_panel(int slot) const {
    return first_place_ + slot / kInputs - (kSplits ? target(slot).first_place : 0);
  }

  const GemmParams& params_;
  bool shared_;
  u32 expert_;
  int first_place_;
};

}  // namespace turnout::kernels
