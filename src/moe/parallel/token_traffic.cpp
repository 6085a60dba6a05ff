#include "moe/parallel/token_traffic.hpp"

#include "backend/common/layer.hpp"
#include "base/fail.hpp"
#include "comm/collectives.hpp"
#include "moe/parallel/fingerprint.hpp"
#include "moe/parallel/placement.hpp"

namespace turnout {
namespace {

static_assert(backend::kMaxTopK <= comm::kMaxTopK);

comm::Matrix matrix_of(const Rows& rows) {
  return {static_cast<char*>(rows.data), rows.stride * static_cast<i64>(size_of(rows.dtype))};
}

void check_terms(const ops::TrafficTerms& terms, i64 max_tokens, int size) {
  const auto require = [](const char* name, i64 value, i64 most) {
    if (value < 1 || value > most)
      fail(ErrorCode::InvalidArgument, name, " is ", value, ", but must be from 1 to ", most);
  };
  require("top_k", terms.top_k, backend::kMaxTopK);
  require("the hidden size", terms.hidden, 1 << 24);
  require("max_tokens", max_tokens, (i64{1} << comm::TokenParams::kCountBits) / size - 1);
}

}  // namespace

namespace ops {

TokenTraffic::TokenTraffic(comm::Communicator& comm, std::string_view operation,
                           const ParallelOptions& options, bool shares_windows,
                           const std::function<TrafficTerms()>& terms)
    : max_tokens_(options.max_tokens) {
  const int size = comm.size();
  comm_state_ = comm::detail::Access::inside(comm);
  const auto lock = comm_state_->enter_set_up(operation, comm::WaitPolicy::WhileAlive);
  std::vector<comm::ControlPlane::Message> messages =
      comm_state_->agree_after_loading(operation, [&] {
        terms_ = terms();
        check_terms(terms_, max_tokens_, size);
        local_experts_ = experts_of(comm.rank(), size, terms_.experts, options.placement);
        Fingerprint placement;
        std::vector<comm::ExpertLocation> locations;
        std::vector<short> held(size);
        for (const int rank : full_placement(size, terms_.experts, options.placement)) {
          locations.push_back({static_cast<short>(rank), held[rank]++});
          placement.add(rank);
        }
        locations_.emplace(DType::Int32, Dims{terms_.experts}, device());
        copy(Tensor(locations.data(), DType::Int32, {terms_.experts}), *locations_);
        return (comm::Writer() << terms_.experts << terms_.hidden << i64{terms_.top_k}
                               << terms_.element_bytes << max_tokens_ << placement.value()
                               << terms_.model)
            .bytes();
      });
  for (const char* what : {"experts", "as the hidden size", "as top_k", "bytes for each element",
                           "as max_tokens", "as its placement's fingerprint",
                           "as its model's fingerprint, so its weights, format or layer differ"}) {
    require_same(messages, operation, what);
    for (comm::ControlPlane::Message& message : messages) message.bytes.erase(0, sizeof(u64));
  }
  const i64 row_bytes = terms_.hidden * terms_.element_bytes;
  exchange_ = shares_windows ? comm::TokenExchange::shared(*comm_state_, row_bytes, terms_.top_k,
                                                           max_tokens_, operation)
                             : std::make_shared<comm::TokenExchange>(
                                   *comm_state_, row_bytes, terms_.top_k, max_tokens_, operation);
  // Ids are handed out in the same order on every rank, so this one names this layer.
  signature_ = static_cast<u64>(comm_state_->windows->next_id());
  comm_state_->control.all_gather(operation, "");
}

void TokenTraffic::refuse_too_many(std::string_view operation, i64 tokens) const {
  if (tokens <= max_tokens_) return;
  const auto lock = comm_state_->enter(operation);
  const int rank = comm_state_->topology.rank();
  comm_state_->health->report_error(
      rank, concat("rank ", rank, " has ", tokens, " tokens, but max_tokens is ", max_tokens_));
  comm_state_->control.notify_peers();
  comm_state_->health->check(operation);
}

void TokenTraffic::enqueue(std::string_view operation, Stream stream,
                           const std::function<void(Stream)>& steps, int calls) const {
  comm_state_->run_in_sequence(operation, calls, [&] {
    if (comm::LaunchOrder* const order = comm_state_->collectives->order())
      return order->enqueue(operation, stream, steps);
    steps(stream);
    if (!comm::detail::is_healthy(comm_state_->health->watchdog()))
      comm_state_->throw_failure(operation);
  });
}

comm::TokenParams TokenTraffic::params(DType dtype, i64 tokens, bool by_slot,
                                       bool quantized) const {
  comm::TokenParams result = exchange_->params();
  result.signature =
      ((signature_ * 4 + static_cast<u64>(dtype)) * 4 + (quantized ? 2 : 0) + (by_slot ? 1 : 0))
      << comm::TokenParams::kCountBits;
  result.row_bytes = terms_.hidden * size_of(dtype);
  result.tokens = static_cast<int>(tokens);
  result.by_slot = by_slot;
  return result;
}

void TokenTraffic::send(comm::TokenParams params, const Rows& x, const Rows& ids,
                        const Rows& weights, Stream stream) const {
  params.rows = matrix_of(x);
  params.row_bytes = x.width * size_of(x.dtype);
  params.locations = static_cast<const comm::ExpertLocation*>(locations_->data());
  params.experts = static_cast<int>(terms_.experts);
  params.ids = {ids.data, static_cast<int>(size_of(ids.dtype))};
  params.weights = any_floats(weights);
  exchange_->run(params.by_slot ? Step::SendSlots : Step::Send, params, stream);
}

void TokenTraffic::receive(comm::TokenParams params, const Rows& rows, int* ids, float* weights,
                           int* count, Stream stream) const {
  params.rows = matrix_of(rows);
  params.row_bytes = rows.width * size_of(rows.dtype);
  params.received_ids = ids;
  params.received_weights = weights;
  params.received_count = count;
  params.capacity = static_cast<int>(rows.count);
  exchange_->run(Step::AwaitTokens, params, stream);
  exchange_->run(Step::Deliver, params, stream);
}

void TokenTraffic::give_back(comm::TokenParams params, const Rows& y, Stream stream) const {
  params.rows = matrix_of(y);
  params.row_bytes = terms_.hidden * size_of(y.dtype);
  exchange_->run(Step::ReturnRows, params, stream);
}

void TokenTraffic::sum(comm::TokenParams params, const Rows& out, const Rows& addend,
                       Stream stream) const {
  params.rows = matrix_of(out);
  params.addend = matrix_of(addend);
  if (params.by_slot)
    return exchange_->run(Step::SumSlots, params, stream, out.dtype, addend.dtype);
  exchange_->run(Step::AwaitReturns, params, stream);
  exchange_->run(Step::Sum, params, stream, out.dtype, addend.dtype);
}

}  // namespace ops
}  // namespace turnout
