#pragma once

#include "backend/cuda/plan/problem.hpp"
#include "backend/cuda/plan/tiles.hpp"

namespace turnout::plan {

/// The cost model's constants, as `sweep --fit` finds them from an H100's and an H200's times. They
/// are cycles unless they say otherwise. A unit is one chunk of one panel; a row is one token's
/// results for one panel.
struct CostConstants {
  // A launch.
  double launch = 1180;
  double tile_look_up = 2660;  ///< Where the weights cannot load early.
  double alone = 657;  ///< If it fills the SMs, so that PDL cannot start the next kernel early.
  /// The weight of the case in which one SM gets an extra block while another is idle.
  double crowding = 0.085;
  /// The weight of the case in which the previous kernel still holds SMs, so that the blocks pile
  /// up on those that are free first.
  double piling = 0.8;
  double tail = 0.4;  ///< How near a last round comes to the memory time of a full one.
  double bandwidth =
      1.19;  ///< A multiple of the nominal bandwidth. Above 1, it offsets `memory_norm`.

  // A unit, when the SM has enough warps.
  double wgmma_token = 1.82;
  double mma_token = 2.21;
  double decode_4bit = 104;
  double decode_int8 = 159;
  double decode_plain = 30;
  double thread_feed_token = 1.87;  ///< Shared by the block's panels.
  double overlap = 1.35;            ///< The norm that joins the tensor cores' time and the rest.
  double long_stage_gain = 15;      ///< For experts, with mma.sync and four chunks a stage.

  // A warpgroup that runs alone.
  double wgmma_latency = 0.654;  ///< A multiple of the above.
  double mma_latency = 0.52;
  double stage = 114;
  double batch = 35;

  // Feeding an SM.
  double bytes_per_cycle = 44.2;
  double ring_lap = 1190;

  // A work tile.
  double work_tile = 1950;
  double direct_row = 6.66;
  double staged_row = 1.9;
  double split = 1780;  ///< Such a block starts with an empty ring.
  double cluster_split = 410;
  double split_row = 13.7;
  double rank = 50;       ///< For each block of the cluster.
  double sent_row = 0.5;  ///< The same.

  // The norms that join the time of arithmetic with that of latency, of feeding and of memory.
  double latency_norm = 2.32;
  double feed_norm = 5.49;
  double memory_norm = 2.35;

  // The 8-bit operand, as its counterparts above.
  double fp8_token = 1.04;
  double fp8_narrow_4bit = 162;
  double fp8_narrow_8bit = 168;
  double fp8_direct = 80;
  double fp8_rescale_token = 0.28;  ///< For block scales.
  double fp8_row = 2.4;
};

/// The time that a plan should take, in seconds.
[[nodiscard]] double estimate(const GemmProblem& problem, const GemmPlan& plan,
                              const Hardware& hardware);

/// What it costs to copy a GEMM's rows into sorted order first, and to read them from there.
[[nodiscard]] double permute_seconds(const GemmProblem& problem, const Hardware& hardware);

/// What it costs to quantize a GEMM's rows first, into sorted order if they are gathered.
[[nodiscard]] double quantize_seconds(const GemmProblem& problem, const Hardware& hardware);

/// What it costs to decode a GEMM's weight to E4M3 first.
[[nodiscard]] double predecode_seconds(const GemmProblem& problem, const Hardware& hardware);

/// `estimate`, for fitting: `tiles` is `expected_tiles` of the plan.
[[nodiscard]] double estimate(const GemmProblem& problem, const GemmPlan& plan,
                              const Hardware& hardware, const Tiles& tiles,
                              const CostConstants& constants);

}  // namespace turnout::plan
