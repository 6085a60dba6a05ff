// The kernels around the experts' GEMMs: their compile-time choices, and their launches.
#pragma once

#include "backend/common/layer.hpp"
#include "backend/cuda/kernels/moe/params.cuh"
#include "backend/cuda/plan/problem.hpp"
#include "base/arena.hpp"
#include "runtime/kernel.hpp"

namespace turnout::gpu {

/// The type of the hidden activations and of each expert's output. They can be far outside float16
/// where the layer's input and result are not.
inline constexpr DType kIntermediateType = DType::BFloat16;

/// Expert counts share a kernel up to the next power of two.
[[nodiscard]] int expert_capacity(i64 experts);
/// The blocks that sort so many slots.
[[nodiscard]] int sort_blocks(i64 slots, const plan::Hardware& hardware);
/// Sets `block_slots`, and returns the blocks to launch.
[[nodiscard]] int share_slots(kernels::SortParams& params, const plan::Hardware& hardware);

/// Whether so many slots are sorted sooner if a launch before counts them.
[[nodiscard]] bool counts_first(i64 slots);
/// The most blocks of such a sort.
[[nodiscard]] int counting_blocks(i64 slots);
[[nodiscard]] kernels::BlockCounts take_block_counts(Arena& arena, i64 slots, i64 experts);
/// Whether one cluster selects and sorts sooner than two launches do.
[[nodiscard]] bool selects_in_sort(i64 experts, i64 tokens, const plan::Hardware& hardware);

struct SelectKernel {
  i64 experts;
  backend::Scoring scoring;

  [[nodiscard]] cuda::KernelSource source() const;
  bool operator==(const SelectKernel&) const = default;
};

struct SortKernel {
  i64 experts;  ///< Including a shared expert, if the sort takes it.
  backend::RowSource rows = backend::RowSource::Local;
  // For local rows. With either, the kernel takes GivenSortParams.
  bool maps_ids = false;
  bool adds_shared_slot = false;

  [[nodiscard]] cuda::KernelSource source() const;
};

[[nodiscard]] SelectKernel select_kernel(const backend::ExpertsOp& op);
[[nodiscard]] SortKernel sort_kernel(const backend::ExpertsOp& op);

struct SelectAndSortKernel {
  SelectKernel select;
  i64 sorted_experts;

  [[nodiscard]] cuda::KernelSource source() const;
};

// The types that give a fused layer its slots.
[[nodiscard]] std::string fused_routing(const SelectKernel& select);
[[nodiscard]] std::string fused_routing(const SortKernel& sort);

struct PermuteKernel {
  [[nodiscard]] static cuda::KernelSource source();
};

struct CombineKernel {
  DType dtype;
  int token_slots;
  bool counted = false;  ///< Whether it reads the number of tokens on the device.

  [[nodiscard]] cuda::KernelSource source() const;
};

void launch(const cuda::Kernel& kernel, const kernels::SelectParams& params, Stream stream);
void launch(const cuda::Kernel& kernel, kernels::SelectAndSortParams params, Stream stream);
void launch(const cuda::Kernel& kernel, const kernels::PermuteParams& params, Stream stream);
void launch(const cuda::Kernel& kernel, const kernels::CombineParams& params, Stream stream);

}  // namespace turnout::gpu
