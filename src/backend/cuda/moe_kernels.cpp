#include "backend/cuda/moe_kernels.hpp"

#include <algorithm>
#include <bit>
#include <string>

#include "backend/cuda/source.hpp"

namespace turnout::gpu {
namespace {

using kernels::kWarpThreads;

constexpr int kSortWarps = kernels::kSortThreads / kWarpThreads;
constexpr int kMaxCluster = 8;

std::string selection(const SelectKernel& kernel) {
  return concat(expert_capacity(kernel.experts), ", backend::Scoring(",
                static_cast<int>(kernel.scoring), ")");
}

cuda::KernelSource sorting_source(const std::string& name, const std::string& header,
                                  const std::string& params, const std::string& function,
                                  int capacity) {
  return kernel_source(name, header, kernels::kSortThreads, params, function,
                       kernels::sort_shared_bytes(capacity), 1);
}

/// A thread for each piece of each token's row.
template <class Params>
void launch_by_piece(const cuda::Kernel& kernel, const Params& params, Stream stream) {
  launch_with_pdl(kernel,
                  i64{params.tokens} * ceil_div(params.row_pieces, kernels::kCombineThreads),
                  kernels::kCombineThreads, &params, stream);
}

}  // namespace

int expert_capacity(i64 experts) {
  return std::max(kWarpThreads, static_cast<int>(std::bit_ceil(static_cast<u64>(experts))));
}

int sort_blocks(i64 slots, const plan::Hardware& hardware) {
  return static_cast<int>(std::min<i64>(ceil_div(slots, kernels::kSortThreads), hardware.sms));
}

int counting_blocks(i64 slots) {
  return static_cast<int>(std::min<i64>(ceil_div(slots, 2 * kernels::kSortThreads), 128));
}

kernels::BlockCounts take_block_counts(Arena& arena, i64 slots, i64 experts) {
  return {arena.take<int>(counting_blocks(slots) * experts)};
}

bool counts_first(i64 slots) { return slots >= i64{16} << 10; }

int share_slots(kernels::SortParams& params, const plan::Hardware& hardware) {
  int blocks = sort_blocks(params.slots, hardware);
  if (params.blocks.counts != nullptr) blocks = std::min(blocks, counting_blocks(params.slots));
  params.block_slots = ceil_div(params.slots, blocks);
  return blocks;
}

cuda::KernelSource SelectKernel::source() const {
  return kernel_source("turnout_select", "moe/routing.cuh", kernels::kSelectThreads, "SelectParams",
                       "select<" + selection(*this) + ">");
}

cuda::KernelSource SortKernel::source() const {
  const int capacity = expert_capacity(experts);
  if (rows != backend::RowSource::Local) {
    return sorting_source("turnout_sort_received", "moe/received.cuh", "ReceivedSortParams",
                          concat("sort_received<", capacity, ">"), capacity);
  }
  if (maps_ids || adds_shared_slot) {
    return sorting_source(
        "turnout_sort_given", "moe/given_ids.cuh", "GivenSortParams",
        concat("sort_given<", capacity, ", ", maps_ids, ", ", adds_shared_slot, ">"), capacity);
  }
  return sorting_source("turnout_sort", "moe/routing.cuh", "SortParams",
                        concat("sort<", capacity, ">"), capacity);
}

cuda::KernelSource SelectAndSortKernel::source() const {
  const int capacity = expert_capacity(sorted_experts);
  return sorting_source("turnout_select_and_sort", "moe/routing.cuh", "SelectAndSortParams",
                        concat("select_and_sort<", selection(select), ", ", capacity, ">"),
                        capacity);
}

SelectKernel select_kernel(const backend::ExpertsOp& op) {
  return {op.experts.count(), op.router->gating.scoring};
}

SortKernel sort_kernel(const backend::ExpertsOp& op) {
  return {op.experts.grouped(), op.source, op.local() && op.global_experts > 0,
          op.with_shared && op.router == nullptr};
}

std::string fused_routing(const SelectKernel& select) {
  return concat("SelectedRouting<", selection(select), '>');
}

std::string fused_routing(const SortKernel& sort) {
  return concat("GivenRouting<", sort.maps_ids, ", ", sort.adds_shared_slot, '>');
}

cuda::KernelSource PermuteKernel::source() {
  return kernel_source("turnout_permute", "moe/permute.cuh", kernels::kCombineThreads,
                       "PermuteParams", "permute");
}

cuda::KernelSource CombineKernel::source() const {
  return kernel_source("turnout_combine", "moe/combine.cuh", kernels::kCombineThreads,
                       "CombineParams",
                       concat("combine<", half_name(dtype), ", ", token_slots, ", ", counted, ">"));
}

bool selects_in_sort(i64 experts, i64 tokens, const plan::Hardware& hardware) {
  // A warp for every token or two, and logits that fit the registers of so large a block.
  return tokens <= (hardware.clusters ? 2 * kMaxCluster : 1) * kSortWarps && experts <= 1024;
}

void launch(const cuda::Kernel& kernel, const kernels::SelectParams& params, Stream stream) {
  launch_with_pdl(kernel, ceil_div(params.tokens, kernels::kSelectThreads / kWarpThreads),
                  kernels::kSelectThreads, &params, stream);
}

void launch(const cuda::Kernel& kernel, kernels::SelectAndSortParams params, Stream stream) {
  const auto blocks =
      static_cast<unsigned>(std::min(ceil_div(params.select.tokens, kSortWarps), kMaxCluster));
  params.sort.block_slots = static_cast<int>(ceil_div(params.sort.slots, blocks));
  cuda::launch(kernel,
               {.blocks = blocks, .threads = kernels::kSortThreads, .cluster = blocks, .pdl = true},
               &params, stream);
}

void launch(const cuda::Kernel& kernel, const kernels::PermuteParams& params, Stream stream) {
  launch_by_piece(kernel, params, stream);
}

void launch(const cuda::Kernel& kernel, const kernels::CombineParams& params, Stream stream) {
  launch_by_piece(kernel, params, stream);
}

}  // namespace turnout::gpu
