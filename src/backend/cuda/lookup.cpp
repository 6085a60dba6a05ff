#include "backend/cuda/lookup.hpp"

#include <algorithm>

#include "backend/cuda/source.hpp"

namespace turnout::gpu {
namespace {

constexpr int kLookupThreads = 128;

}  // namespace

cuda::KernelSource LookupKernel::source() const {
  return kernel_source("turnout_lookup", "lookup/lookup.cuh", kLookupThreads, "Lookup",
                       concat("look_up<quant::Element(", static_cast<int>(element), ")>"), 0, 1);
}

void look_up(const KernelStore& store, const backend::Lookup& lookup, Stream stream) {
  const i64 blocks = ceil_div(lookup.tokens * lookup.row_steps(), kLookupThreads);
  cuda::launch(
      store.kernel(LookupKernel{lookup.table.layout.encoding.element}),
      {.blocks = static_cast<unsigned>(std::min(blocks, kMaxBlocks)), .threads = kLookupThreads},
      &lookup, stream);
}

}  // namespace turnout::gpu
