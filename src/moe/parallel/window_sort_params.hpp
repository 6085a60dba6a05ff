// Freestanding: NVRTC compiles this header too.
#pragma once

#include "backend/cuda/kernels/moe/params.cuh"
#include "comm/kernels/token_params.hpp"

namespace turnout::kernels {

struct WindowSortParams {
  comm::TokenParams tokens;
  SortParams sort;
  // In the layout's unit: from one owner's results to the next, and from one slot's to the next.
  int owner_units = 0;
  int slot_units = 0;
  /// Whether the previous kernel is the one that sends, whose end the sort need not wait for.
  bool follows_send = false;
};

}  // namespace turnout::kernels
