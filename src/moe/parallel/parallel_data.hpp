#pragma once

#include <functional>
#include <optional>
#include <set>
#include <utility>

#include "backend/common/backend.hpp"
#include "moe/parallel/share.hpp"
#include "moe/parallel/token_traffic.hpp"
#include "moe/parallel/window_sort.hpp"

namespace turnout::detail {

/// The state of a ParallelMoE.
class ParallelData {
 public:
  /// `load` may throw on any rank, and then all do.
  [[nodiscard]] static ParallelMoE make(comm::Communicator& comm, const ParallelOptions& options,
                                        const std::function<ops::Share()>& load);
  static ParallelData& of(const ParallelMoE& layer) { return *layer.data_; }

  ParallelData(comm::Communicator& comm, const ParallelOptions& options,
               const std::function<ops::Share()>& load);

  /// A validated call. Without `ids` it is the whole layer.
  struct Batch {
    Rows x;
    Rows out;
    Rows ids = {};
    Rows weights = {};
    bool whole = true;
    i64 total_tokens = 0;
    Numerics numerics = {};
  };

  [[nodiscard]] std::size_t scratch_bytes(i64 tokens, DType dtype, const Numerics& numerics) const;
  void run(std::string_view operation, const Batch& batch, backend::Call call);
  void prepare(DType dtype, const Numerics& numerics);

  [[nodiscard]] std::vector<std::int64_t> expert_counts(bool reset, Stream stream) const;

  /// Collective, for comparison: from now on the rows are copied out of the windows and back in.
  void unfuse();

  [[nodiscard]] const ops::Share& share() const { return *share_; }
  [[nodiscard]] const ops::TokenTraffic& traffic() const { return traffic_; }

 private:
  struct Scratch;
  struct Copies;

  [[nodiscard]] const backend::PackedRouter& router() const {
    return RouterData::of(share().router()).packed;
  }
  /// For this rank's share of its device.
  [[nodiscard]] const backend::Backend& backend(const Numerics& numerics = {}) const;
  /// This rank's experts, on the rows that it receives.
  [[nodiscard]] backend::ExpertsOp own_experts() const;
  /// Their scratch, for the most rows that can arrive.
  [[nodiscard]] std::size_t experts_bytes(DType dtype, const Numerics& numerics) const;
  /// The bytes of a token as it travels in 8 bits, or 0 if it keeps its type.
  [[nodiscard]] i64 quantized_bytes(const Batch& batch) const;
  void steps(const Batch& batch, backend::Call call) const;
  void run_in_windows(const comm::TokenParams& params, const Batch& batch, bool follows_send,
                      backend::Arrivals arrivals, backend::Call call) const;
  void run_on_copies(const comm::TokenParams& params, const Batch& batch,
                     backend::Arrivals arrivals, backend::Call call) const;

  std::optional<ops::Share> share_;
  std::optional<Array> counts_;  ///< uint64, for each local expert.
  ops::TokenTraffic traffic_;
  int sms_;
  /// CPU ranks have no kernels to load, and keep their experts' scratch between calls.
  bool on_host_;
  bool fused_;  ///< Whether the experts read and write the windows themselves.
  std::optional<ops::WindowSort> window_sort_;
  std::set<std::pair<DType, Numerics>> prepared_;
};

}  // namespace turnout::detail
