// The seam between the code that every processor runs and the code built for one instruction set.
#pragma once

#include <cstddef>
#include <span>

#include "base/integers.hpp"
#include "format/layout.hpp"
#include "turnout/tensor.hpp"

namespace turnout::cpu {

inline constexpr int kCacheLineBytes = 64;

/// One token's sums for the rows of one panel.
using PanelSums = float[format::kPanelRows];

/// The product of one panel with a few tokens, before row scales.
struct PanelProduct {
  const u8* panel = nullptr;
  i64 chunks = 0;
  std::span<const std::byte* const> tokens;  ///< Each token's staged activations.
  PanelSums* sums = nullptr;                 ///< One per token, overwritten.
};

/// The vector code for one encoding and one activation type. A token's sums do not depend on the
/// other tokens of a product.
struct Kernel {
  int staged_chunk_bytes = 0;
  /// Puts one chunk of activations in the order and the precision in which `multiply` reads them.
  void (*stage)(const float* values, std::byte* staged) = nullptr;
  void (*multiply)(const PanelProduct& product) = nullptr;
};

using KernelSource = Kernel (*)(const format::Encoding& encoding, DType activations);

Kernel portable_kernel(const format::Encoding& encoding, DType activations);
#ifdef __x86_64__
Kernel avx2_kernel(const format::Encoding& encoding, DType activations);
Kernel avx512_kernel(const format::Encoding& encoding, DType activations);
Kernel avx512bf16_kernel(const format::Encoding& encoding, DType activations);
#endif

}  // namespace turnout::cpu
