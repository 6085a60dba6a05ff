// A run of launches as one graph, for callers whose limit is the host's time. A launch costs the
// host about 2.7 us, but new arguments for a node 0.2 us and the whole graph 1.5 us. The price is
// the GPU's: a graph does not overlap the kernels before and after it.
#pragma once

#include <functional>

#include "cuda/kernel.hpp"
#include "turnout/tensor.hpp"

struct CUfunc_st;

namespace turnout::cuda {

/// Equal for runs that launch the same kernels in the same order, with any arguments and grids.
struct RunKey {
  const void* owner = nullptr;
  int variant = 0;

  friend bool operator==(const RunKey&, const RunKey&) = default;
};

/// Has the effect of `enqueue`, which does nothing but `launch` on `stream`, and may be called more
/// than once.
void launch_as_graph(int device, RunKey key, Stream stream, const std::function<void()>& enqueue);

/// For `launch`: whether a run of this thread's has taken the launch into its graph.
[[nodiscard]] bool joins_graph(CUfunc_st* function, const LaunchShape& shape, unsigned shared_bytes,
                               void** arguments);

}  // namespace turnout::cuda
