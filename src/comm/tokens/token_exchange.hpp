#pragma once

#include <memory>
#include <string_view>
#include <vector>

#include "base/arena.hpp"
#include "comm/device_comm_state.hpp"
#include "comm/kernels/token_params.hpp"
#include "runtime/kernel.hpp"

namespace turnout::comm {

[[nodiscard]] std::vector<cuda::KernelSource> token_sources();

/// The windows through which tokens go to their experts' ranks and come back.
class TokenExchange {
 public:
  enum class Step : u8 {
    Send,
    SendSlots,
    AwaitTokens,
    Deliver,
    ReturnRows,
    AwaitReturns,
    Sum,
    SumSlots
  };

  /// Collective.
  TokenExchange(detail::CommState& state, i64 row_bytes, int top_k, i64 max_tokens,
                std::string_view operation);

  /// Collective. The one of these sizes that every rank still has, or else a new one.
  [[nodiscard]] static std::shared_ptr<TokenExchange> shared(detail::CommState& state,
                                                             i64 row_bytes, int top_k,
                                                             i64 max_tokens,
                                                             std::string_view operation);

  /// Only the windows, the layout and the device communicator are filled in.
  [[nodiscard]] const TokenParams& params() const { return params_; }

  /// Memory in which a CPU rank works on what has arrived, one layer at a time. Pages are committed
  /// on first use.
  void reserve_host_scratch(std::size_t bytes);
  [[nodiscard]] Arena host_scratch() const { return Arena(host_scratch_.get()); }

  /// The types are for sums: the result's, and that of its terms. A failure is left for the
  /// communicator's `check`.
  void run(Step step, const TokenParams& params, Stream stream, DType dtype = DType::Float32,
           DType partial = DType::Float32) const;

 private:
  std::vector<const cuda::Kernel*> kernels_;  ///< Empty on a CPU.
  std::shared_ptr<detail::Registration> window_;
  std::shared_ptr<detail::Registration> net_buffer_;
  std::shared_ptr<detail::DeviceCommState> device_comm_;
  TokenParams params_;
  std::shared_ptr<void> host_scratch_;
  std::size_t host_scratch_bytes_ = 0;
};

}  // namespace turnout::comm
