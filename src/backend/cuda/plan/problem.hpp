#pragma once

#include <array>
#include <string>

#include "backend/common/epilogues.hpp"
#include "backend/cuda/kernels/tiling.hpp"
#include "base/integers.hpp"
#include "quant/layout.hpp"
#include "turnout/tensor.hpp"

namespace turnout::plan {

/// CUDA keeps this much shared memory for each resident block.
inline constexpr int kReservedSharedBytes = 1024;

struct Hardware {
  int sms = 0;  ///< A budget: it may be fewer than the card has.
  int shared_bytes_per_sm = 0;
  double memory_bytes_per_second = 0;
  double clock_hertz = 0;
  bool wgmma = false;
  bool clusters = false;
  bool tma = false;
};

/// The panels of each output of a product that is split. All are 0 if it is not.
using TargetPanels = std::array<i64, backend::kMaxTargets>;

struct GemmProblem {
  quant::Layout weight;
  /// Over all experts, among which the planner assumes them evenly likely.
  i64 rows = 0;
  /// Whether a sort decides the tiles, so that only a bound on their number is known.
  bool grouped = false;
  /// The accumulators that make one output: 2 for a gated activation.
  int inputs = 1;
  /// Whether a tile's rows lie apart in memory.
  bool gathered = false;
  bool float32_output = false;
  /// The rows of one token, which go to different experts.
  int top_k = 1;
  /// Whether it starts while another GEMM fills the card. Its blocks then pile up on the SMs that
  /// are free first.
  bool follows_gemm = false;
  TargetPanels targets = {};
  /// Whether there may be far more rows, so that only a persistent kernel will do.
  bool rows_are_a_guess = false;
  Numerics numerics = {};
  /// With Fp8, the rows have been quantized into consecutive memory.
  kernels::Operand operand = kernels::Operand::Half;
};

struct GemmPlan {
  kernels::Tiling tiling;
  int cluster = 1;  ///< Blocks that split K.
  /// Whether the weight is first decoded into the workspace. The tiling is then for that copy.
  bool predecodes = false;

  [[nodiscard]] bool splits_k() const { return cluster > 1 || tiling.k_groups > 1; }
  friend bool operator==(const GemmPlan&, const GemmPlan&) = default;
};

[[nodiscard]] std::string to_string(const GemmPlan& plan);

/// The blocks of panels that cover the weight's rows. No two targets share a warpgroup.
[[nodiscard]] i64 row_blocks(const GemmProblem& problem, const kernels::Tiling& tiling);
/// The most tiles of up to `tile_n` rows that any routing can make.
[[nodiscard]] i64 max_tiles(const GemmProblem& problem, int tile_n);
/// Cuts dense rows into nearly equal tiles. If the tiling has main loops for several sizes, it
/// makes more and smaller tiles, to fill the last wave.
[[nodiscard]] kernels::DenseCut cut_rows(const GemmProblem& problem, const GemmPlan& plan,
                                         const Hardware& hardware);
/// The blocks to launch. They are persistent, except that with split-K each takes one work tile.
[[nodiscard]] i64 grid_blocks(const GemmProblem& problem, const GemmPlan& plan,
                              const Hardware& hardware);

}  // namespace turnout::plan
