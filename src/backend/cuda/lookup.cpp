#include "backend/cuda/lookup.hpp"

#include <algorithm>

#include "backend/cuda/kernels/lookup/params.cuh"
#include "backend/cuda/source.hpp"

namespace turnout::gpu {
namespace {

constexpr int kLookupThreads = 128;

/// With eight threads a row, a block reads whole tiles, and a thread finds its row once for many
/// steps. A few rows take more threads, to fill the GPU.
int lookup_lane_bits(const backend::Lookup& lookup) {
  constexpr i64 kFullGpu = i64{1} << 19;
  int bits = 3;
  while (lookup.tokens << bits < kFullGpu && i64{1} << bits < lookup.row_steps()) ++bits;
  return bits;
}

}  // namespace

cuda::KernelSource LookupKernel::source() const {
  return kernel_source("turnout_lookup", "lookup/lookup.cuh", kLookupThreads, "LookupParams",
                       "look_up<" + encoding_name(encoding) + ">", 0, 1);
}

void look_up(const KernelStore& store, const backend::Lookup& lookup, Stream stream) {
  const kernels::LookupParams params = {lookup, lookup_lane_bits(lookup)};
  const i64 blocks = ceil_div(params.threads(), kLookupThreads);
  cuda::launch(
      store.kernel(LookupKernel{lookup.table.layout.encoding}),
      {.blocks = static_cast<unsigned>(std::min(blocks, kMaxBlocks)), .threads = kLookupThreads},
      &params, stream);
}

}  // namespace turnout::gpu
