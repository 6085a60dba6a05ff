// A router and a set of experts, as the back ends take them.
#pragma once

#include <functional>
#include <optional>

#include "backend/common/epilogues.hpp"
#include "backend/common/gating.hpp"
#include "base/integers.hpp"
#include "base/rows.hpp"
#include "quant/layout.hpp"

namespace turnout::kernels {
struct SortParams;
}

namespace turnout::backend {

/// The largest layers that the routing kernels take.
inline constexpr int kMaxExperts = 4096;
inline constexpr int kMaxTopK = 32;
inline constexpr int kMaxGroups = 32;

/// What turns a token into `count` float32 logits.
struct LogitWeights {
  /// bfloat16 [parts * count, H]. Logit e is the sum of rows e, count + e, ...: up to three parts
  /// hold float32 weights exactly.
  quant::PackedWeight weight;
  i64 count = 1;
  const float* bias = nullptr;  ///< Null, or one for each padded row.

  [[nodiscard]] constexpr int parts() const { return static_cast<int>(weight.layout.rows / count); }
};

struct PackedRouter {
  LogitWeights logits;  ///< One for each expert, and then any gate of a shared expert.
  i64 experts = 0;
  int top_k = 0;
  Gating gating = {};
};

/// An expert that every token uses. Its weights are matrices, padded as the others' are.
struct SharedExpert {
  quant::PackedWeight first;
  quant::PackedWeight down;
  /// The sigmoid of its last logit multiplies the expert's output.
  std::optional<LogitWeights> gate = std::nullopt;
};

struct PackedExperts {
  /// With a gated activation [E, 2P, H], where P is the intermediate size rounded up to whole
  /// panels and up rows start at P. Otherwise [E, I, H] or [E, P, H].
  quant::PackedWeight first;
  quant::PackedWeight down;  ///< [E, H, I].
  Epilogue activation = Epilogue::SwiGlu;
  Clamp clamp = {};
  bool weights_on_input = false;  ///< Otherwise, routing weights multiply the experts' outputs.
  std::optional<SharedExpert> shared = std::nullopt;
  /// Null, or one for each padded row of that weight, and then zeros for one more expert.
  const float* first_bias = nullptr;
  const float* down_bias = nullptr;

  [[nodiscard]] constexpr i64 count() const { return down.layout.experts; }
  [[nodiscard]] constexpr i64 hidden() const { return down.layout.rows; }
  [[nodiscard]] constexpr i64 intermediate() const { return down.layout.columns; }

  /// Whether the shared expert has the others' size and formats, so that their GEMMs can take it as
  /// one more expert.
  [[nodiscard]] constexpr bool folds_shared() const {
    return shared && count() < kMaxExperts && shared->down.layout.columns == intermediate() &&
           shared->first.layout.encoding == first.layout.encoding &&
           shared->down.layout.encoding == down.layout.encoding;
  }
  /// The experts that those GEMMs take.
  [[nodiscard]] constexpr i64 grouped() const { return count() + (folds_shared() ? 1 : 0); }
};

/// Where the experts' rows come from, and where their results go.
enum class RowSource : u8 {
  /// The caller's tokens. Each gets its weighted sum.
  Local,
  /// Rows that other ranks have sent, which only the device can count. Each gets its weighted sum.
  Received,
  /// The same, read from records in this rank's window. Each slot's result goes, unweighted, to its
  /// owner's window. GPUs only.
  Windows,
};

/// What decides the kernels and the scratch of a call of `Backend::experts`.
struct ExpertsOp {
  const PackedExperts& experts;
  int top_k = 0;
  bool with_shared = false;  ///< Whether it adds the shared expert, which must then exist.
  /// If there is one, it chooses the experts, and its last logit is any gate of the shared expert.
  const PackedRouter* router = nullptr;
  /// Under expert parallelism, the experts of all ranks. Local rows then need an expert map.
  i64 global_experts = 0;
  RowSource source = RowSource::Local;

  [[nodiscard]] bool local() const { return source == RowSource::Local; }
  /// A token's choices, and then the shared expert.
  [[nodiscard]] int token_slots() const { return top_k + (with_shared ? 1 : 0); }
  /// The logits that the call computes first, or null.
  [[nodiscard]] const LogitWeights* logits() const {
    if (router != nullptr) return &router->logits;
    return with_shared && experts.shared->gate ? &*experts.shared->gate : nullptr;
  }
};

/// For rows that are not local.
struct Arrivals {
  const int* count = nullptr;  ///< On the device. `x` has room for the most that can arrive.
  i64 expected_tokens = 0;     ///< A guess at the tokens of all ranks, for choosing tiles.
  u64* totals = nullptr;       ///< Each expert's rows are added to these.
  /// For rows in windows, which have no `count`: launches the kernel that awaits and sorts them.
  std::function<void(const kernels::SortParams&)> sort = {};
};

struct ExpertsOperands {
  Rows x;
  /// Of x's type, or `Backend::partial_dtype`, which rows that are not local must use. In windows,
  /// it starts at the first rank's, and its stride is the unit of the records.
  Rows out;
  // Without a router or windows: int32 or int64 ids, and float32, float16 or bfloat16 weights.
  Rows ids = {};
  Rows weights = {};
  /// Each global id's local index. One outside the local experts adds nothing.
  const int* expert_map = nullptr;
  Arrivals arrivals = {};
};

}  // namespace turnout::backend
