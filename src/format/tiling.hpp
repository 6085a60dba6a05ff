// How a GEMM kernel walks the packed layout: the planner picks a Tiling, and the kernel takes it as
// a template argument. Freestanding: NVRTC compiles this header too.
#pragma once

#include "base/integers.hpp"
#include "format/layout.hpp"

namespace turnout::format {

enum class Loop : u8 {
  Mma,    ///< mma.sync: few rows, and any count on GPUs without wgmma.
  Wgmma,  ///< Pipelined wgmma: many rows on Hopper.
};

inline constexpr int kWarpThreads = 32;
/// A warpgroup has a warp for each tile of a panel.
inline constexpr int kGroupThreads = kPanelTiles * kWarpThreads;
/// The tokens in one accumulator fragment.
inline constexpr int kFragmentTokens = 8;
/// One token's 16-bit activations for one chunk, which is the width of the 128-byte swizzle.
inline constexpr int kTokenChunkBytes = kChunkColumns * 2;
inline constexpr int kSwizzleAlignment = 8 * kTokenChunkBytes;

/// Where the 16-byte `piece` of a token's chunk sits in shared memory. It is wgmma's 128-byte
/// swizzle, which also keeps ldmatrix free of bank conflicts.
constexpr int swizzled_offset(int token, int piece) {
  return token * kTokenChunkBytes + (piece ^ token % 8) * 16;
}

struct Tiling {
  Loop loop = Loop::Mma;
  int tokens = 8;        ///< The tallest tile.
  int token_step = 8;    ///< A shorter tile runs at the next multiple of this.
  int row_groups = 1;    ///< Warpgroups side by side along N.
  int group_panels = 1;  ///< Panels for each of them.
  int k_groups = 1;      ///< Warpgroups that split K.
  int group_chunks = 1;  ///< Chunks for each of them in one stage.
  int batch_steps = 1;   ///< Steps in one wgmma commit.
  int stages = 2;
  int blocks_per_sm = 1;

  [[nodiscard]] constexpr int panels() const { return row_groups * group_panels; }
  [[nodiscard]] constexpr int stage_chunks() const { return k_groups * group_chunks; }
  [[nodiscard]] constexpr int fragments() const { return tokens / kFragmentTokens; }
  [[nodiscard]] constexpr int math_threads() const { return row_groups * k_groups * kGroupThreads; }
  /// One warp loads weights and the others activations. Beside wgmma they are a whole warpgroup,
  /// the unit in which registers can be handed over.
  [[nodiscard]] constexpr int loader_threads() const {
    return loop == Loop::Mma && tokens <= 16 ? 2 * kWarpThreads : kGroupThreads;
  }
  [[nodiscard]] constexpr int threads() const { return math_threads() + loader_threads(); }

  /// The registers that each thread starts with. An SM has four files of 16K, each serving whole
  /// warps in units of eight a thread.
  [[nodiscard]] constexpr int launch_registers() const {
    const int file_warps = ceil_div(threads() / kWarpThreads * blocks_per_sm, 4);
    const int registers = 16384 / (file_warps * kWarpThreads) / 8 * 8;
    return registers < 255 ? registers : 255;
  }
  [[nodiscard]] constexpr int loader_registers() const { return tokens > 128 ? 56 : 40; }
  [[nodiscard]] constexpr bool hands_over_registers() const {
    return loop == Loop::Wgmma && launch_registers() < 255;
  }
  [[nodiscard]] constexpr int math_registers() const {
    if (!hands_over_registers()) return launch_registers();
    const int pool = launch_registers() * threads() - loader_registers() * loader_threads();
    return pool / math_threads() / 8 * 8;
  }

  [[nodiscard]] constexpr int stage_bytes(const Encoding& encoding) const {
    return stage_chunks() * (tokens * kTokenChunkBytes + panels() * encoding.chunk_bytes());
  }
  [[nodiscard]] constexpr int shared_bytes(const Encoding& encoding) const {
    const int barrier_bytes = 2 * 8;
    return round_up(stages * (stage_bytes(encoding) + barrier_bytes), kSwizzleAlignment);
  }
  /// The partial sums that a block receives when K is split. They reuse the stages' memory.
  [[nodiscard]] constexpr int partial_bytes(int cluster) const {
    return k_groups * panels() * kPanelRows * round_up(fragments(), cluster) * kFragmentTokens * 4;
  }

  friend constexpr bool operator==(const Tiling&, const Tiling&) = default;
};

}  // namespace turnout::format
