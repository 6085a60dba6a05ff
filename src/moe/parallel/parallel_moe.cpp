#include "base/fail.hpp"
#include "moe/calls.hpp"
#include "moe/parallel/parallel_data.hpp"
#include "ops/checks.hpp"
#include "ops/invocation.hpp"

namespace turnout {
namespace {

using detail::ParallelData;

/// The whole layer if there are no `ids`.
std::size_t check_and_run(std::string_view operation, const ParallelMoE& layer, const Tensor& x,
                          const Tensor* ids, const Tensor* weights, const Tensor& out,
                          i64 total_tokens, const ops::Request& request) {
  ParallelData& data = ParallelData::of(layer);
  const ops::Checks check{operation, layer.device()};
  const int top_k = layer.options().top_k;
  const i64 tokens = check.activations(x, layer.hidden_size(), top_k);
  check.dtype("out", out.dtype(), {x.dtype()});
  check.row_per_token("out", out, x, layer.hidden_size());
  if (total_tokens < 0)
    fail(ErrorCode::InvalidArgument, operation, ": total_tokens is ", total_tokens,
         ", which is negative");
  const Numerics& numerics = request.context.numerics;
  ops::Invocation invocation(check);
  const Rows& x_rows = invocation.read("x", x, {check.backend(numerics).input_alignment()});
  const Rows& out_rows = invocation.write("out", out);
  const Rows none;
  if (ids != nullptr) check.routing(*ids, *weights, x, top_k);
  const Rows& id_rows = ids != nullptr ? invocation.read("ids", *ids, ops::kGapless) : none;
  const Rows& weight_rows =
      ids != nullptr ? invocation.read("weights", *weights, ops::kGapless) : none;
  data.traffic().refuse_too_many(operation, tokens);
  return invocation.run(
      data.scratch_bytes(tokens, x.dtype(), numerics), request.launch_context(),
      [&](backend::Call call) {
        data.run(operation,
                 {x_rows, out_rows, id_rows, weight_rows, ids == nullptr, total_tokens, numerics},
                 call);
      });
}

template <class... Arguments>
std::size_t call_layer(std::string_view operation, const ParallelMoE& layer,
                       const Arguments&... arguments) {
  return ParallelData::of(layer).traffic().comm_state().refusing(
      [&] { return check_and_run(operation, layer, arguments...); });
}

}  // namespace

std::size_t ops::moe(const ParallelMoE& layer, const Tensor& x, const Tensor& out,
                     const ops::Request& request, std::int64_t total_tokens) {
  return call_layer("ParallelMoE", layer, x, nullptr, nullptr, out, total_tokens, request);
}

std::size_t ops::experts(const ParallelMoE& layer, const Tensor& x, const Tensor& ids,
                         const Tensor& weights, const Tensor& out, const ops::Request& request,
                         std::int64_t total_tokens) {
  return call_layer("ParallelMoE.experts", layer, x, &ids, &weights, out, total_tokens, request);
}

ParallelMoE::ParallelMoE(const Tensor& router, const Weight& gate_up, const Weight& down,
                         const MoEOptions& options, const MoEExtras& extras,
                         comm::Communicator& comm, const ParallelOptions& parallel, Stream stream)
    : ParallelMoE(ParallelData::make(comm, parallel, [&] {
        return ops::Share(router, gate_up, down, options, extras, stream);
      })) {}

ParallelMoE::ParallelMoE(std::shared_ptr<ParallelData> data) : data_(std::move(data)) {}

void ParallelMoE::operator()(const Tensor& x, const Tensor& out, const Context& context) const {
  (*this)(x, out, 0, context);
}

void ParallelMoE::operator()(const Tensor& x, const Tensor& out, std::int64_t total_tokens,
                             const Context& context) const {
  ops::moe(*this, x, out, {context}, total_tokens);
}

void ParallelMoE::route(const Tensor& x, const Tensor& ids, const Tensor& weights,
                        const Context& context) const {
  ops::route("ParallelMoE.route", data_->share().router(), x, ids, weights, {context});
}

void ParallelMoE::experts(const Tensor& x, const Tensor& ids, const Tensor& weights,
                          const Tensor& out, const Context& context) const {
  experts(x, ids, weights, out, 0, context);
}

void ParallelMoE::experts(const Tensor& x, const Tensor& ids, const Tensor& weights,
                          const Tensor& out, std::int64_t total_tokens,
                          const Context& context) const {
  ops::experts(*this, x, ids, weights, out, {context}, total_tokens);
}

std::size_t ParallelMoE::workspace_bytes(const Numerics& numerics) const {
  const i64 tokens = max_tokens();
  const DType widest = device().is_cuda() ? DType::BFloat16 : DType::Float32;
  return ops::with_alignment_slack(
      ops::layer_staging_bytes(device(), tokens, hidden_size(), options().top_k) +
      data_->scratch_bytes(tokens, widest, numerics));
}

void ParallelMoE::prepare(DType dtype, const Numerics& numerics) const {
  data_->traffic().comm_state().refusing([&] { data_->prepare(dtype, numerics); });
}

std::vector<std::int64_t> ParallelMoE::expert_counts(bool reset, Stream stream) const {
  return data_->expert_counts(reset, stream);
}

Device ParallelMoE::device() const noexcept { return data_->traffic().device(); }
std::int64_t ParallelMoE::num_experts() const noexcept { return data_->traffic().terms().experts; }
std::int64_t ParallelMoE::hidden_size() const noexcept { return data_->traffic().terms().hidden; }
std::int64_t ParallelMoE::intermediate_size() const noexcept {
  return data_->share().experts().intermediate_size();
}
std::int64_t ParallelMoE::max_tokens() const noexcept { return data_->traffic().max_tokens(); }
const MoEOptions& ParallelMoE::options() const noexcept { return data_->share().options; }
const std::vector<int>& ParallelMoE::local_experts() const noexcept {
  return data_->traffic().local_experts();
}

std::size_t ParallelMoE::nbytes() const noexcept {
  const ops::Share& share = data_->share();
  return share.router().nbytes() + share.experts().nbytes() +
         (share.shared ? share.shared->nbytes() : 0);
}

}  // namespace turnout
