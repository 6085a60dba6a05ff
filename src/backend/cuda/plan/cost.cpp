#include "backend/cuda/plan/cost.hpp"

#include <algorithm>
#include <cmath>

namespace turnout::plan {
namespace {

using kernels::Loop;
using kernels::Tiling;

/// The launch of a permute. It counts the host's time too, so that small batches do without.
constexpr double kLaunchSeconds = 8e-6;

/// A kernel that makes an 8-bit operand. Half of the constant is for the host's time.
double pass_seconds(double bytes, const Hardware& hardware) {
  constexpr double kShareOfBandwidth = 0.85;
  return 4e-6 + bytes / (kShareOfBandwidth * hardware.memory_bytes_per_second);
}

/// Between the larger of two times and their sum, for work that overlaps in part.
double joined(double a, double b, double norm) {
  return std::pow(std::pow(a, norm) + std::pow(b, norm), 1 / norm);
}

/// A cluster must lie within one GPC. Of an H100's 132 SMs, eight join no cluster wider than two.
double usable_sms(const GemmPlan& plan, const Hardware& hardware) {
  if (plan.cluster <= 2) return hardware.sms;
  int blocks = 0;
  for (const int sms : {8, 16, 16, 16, 16, 16, 18, 18}) {
    blocks += sms * plan.tiling.blocks_per_sm / plan.cluster * plan.cluster;
  }
  return hardware.sms * blocks / (132.0 * plan.tiling.blocks_per_sm);
}

double decode_cycles(const quant::Encoding& encoding, kernels::Operand operand,
                     const CostConstants& constants) {
  if (operand == kernels::Operand::Fp8) {
    if (kernels::is_fp8_operand(encoding)) return constants.fp8_direct;
    return encoding.code_bits() < 8 ? constants.fp8_narrow_4bit : constants.fp8_narrow_8bit;
  }
  const int bits = encoding.code_bits();
  // In proportion to their instructions, for the widths whose codes cross words.
  if (bits < 8) return constants.decode_4bit * (bits > 4 ? 1.25 : (bits == 3 ? 1.1 : 1));
  return bits == 8 ? constants.decode_int8 : constants.decode_plain;
}

/// An expert that overflows a small tile costs about as much as if its weights were often read
/// again.
double matrices_read(const GemmProblem& problem, const Tiling& tiling, const Tiles& tiles) {
  constexpr double kShareReadAgain = 0.6;
  const bool small = problem.grouped && tiling.tokens <= 32;
  return std::lerp(tiles.experts, tiles.count, small ? kShareReadAgain : 0);
}

class Model {
 public:
  Model(const GemmProblem& problem, const GemmPlan& plan, const Tiles& tiles,
        const CostConstants& constants)
      : problem_(problem), plan_(plan), tiling_(plan.tiling), tiles_(tiles), k_(constants) {}

  /// The whole launch, if an SM gets `share` work tiles on average, and at most `work_tiles`.
  [[nodiscard]] double cycles(double share, int work_tiles, double memory_cycles) const {
    const int max_resident = tiling_.blocks_per_sm;
    // A last round may be full on some SMs and empty on others: persistent blocks keep their work
    // tiles whichever SM they share, and a wide cluster waits for one GPC to have room for it.
    if ((!plan_.splits_k() || plan_.cluster > 2) && work_tiles > max_resident)
      work_tiles = round_up(work_tiles, max_resident);
    const int rounds = (work_tiles - 1) / max_resident;
    const double round_memory = memory_cycles * max_resident / share;
    const double early_memory = std::min(memory_cycles, rounds * round_memory);
    // A last round with few blocks cannot use all the bandwidth.
    const double last_memory =
        std::lerp(memory_cycles - early_memory, round_memory, rounds > 0 ? k_.tail : 0);
    return k_.launch + (problem_.gathered ? k_.tile_look_up : 0) +
           (work_tiles >= max_resident ? k_.alone : 0) +
           joined(rounds * round_cycles(max_resident), early_memory, k_.memory_norm) +
           joined(round_cycles(work_tiles - rounds * max_resident), last_memory, k_.memory_norm);
  }

 private:
  /// The cycles that an SM takes for this many resident blocks, with one work tile each.
  [[nodiscard]] double round_cycles(int resident) const {
    const double chunks =
        round_up(ceil_div(problem_.weight.chunks(), plan_.cluster), tiling_.k_groups);
    const double compute = resident * chunks * chunk_cycles(resident) + work_tile_cycles(resident);
    const double laps = chunks / ((tiling_.stages - 1) * tiling_.stage_chunks());
    const double feed =
        std::max(resident * chunks * chunk_bytes() / k_.bytes_per_cycle, laps * k_.ring_lap);
    return joined(compute, feed, k_.feed_norm);
  }

  [[nodiscard]] bool fed_by_threads() const { return tiling_.feed == kernels::Feed::Threads; }
  [[nodiscard]] double tile_tokens() const { return problem_.rows / tiles_.count; }

  [[nodiscard]] double chunk_bytes() const {
    const double box_tokens = std::min<i64>(tiling_.tokens, problem_.rows);
    return tiling_.panels() * problem_.weight.encoding.chunk_bytes() +
           (fed_by_threads() ? tile_tokens() : box_tokens) * kernels::kTokenChunkBytes /
               tiling_.operand_steps();
  }

  [[nodiscard]] bool fp8() const { return tiling_.operand == kernels::Operand::Fp8; }

  [[nodiscard]] double token_cycles() const {
    if (!fp8()) return tiling_.loop == Loop::Wgmma ? k_.wgmma_token : k_.mma_token;
    const quant::Encoding& encoding = problem_.weight.encoding;
    const bool rescales = kernels::is_fp8_operand(encoding) && encoding.chunk_scales > 0;
    return k_.fp8_token + (rescales ? k_.fp8_rescale_token : 0);
  }

  [[nodiscard]] double chunk_cycles(double resident) const {
    const bool wgmma = tiling_.loop == Loop::Wgmma;
    const double tensor = tiles_.tile_n * token_cycles();
    const double feed = fed_by_threads() ? k_.thread_feed_token * tiling_.tokens : 0;
    const double decode =
        decode_cycles(problem_.weight.encoding, tiling_.operand, k_) + feed / tiling_.panels();
    const bool long_stages = !wgmma && problem_.grouped && tiling_.group_chunks >= 4;
    const double unit = joined(tensor, decode, k_.overlap) - (long_stages ? k_.long_stage_gain : 0);
    const double alone = tiling_.group_panels * unit * (wgmma ? k_.wgmma_latency : k_.mma_latency) +
                         k_.stage / tiling_.group_chunks +
                         (wgmma ? k_.batch * quant::kChunkSteps / tiling_.batch_steps : 0);
    return joined(tiling_.panels() * unit, alone / (resident * tiling_.k_groups), k_.latency_norm);
  }

  [[nodiscard]] double work_tile_cycles(int resident) const {
    const double rows = tiles_.tile_n * tiling_.panels();
    if (fp8()) return k_.work_tile + rows * k_.fp8_row;
    if (!plan_.splits_k())
      return k_.work_tile + rows * (tiling_.staged ? k_.staged_row : k_.direct_row);
    const double parts = rows * tiling_.k_groups;
    const double sending =
        k_.cluster_split + plan_.cluster * (k_.rank + resident * parts * k_.sent_row);
    return k_.work_tile + k_.split + parts * k_.split_row + (plan_.cluster > 1 ? sending : 0);
  }

  const GemmProblem& problem_;
  const GemmPlan& plan_;
  const Tiling& tiling_;
  const Tiles& tiles_;
  const CostConstants& k_;
};

}  // namespace

double estimate(const GemmProblem& problem, const GemmPlan& plan, const Hardware& hardware,
                const Tiles& tiles, const CostConstants& constants) {
  const Model model(problem, plan, tiles, constants);
  const double bytes =
      matrices_read(problem, plan.tiling, tiles) * problem.weight.bytes() / problem.weight.experts +
      2.0 * problem.rows * problem.weight.rows / problem.inputs;
  const double memory_cycles =
      bytes / (hardware.memory_bytes_per_second * constants.bandwidth) * hardware.clock_hertz;
  const double tile_blocks = row_blocks(problem, plan.tiling) * plan.cluster;

  // The busiest SM decides, and one tile more or less can be a whole further wave.
  double cycles = 0;
  for (const double count : {tiles.count - tiles.deviation, tiles.count + tiles.deviation}) {
    const double share = std::max(count, 1.0) * tile_blocks / usable_sms(plan, hardware);
    const int work_tiles = static_cast<int>(std::clamp(std::ceil(share - 1e-6), 1.0, 1e9));
    const int max_resident = plan.tiling.blocks_per_sm;
    double own = model.cycles(share, work_tiles, memory_cycles);
    if (work_tiles < max_resident && (problem.follows_gemm || 2 * share > max_resident)) {
      own = std::lerp(own, model.cycles(share, max_resident, memory_cycles), constants.piling);
    } else if (work_tiles < max_resident && work_tiles - share < 0.2) {
      own = std::lerp(own, model.cycles(share, work_tiles + 1, memory_cycles), constants.crowding);
    }
    cycles += own;
  }
  return cycles / 2 / hardware.clock_hertz;
}

double estimate(const GemmProblem& problem, const GemmPlan& plan, const Hardware& hardware) {
  return estimate(problem, plan, hardware, expected_tiles(problem, plan, hardware), {});
}

double permute_seconds(const GemmProblem& problem, const Hardware& hardware) {
  const double bytes = 2.0 * problem.weight.columns * problem.rows * (1.5 + 1.0 / problem.top_k);
  return kLaunchSeconds + bytes / hardware.memory_bytes_per_second;
}

double quantize_seconds(const GemmProblem& problem, const Hardware& hardware) {
  const double reads = problem.gathered ? 1.0 / problem.top_k : 1;
  return pass_seconds((1 + 2 * reads) * problem.weight.columns * problem.rows, hardware);
}

double predecode_seconds(const GemmProblem& problem, const Hardware& hardware) {
  const quant::Layout& weight = problem.weight;
  return pass_seconds(weight.bytes() + 1.0 * weight.rows * weight.columns, hardware);
}

}  // namespace turnout::plan
