#pragma once

#include "backend/common/lookup.hpp"
#include "backend/cuda/kernel_store.hpp"
#include "runtime/kernel.hpp"

namespace turnout::gpu {

struct LookupKernel {
  quant::Encoding encoding;

  [[nodiscard]] cuda::KernelSource source() const;
  bool operator==(const LookupKernel&) const = default;
};

void look_up(const KernelStore& store, const backend::Lookup& lookup, Stream stream);

}  // namespace turnout::gpu
