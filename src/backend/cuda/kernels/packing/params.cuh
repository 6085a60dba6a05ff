// What the host passes to the kernels that pack and unpack weights.
#pragma once

#include "quant/packing.hpp"

namespace turnout::kernels {

/// One thread for each step of each pair of a chunk's rows.
inline constexpr int kPackThreads = quant::kPanelRows / 2 * quant::kChunkSteps;
/// The chunks that a block packs in one go, over which it spreads the cost of finding its rows.
inline constexpr int kPackSpanChunks = 16;

enum class PackStage : int { Survey, RowScales, Steps };

struct PackParams {
  PackStage stage;
  quant::RowRun run;
  quant::Layout layout;
  u8* packed;
  quant::Findings* found;
};

/// The fields of `PackParams` that a kernel is compiled for. With the branches on them gone, it
/// needs a third of the registers, and its loads overlap.
struct PackConstants {
  quant::Encoding encoding;
  int group_size;
  quant::NumberType values;
  quant::NumberType scales;
  quant::ScaleType rounding;
  bool scales_in_pieces;
  bool has_offsets;  ///< Whether a coded source has any.
  quant::NumberType offsets;
  /// Whether the run is regular, and its source is in pieces or packed like the result.
  bool regular;

  friend constexpr bool operator==(const PackConstants&, const PackConstants&) = default;
};

struct MaximaParams {
  quant::RowSource dense;
  i64 tiles;
};

struct DequantizeParams {
  quant::PackedWeight weight;
  float* out;
};

}  // namespace turnout::kernels
