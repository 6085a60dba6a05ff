// Joins the sums of the warpgroups and cluster blocks that shared K. Each fragment has one owner,
// which adds the parts in a fixed order. A block that splits K has only one piece of work, so the
// parts can take the ring's memory.
#pragma once

#include "base/integers.hpp"
#include "format/tiling.hpp"
#include "kernels/gemm/epilogues.cuh"
#include "kernels/ptx/cluster.cuh"

namespace turnout::kernels {

template <class Gemm>
__device__ __forceinline__ void reduce_and_write(float4* shared, const typename Gemm::Sums& sums,
                                                 int tokens, const Seat& seat,
                                                 Writer<Gemm>& writer) {
  constexpr format::Tiling kTiling = Gemm::kTiling;
  constexpr int kPanels = kTiling.group_panels;
  constexpr int kPartThreads = kTiling.row_groups * format::kGroupThreads;
  const int ranks = ptx::cluster_size();
  const int rank_bits = __ffs(ranks) - 1;
  const int parts = ranks * kTiling.k_groups;
  const int fragments = ceil_div(tokens, format::kFragmentTokens);
  const auto slot = [&](int fragment, int part, int panel) {
    return shared + (((fragment >> rank_bits) * parts + part) * kPanels + panel) * kPartThreads +
           threadIdx.x % kPartThreads;
  };

  // Parts are pushed to their owner: a remote store costs no round trip, as a remote load would.
  ptx::sync_cluster<kTiling.math_threads()>();
  const int own_part = ptx::cluster_rank() * kTiling.k_groups + seat.k_group;
#pragma unroll
  for (int fragment = 0; fragment < kTiling.fragments(); ++fragment) {
    if (fragment >= fragments) break;
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      ptx::store_to_rank(slot(fragment, own_part, panel), fragment & (ranks - 1),
                         &sums[panel][fragment * 4]);
    }
  }
  ptx::sync_cluster<kTiling.math_threads()>();

  writer.write_all([&](const auto& write) {
    for (int fragment = seat.k_group * ranks + ptx::cluster_rank(); fragment < fragments;
         fragment += parts) {
      float totals[kPanels][4] = {};
#pragma unroll 2
      for (int part = 0; part < parts; ++part) {
#pragma unroll
        for (int panel = 0; panel < kPanels; ++panel) {
          const float4 values = *slot(fragment, part, panel);
          totals[panel][0] += values.x;
          totals[panel][1] += values.y;
          totals[panel][2] += values.z;
          totals[panel][3] += values.w;
        }
      }
      write(fragment, [&](int panel) { return totals[panel]; });
    }
  });
}

}  // namespace turnout::kernels
