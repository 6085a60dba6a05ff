#pragma once

#include "backend/cuda/kernels/moe/params.cuh"
#include "comm/kernels/token_params.hpp"
#include "runtime/kernel.hpp"

namespace turnout::ops {

/// The kernel that waits for the tokens that land in a window, and sorts them by local expert.
class WindowSort {
 public:
  [[nodiscard]] static cuda::KernelSource source(i64 experts);

  /// Its blocks wait for other ranks, so it takes at most `sms`.
  WindowSort(int device, i64 experts, int sms);

  /// `tokens` is a guess at those of all the ranks.
  void launch(const comm::TokenParams& sent, const kernels::SortParams& sort, i64 tokens,
              bool follows_send, Stream stream) const;

 private:
  const cuda::Kernel* kernel_;
  int sms_;
};

}  // namespace turnout::ops
