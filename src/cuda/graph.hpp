#pragma once

#include <cstddef>
#include <functional>

#include "turnout/tensor.hpp"

struct CUgraphExec_st;

namespace turnout::cuda {

/// Work recorded once, to be replayed.
class Graph {
 public:
  /// Records what `enqueue` queues on `stream`, which is not the default stream. The capture is
  /// CUDA's strictest kind, so any call that is unsafe in a graph makes this throw.
  Graph(int device, Stream stream, const std::function<void()>& enqueue);
  ~Graph();
  Graph(const Graph&) = delete;
  Graph& operator=(const Graph&) = delete;

  void replay(Stream stream) const;

  /// How many launches, copies and fills were recorded.
  [[nodiscard]] std::size_t node_count() const noexcept { return node_count_; }

 private:
  int device_;
  CUgraphExec_st* executable_ = nullptr;
  std::size_t node_count_ = 0;
};

}  // namespace turnout::cuda
