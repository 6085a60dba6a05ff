// The seam between the code that every processor runs and the code built for one instruction set.
#pragma once

#include <cstddef>
#include <span>

#include "base/integers.hpp"
#include "quant/layout.hpp"
#include "turnout/tensor.hpp"

namespace turnout::cpu {

inline constexpr int kCacheLineBytes = 64;

inline constexpr int kMaxStagedChunkBytes = quant::kChunkColumns * sizeof(float) + 16;
/// The most chunks that one call stages.
inline constexpr int kStageChunks = 16;

/// One token's sums for the rows of one panel.
using PanelSums = float[quant::kPanelRows];

/// The product of one panel with a few tokens, before row scales.
struct PanelProduct {
  const u8* panel = nullptr;
  i64 chunks = 0;
  std::span<const std::byte* const> tokens;  ///< Each token's staged activations.
  PanelSums* sums = nullptr;                 ///< One per token, overwritten.
};

/// Weights are decoded once for each block of up to this many tokens.
inline constexpr int kBlockRows = 256;
/// Or this many, in a dense product whose kernel does not copy them.
inline constexpr int kMaxBlockRows = 512;
inline constexpr int kBlockPanels = 8;

/// What a thread needs for one block and up to `kBlockPanels` panels.
struct alignas(kCacheLineBytes) BlockMemory {
  PanelSums sums[kBlockPanels][kMaxBlockRows + 1];  ///< The odd count spreads them over cache sets.
  std::byte activations[kBlockRows * 2048];
  std::byte weights[64 * 1024];
};

/// The product of a few panels with many tokens, before row scales. It overwrites `memory->sums`.
struct BlockProduct {
  std::span<const u8* const> panels;
  i64 chunks = 0;
  std::span<const std::byte* const> tokens;
  BlockMemory* memory = nullptr;
  bool in_place = false;  ///< Whether the tokens are plain bfloat16, and not staged.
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

struct Kernel;
using KernelSource = Kernel (*)(const quant::Encoding& encoding, DType activations);

/// The vector code for one encoding and one activation type.
struct Kernel {
  int staged_chunk_bytes = 0;
  /// Puts chunks of activations in the order and the precision in which `multiply` reads them.
  void (*stage)(const float* values, i64 chunks, std::byte* staged) = nullptr;
  /// The same for any number of chunks of bfloat16. It is null unless that is quicker.
  void (*stage_bfloat16)(const u16* values, i64 chunks, std::byte* staged) = nullptr;
  /// A token's sums do not depend on the other tokens of a product.
  void (*multiply)(const PanelProduct& product) = nullptr;
  /// Every kernel for float32 activations has it.
  void (*multiply_floats)(const FloatProduct& product) = nullptr;
  /// Those for float32 activations have it, if their codes are quantized and signed.
  void (*decode)(const PairDecoding& decoding) = nullptr;
  /// It is faster from `expanded_tokens` on, and rounds otherwise. It may be null.
  void (*multiply_expanded)(const BlockProduct& product) = nullptr;
  int expanded_tokens = 0;
  int block_rows = kBlockRows;
  /// Whether `multiply_expanded` can read whole chunks of bfloat16 in place, to the same bits.
  bool reads_in_place = false;
  /// The kernels that keep 16 bits, if a product may take those instead.
  KernelSource exact = nullptr;

  [[nodiscard]] bool expands(i64 tokens) const {
    return multiply_expanded != nullptr && tokens >= expanded_tokens;
  }
};

/// Rounds activations to 8 bits where it can multiply the codes as bytes, and is `exact` elsewhere.
using ByteSource = Kernel (*)(const quant::Encoding& encoding, const Kernel& exact);

Kernel portable_kernel(const quant::Encoding& encoding, DType activations);
#ifdef __x86_64__
Kernel avx2_kernel(const quant::Encoding& encoding, DType activations);
Kernel avx512_kernel(const quant::Encoding& encoding, DType activations);
Kernel avx512bf16_kernel(const quant::Encoding& encoding, DType activations);
Kernel amx_kernel(const quant::Encoding& encoding, DType activations);
Kernel avx2_byte_kernel(const quant::Encoding& encoding, const Kernel& exact);
Kernel avx512vnni_byte_kernel(const quant::Encoding& encoding, const Kernel& exact);
Kernel amx_byte_kernel(const quant::Encoding& encoding, const Kernel& exact);
#endif

}  // namespace turnout::cpu
