// How a GEMM kernel walks the packed layout: the planner picks a Tiling, and the kernel takes it as
// a template argument. Freestanding: NVRTC compiles this header too.
#pragma once

#include "base/integers.hpp"
#include "quant/layout.hpp"

namespace turnout::kernels {

enum class Loop : u8 {
  Mma,    ///< mma.sync: few tokens, and any number on GPUs without wgmma.
  Wgmma,  ///< Pipelined wgmma: many tokens on Hopper.
  Gemv,   ///< mma.sync in a kernel of its own, which starts and ends sooner: very few tokens.
};

/// How activations reach shared memory.
enum class Feed : u8 {
  Threads,  ///< cp.async: any rows and any K, on any GPU.
  Tma,      ///< TMA: consecutive rows, and K in whole chunks.
};

/// The type that the tensor cores take.
enum class Operand : u8 {
  Half,  ///< That of the activations.
  /// Activations are E4M3 with a scale for each token. It needs wgmma, TMA and store warps.
  Fp8,
};

/// Whether a weight can be rounded to an 8-bit operand. With an offset of any size, a row's values
/// could lie anywhere in the decoder's range.
constexpr bool has_fp8_operand(const quant::Encoding& encoding) {
  const quant::ElementTraits traits = traits_of(encoding.element);
  return traits.is_quantized() && !traits.is_unsigned;
}

/// Whether a weight's codes are an 8-bit operand as they are.
constexpr bool is_fp8_operand(const quant::Encoding& encoding) {
  return encoding.element == quant::Element::E4M3 && encoding.has_float_scales();
}

/// What a weight becomes if it is decoded ahead of its GEMM.
inline constexpr quant::Encoding kPredecoded = {quant::Element::E4M3, quant::ScaleType::None, 0};

inline constexpr int kWarpThreads = 32;
/// A warpgroup has a warp for each tile of a panel.
inline constexpr int kGroupThreads = quant::kPanelTiles * kWarpThreads;
/// The tokens in one accumulator fragment.
inline constexpr int kFragmentTokens = 8;
/// One token's 16-bit activations for one chunk, which is the width of the 128-byte swizzle. An
/// 8-bit operand has two chunks in it.
inline constexpr int kTokenChunkBytes = quant::kChunkColumns * 2;
inline constexpr int kSwizzleAlignment = 8 * kTokenChunkBytes;

/// Where the 16-byte `piece` of a token's chunk sits in shared memory. It is wgmma's 128-byte
/// swizzle, which also keeps ldmatrix free of bank conflicts.
constexpr int swizzled_offset(int token, int piece) {
  return token * kTokenChunkBytes + (piece ^ token % 8) * 16;
}

struct Tiling {
  Loop loop = Loop::Mma;
  int tokens = 8;        ///< Tile N: the most tokens in a tile.
  int token_step = 8;    ///< Smaller tiles have a multiple of this many tokens.
  int row_groups = 1;    ///< Warpgroups side by side along N.
  int group_panels = 1;  ///< Panels for each of them.
  int k_groups = 1;      ///< Warpgroups that split K.
  int group_chunks = 1;  ///< Chunks for each of them in one stage.
  int batch_steps = 1;   ///< Steps in one wgmma commit.
  int stages = 2;
  int blocks_per_sm = 1;
  Feed feed = Feed::Threads;
  /// Whether store warps write 16-bit results, through shared memory. They are the producer warps
  /// that a TMA feed leaves idle beside wgmma.
  bool staged = false;
  Operand operand = Operand::Half;
  int items = 0;  ///< For the GEMV: the tiles whose partial sums a block has room for.

  /// The steps in one tensor-core instruction, and the chunks in one row of the swizzle.
  [[nodiscard]] constexpr int operand_steps() const { return operand == Operand::Fp8 ? 2 : 1; }
  /// Whether the warpgroups take turns at the tensor cores, with a whole stage for a batch.
  [[nodiscard]] constexpr bool takes_turns() const { return operand == Operand::Fp8; }
  [[nodiscard]] constexpr int panels() const { return row_groups * group_panels; }
  [[nodiscard]] constexpr int stage_chunks() const { return k_groups * group_chunks; }
  [[nodiscard]] constexpr int stage_tiles() const { return stage_chunks() / operand_steps(); }
  /// The next tile N below `tile_n` that has its own main loop, or 0. ptxas reserves
  /// registers for each wgmma loop, so only the three largest sizes and the half size have one.
  [[nodiscard]] constexpr int tile_below(int tile_n) const {
    if (loop == Loop::Mma || tile_n > tokens - 2 * token_step) return tile_n - token_step;
    const int half = round_up(tokens / 2, token_step);
    if (tile_n > half) return half;
    return serves_small_tiles() && tile_n > tokens / 3 ? tokens / 3 : 0;
  }
  /// Uneven routing leaves most experts far below the mean. This tiling has the registers for one
  /// more main loop, at a third of its size.
  [[nodiscard]] constexpr bool serves_small_tiles() const {
    return tokens == 96 && token_step == 16 && row_groups == 2;
  }
  /// Blocks that run together cover a band of token tiles, so both operands are reused from L2.
  [[nodiscard]] constexpr int band_tiles() const { return tokens > 160 ? 4 : 8; }
  [[nodiscard]] constexpr int fragments() const { return tokens / kFragmentTokens; }
  [[nodiscard]] constexpr int consumer_threads() const {
    return row_groups * k_groups * kGroupThreads;
  }
  /// One producer warp loads weights, and the others activations. With wgmma they form a whole
  /// warpgroup, the unit in which setmaxnreg moves registers.
  [[nodiscard]] constexpr int producer_threads() const {
    return loop == Loop::Mma && (tokens <= 16 || feed != Feed::Threads) ? 2 * kWarpThreads
                                                                        : kGroupThreads;
  }
  [[nodiscard]] constexpr int threads() const { return consumer_threads() + producer_threads(); }

  /// The registers that each thread starts with. An SM has four files of 16K, each serving whole
  /// warps in units of eight a thread.
  [[nodiscard]] constexpr int launch_registers() const {
    const int file_warps = ceil_div(threads() / kWarpThreads * blocks_per_sm, 4);
    const int registers = 16384 / (file_warps * kWarpThreads) / 8 * 8;
    return registers < 255 ? registers : 255;
  }
  [[nodiscard]] constexpr int block_registers() const { return launch_registers() * threads(); }
  [[nodiscard]] constexpr bool hands_over_registers() const {
    return loop == Loop::Wgmma && launch_registers() < 255;
  }
  [[nodiscard]] constexpr int consumer_registers() const {
    if (!hands_over_registers()) return launch_registers();
    const int producers_need =
        operand == Operand::Fp8 || (tokens > 160 && feed == Feed::Threads) ? 56 : 40;
    return (block_registers() - producers_need * producer_threads()) / consumer_threads() / 8 * 8;
  }
  [[nodiscard]] constexpr int producer_registers() const {
    return (block_registers() - consumer_registers() * consumer_threads()) / producer_threads() /
           8 * 8;
  }

  [[nodiscard]] constexpr int stage_bytes(const quant::Encoding& encoding) const {
    return stage_tiles() * tokens * kTokenChunkBytes +
           stage_chunks() * panels() * encoding.chunk_bytes();
  }
  [[nodiscard]] constexpr int staged_panels() const { return staged ? panels() : 0; }
  [[nodiscard]] constexpr int staged_scales() const { return operand == Operand::Fp8 ? tokens : 1; }
  /// With store warps, consumers take their work tiles from the producer, which is ahead.
  [[nodiscard]] constexpr int passed_tiles() const { return staged ? stages : 1; }
  [[nodiscard]] constexpr int shared_bytes(const quant::Encoding& encoding) const {
    const int barrier_bytes = (2 * stages + 3) * 8 + passed_tiles() * 16;
    const int staging_bytes = staged_panels() * tokens * kTokenChunkBytes + 2 * staged_scales();
    return round_up(stages * stage_bytes(encoding) + staging_bytes + barrier_bytes,
                    kSwizzleAlignment);
  }
  /// The partial accumulators that a block receives in split-K. They reuse the stages' memory.
  [[nodiscard]] constexpr int partial_bytes(int cluster) const {
    return k_groups * panels() * quant::kPanelRows * round_up(fragments(), cluster) *
           kFragmentTokens * 4;
  }

  friend constexpr bool operator==(const Tiling&, const Tiling&) = default;
};

/// Dense rows cut into tiles of `tile_n` tokens. The first `larger_tiles` have `step` more.
struct DenseCut {
  int tiles = 0;
  int tile_n = 0;
  int larger_tiles = 0;
  int step = 0;
};

}  // namespace turnout::kernels
