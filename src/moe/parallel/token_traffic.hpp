#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string_view>
#include <vector>

#include "base/rows.hpp"
#include "comm/tokens/token_exchange.hpp"
#include "turnout/array.hpp"
#include "turnout/parallel.hpp"

namespace turnout::ops {

/// What the ranks agree on before they exchange tokens.
struct TrafficTerms {
  i64 experts = 0;
  i64 hidden = 0;
  int top_k = 0;
  i64 element_bytes = 0;
  u64 model = 0;
};

/// The side of dispatch and combine that a Dispatcher and a layer share.
class TokenTraffic {
 public:
  using Step = comm::TokenExchange::Step;

  /// Collective. `terms` may throw on any rank, and then all do.
  TokenTraffic(comm::Communicator& comm, std::string_view operation, const ParallelOptions& options,
               bool shares_windows, const std::function<TrafficTerms()>& terms);

  [[nodiscard]] comm::detail::CommState& comm_state() const { return *comm_state_; }
  [[nodiscard]] comm::TokenExchange& exchange() const { return *exchange_; }
  [[nodiscard]] Device device() const { return comm_state_->options.device; }
  [[nodiscard]] const TrafficTerms& terms() const { return terms_; }
  [[nodiscard]] i64 max_tokens() const { return max_tokens_; }
  [[nodiscard]] i64 max_received() const { return max_tokens_ * comm_state_->topology.size(); }
  [[nodiscard]] const std::vector<int>& local_experts() const { return local_experts_; }

  /// Fails the communicator, since the other ranks are already waiting.
  void refuse_too_many(std::string_view operation, i64 tokens) const;

  /// Runs the steps in order with the communicator's other work. On a CPU it throws if they failed.
  /// They count as `calls` calls.
  void enqueue(std::string_view operation, Stream stream, const std::function<void(Stream)>& steps,
               int calls = 1) const;

  [[nodiscard]] comm::TokenParams params(DType dtype, i64 tokens, bool by_slot = false,
                                         bool quantized = false) const;
  void send(comm::TokenParams params, const Rows& x, const Rows& ids, const Rows& weights,
            Stream stream) const;
  void receive(comm::TokenParams params, const Rows& rows, int* ids, float* weights, int* count,
               Stream stream) const;
  void give_back(comm::TokenParams params, const Rows& y, Stream stream) const;
  /// `addend` may have no data. Its dtype is that of the rows that come back, too.
  void sum(comm::TokenParams params, const Rows& out, const Rows& addend, Stream stream) const;

 private:
  std::shared_ptr<comm::detail::CommState> comm_state_;
  TrafficTerms terms_;
  i64 max_tokens_;
  u64 signature_ = 0;
  std::vector<int> local_experts_;
  std::optional<Array> locations_;
  std::shared_ptr<comm::TokenExchange> exchange_;
};

}  // namespace turnout::ops
