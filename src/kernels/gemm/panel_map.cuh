#pragma once

#include "base/integers.hpp"
#include "format/layout.hpp"
#include "kernels/gemm/params.cuh"
#include "kernels/gemm/row_maps.cuh"

namespace turnout::kernels {

/// Which target a block serves, and which panel each of its slots holds. The inputs of one output
/// take neighbouring slots, so they meet in one thread's registers.
template <class Gemm>
class PanelMap {
 public:
  __device__ PanelMap(const GemmParams& params, const Work& work)
      : target_(params.targets[target_of(params, work)]),
        run_panels_(target_.panels / kInputs),
        first_((work.row_block - (kSplits ? target_.first_block : 0)) * (kSlots / kInputs)),
        expert_start_(is_shared(params, work) ? 0 : i64{work.tile.expert} * target_.panels) {}

  __device__ static int target_of(const GemmParams& params, const Work& work) {
    int index = is_shared(params, work);
    if constexpr (kSplits) {
#pragma unroll
      for (int next = 1; next < format::kMaxTargets; ++next) {
        index += work.row_block >= params.targets[next].first_block;
      }
    }
    return index;
  }

  __device__ const GemmTarget& target() const { return target_; }
  __device__ int used_slots() const { return min(kSlots, (run_panels_ - first_) * kInputs); }
  /// The output column of a slot's first row, which is negative if that row is skipped.
  __device__ int first_column(int slot) const {
    return output_panel(slot) * format::kPanelRows - (kSplits ? target_.skipped_rows : 0);
  }
  /// Counted from the first expert's first panel.
  __device__ i64 weight_panel(int slot) const {
    return expert_start_ + slot % kInputs * run_panels_ + output_panel(slot);
  }

 private:
  static constexpr bool kSplits = Gemm::Epilogue::kSplits;
  static constexpr int kInputs = Gemm::Epilogue::kInputs;
  static constexpr int kSlots = Gemm::kTiling.panels();
  static_assert(Gemm::kTiling.group_panels % kInputs == 0);

  __device__ static bool is_shared(const GemmParams& params, const Work& work) {
    return Gemm::Epilogue::kSharedExpert && work.tile.expert == params.shared_expert;
  }
  __device__ int output_panel(int slot) const { return first_ + slot / kInputs; }

  const GemmTarget& target_;
  int run_panels_;
  int first_;
  i64 expert_start_;
};

}  // namespace turnout::kernels
