// Expert parallelism: each rank holds some of a layer's experts, and brings its own tokens.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "turnout/comm.hpp"
#include "turnout/moe.hpp"

namespace turnout {

/// The ranks give the same.
struct ParallelOptions {
  /// The most that one rank brings to a call.
  std::int64_t max_tokens = 4096;
  /// Each expert's rank. By default the ranks take consecutive shares, the first ones one more.
  std::vector<int> placement = {};
  /// Of a Dispatcher's rows; or what a layer prepares for as it is made.
  DType dtype = DType::BFloat16;
};

/// The experts that `rank` holds, in the order of their local ids.
[[nodiscard]] std::vector<int> experts_of(int rank, int size, std::int64_t num_experts,
                                          const std::vector<int>& placement = {});

namespace detail {
class DispatcherData;
class ParallelData;
}  // namespace detail

/// What a dispatch brings, in order of sender and then of token. The tensors have room for the same
/// number of rows, and too little is an error on every rank.
struct Received {
  Tensor rows;     ///< [room, H]. Those from `count` on are left as they were.
  Tensor ids;      ///< int32 [room, top_k]: local ids, and -1 for the other slots and rows.
  Tensor weights;  ///< float32 [room, top_k].
  Tensor count;    ///< One int32.
};

/// Ties a combine to its dispatch.
struct DispatchHandle {
  std::uint64_t serial = 0;  ///< Private.
  std::int64_t tokens = 0;
};

/// Moves tokens to the ranks of their experts and results back, for callers with experts of their
/// own. Making one and each of its calls are collective, and a dispatch is combined before the
/// next. Tensors are matrices with contiguous rows. The calls need no workspace.
class Dispatcher {
 public:
  Dispatcher(comm::Communicator& comm, std::int64_t num_experts, std::int64_t hidden_size,
             int top_k, const ParallelOptions& options = {});

  /// Sends each row of x [T, H] once to each rank that holds any of its experts. `ids` is int32 or
  /// int64 [T, top_k], and one outside [0, E) is skipped. `weights` is float [T, top_k].
  [[nodiscard]] DispatchHandle dispatch(const Tensor& x, const Tensor& ids, const Tensor& weights,
                                        const Received& received, const Context& context = {});
  /// y has a row for each one received. `out` [T, H] gets each token's sum, in order of rank.
  void combine(const Tensor& y, const DispatchHandle& handle, const Tensor& out,
               const Context& context = {});

  // The same in halves, between which other work can overlap the transfer.
  [[nodiscard]] DispatchHandle send_dispatch(const Tensor& x, const Tensor& ids,
                                             const Tensor& weights, const Context& context = {});
  void receive_dispatch(const DispatchHandle& handle, const Received& received,
                        const Context& context = {});
  void send_combine(const Tensor& y, const DispatchHandle& handle, const Context& context = {});
  void receive_combine(const DispatchHandle& handle, const Tensor& out,
                       const Context& context = {});

  [[nodiscard]] std::int64_t hidden_size() const noexcept;
  [[nodiscard]] int top_k() const noexcept;
  /// The most rows that can arrive.
  [[nodiscard]] std::int64_t max_received() const noexcept;
  [[nodiscard]] const std::vector<int>& local_experts() const noexcept;

 private:
  std::shared_ptr<detail::DispatcherData> data_;
};

/// One rank's part of an MoE layer. Making one, `operator()`, `experts` and `prepare` are
/// collective. A rank may bring no tokens. Layers of one size share their windows, and copies share
/// everything.
class ParallelMoE {
 public:
  /// As for MoE, except that `gate_up`, `down` and their biases are those of `experts_of` this
  /// rank. A rank that has none gives any one expert.
  ParallelMoE(const Tensor& router, const Weight& gate_up, const Weight& down,
              const MoEOptions& options, const MoEExtras& extras, comm::Communicator& comm,
              const ParallelOptions& parallel = {}, Stream stream = nullptr);

  void operator()(const Tensor& x, const Tensor& out, const Context& context) const;
  /// It involves no other rank.
  void route(const Tensor& x, const Tensor& ids, const Tensor& weights,
             const Context& context) const;
  void experts(const Tensor& x, const Tensor& ids, const Tensor& weights, const Tensor& out,
               const Context& context) const;

  // `total_tokens` is about how many all the ranks bring, and affects only speed and rounding.
  // Without it, the others are taken to bring as many as this one.
  void operator()(const Tensor& x, const Tensor& out, std::int64_t total_tokens,
                  const Context& context) const;
  void experts(const Tensor& x, const Tensor& ids, const Tensor& weights, const Tensor& out,
               std::int64_t total_tokens, const Context& context) const;

  /// Enough workspace for any call.
  [[nodiscard]] std::size_t workspace_bytes(const Numerics& numerics = {}) const;
  /// The first call with another dtype or other numerics does this too. The ranks give the same.
  void prepare(DType dtype, const Numerics& numerics = {}) const;

  /// For each of the layer's experts, the tokens that it has had on this rank. It waits for
  /// `stream`.
  [[nodiscard]] std::vector<std::int64_t> expert_counts(bool reset = false,
                                                        Stream stream = nullptr) const;

  [[nodiscard]] Device device() const noexcept;
  [[nodiscard]] std::int64_t num_experts() const noexcept;
  [[nodiscard]] std::int64_t hidden_size() const noexcept;
  [[nodiscard]] std::int64_t intermediate_size() const noexcept;
  [[nodiscard]] std::int64_t max_tokens() const noexcept;
  [[nodiscard]] const MoEOptions& options() const noexcept;
  [[nodiscard]] const std::vector<int>& local_experts() const noexcept;
  /// The memory that this rank's weights hold.
  [[nodiscard]] std::size_t nbytes() const noexcept;

 private:
  friend class detail::ParallelData;
  explicit ParallelMoE(std::shared_ptr<detail::ParallelData> data);

  std::shared_ptr<detail::ParallelData> data_;
};

}  // namespace turnout
