// The kernels around an MoE layer's GEMMs: their sources, and their launches.
#pragma once

#include "base/rows.hpp"
#include "cuda/kernel.hpp"
#include "kernels/moe/params.cuh"
#include "plan/problem.hpp"

namespace turnout::gpu {

/// Expert counts share a kernel up to the next power of two.
[[nodiscard]] int expert_capacity(i64 experts);
/// Sets `block_slots`, and returns the blocks to launch.
[[nodiscard]] int share_slots(kernels::SortParams& params, const plan::Hardware& hardware);

[[nodiscard]] cuda::KernelSource select_source(i64 experts, format::Scoring scoring);
[[nodiscard]] cuda::KernelSource sort_source(i64 experts);
/// `sorted` counts a shared expert too, if the sort takes it.
[[nodiscard]] cuda::KernelSource select_and_sort_source(i64 experts, format::Scoring scoring,
                                                        i64 sorted);
[[nodiscard]] cuda::KernelSource spread_source();
[[nodiscard]] cuda::KernelSource combine_source(DType dtype, int token_slots);

/// Whether one cluster selects and sorts sooner than two launches do.
[[nodiscard]] bool selects_in_sort(i64 experts, i64 tokens, const plan::Hardware& hardware);

void launch(const cuda::Kernel& kernel, const kernels::SelectParams& params, Stream stream);
/// Chooses `block_slots` itself.
void launch(const cuda::Kernel& kernel, kernels::SortParams params, const plan::Hardware& hardware,
            Stream stream);
void launch(const cuda::Kernel& kernel, kernels::SelectAndSortParams params, Stream stream);
void launch(const cuda::Kernel& kernel, const kernels::SpreadParams& params, Stream stream);
void launch(const cuda::Kernel& kernel, const kernels::CombineParams& params, Stream stream);

}  // namespace turnout::gpu
