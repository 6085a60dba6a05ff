// The seam between the code that every processor runs and the code built for one instruction set.
#pragma once

#include <cstddef>
#include <span>

#include "base/integers.hpp"
#include "quant/layout.hpp"
#include "turnout/tensor.hpp"

namespace turnout::cpu {

inline constexpr int kCacheLineBytes = 64;

inline constexpr int kMaxStagedChunkBytes = quant::kChunkColumns * sizeof(float) + 48;

/// One token's sums for the rows of one panel.
using PanelSums = float[quant::kPanelRows];

/// The product of one panel with a few tokens, before row scales.
struct PanelProduct {
  const u8* panel = nullptr;
  i64 chunks = 0;
  std::span<const std::byte* const> tokens;  ///< Each token's staged activations.
  PanelSums* sums = nullptr;                 ///< One per token, overwritten.
};

inline constexpr int kFloatDepth = 64;

/// sums += a b, for operands that are floats already. `b` and `sums` are aligned to cache lines.
struct FloatProduct {
  const float (*a)[kFloatDepth] = nullptr;
  const PanelSums* b = nullptr;
  int rows = 0;
  int depth = 0;
  PanelSums* sums = nullptr;
};

/// Whole chunks of two neighbouring rows, times their row scales, as bfloat16 or float32.
struct PairDecoding {
  const u8* first_chunk = nullptr;
  i64 chunks = 0;
  int pair = 0;  ///< Within its panel.
  float row_scales[2] = {};
  std::byte* rows[2] = {};
  bool bfloat16 = false;
};

/// The vector code for one encoding and one activation type. A token's sums do not depend on the
/// other tokens of a product.
struct Kernel {
  int staged_chunk_bytes = 0;
  /// Puts one chunk of activations in the order and the precision in which `multiply` reads them.
  void (*stage)(const float* values, std::byte* staged) = nullptr;
  void (*multiply)(const PanelProduct& product) = nullptr;
  /// Every kernel for float32 activations has it.
  void (*multiply_floats)(const FloatProduct& product) = nullptr;
  /// Those for float32 activations have it, if their codes are quantized and signed.
  void (*decode)(const PairDecoding& decoding) = nullptr;
};

using KernelSource = Kernel (*)(const quant::Encoding& encoding, DType activations);

Kernel portable_kernel(const quant::Encoding& encoding, DType activations);
#ifdef __x86_64__
Kernel avx2_kernel(const quant::Encoding& encoding, DType activations);
Kernel avx512_kernel(const quant::Encoding& encoding, DType activations);
Kernel avx512bf16_kernel(const quant::Encoding& encoding, DType activations);
// These round activations to 8 bits. A kernel is empty if they cannot multiply its codes as bytes.
Kernel avx2_byte_kernel(const quant::Encoding& encoding, DType activations);
Kernel avx512vnni_byte_kernel(const quant::Encoding& encoding, DType activations);
#endif

}  // namespace turnout::cpu
