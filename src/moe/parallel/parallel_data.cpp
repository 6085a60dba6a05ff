#include "moe/parallel/parallel_data.hpp"

#include <algorithm>
#include <mutex>

#include "base/fail.hpp"
#include "ops/checks.hpp"
#include "ops/invocation.hpp"

namespace turnout::detail {
namespace {

constexpr const char* kLayerName = "ParallelMoE";

/// The rows as they travelled: if `quantized_bytes` is not 0, that many bytes of each.
Rows as_sent(const Rows& rows, i64 quantized_bytes) {
  if (quantized_bytes == 0) return rows;
  return {rows.data, DType::UInt8, rows.count, quantized_bytes,
          rows.stride * static_cast<i64>(size_of(rows.dtype))};
}

void clear(const Array& counts, Stream stream) {
  const std::vector<u64> zeros(counts.element_count());
  copy(Tensor(zeros.data(), counts.dtype(), counts.shape()), counts, stream);
}

}  // namespace

/// What a call keeps from one step to the next. The steps' own scratch comes after it.
struct ParallelData::Scratch {
  Rows ids;
  Rows weights;
  Rows shared_out;
  Rows quantized;

  Scratch(Arena& arena, const ParallelData& data, i64 tokens, const Numerics& numerics) {
    quantized = take_rows(arena, DType::UInt8, tokens,
                          data.backend(numerics).quantized_bytes(data.own_experts().experts));
    ids = take_rows(arena, DType::Int32, tokens, data.router().top_k);
    weights = take_rows(arena, DType::Float32, tokens, data.router().top_k);
    shared_out = take_rows(arena, data.backend().partial_dtype(), data.share().shared ? tokens : 0,
                           data.traffic_.terms().hidden, 8);
  }
};

/// The other ranks' rows and their results, unless the experts work in the windows.
struct ParallelData::Copies {
  Rows received;
  Rows received_ids;
  Rows received_weights;
  int* count;
  Rows results;

  Copies(Arena& arena, const ParallelData& data, DType dtype) {
    const ops::TrafficTerms& terms = data.traffic_.terms();
    const i64 room = data.fused_ ? 0 : data.traffic_.max_received();
    received = take_rows(arena, dtype, room, terms.hidden, 8);
    received_ids = take_rows(arena, DType::Int32, room, terms.top_k);
    received_weights = take_rows(arena, DType::Float32, room, terms.top_k);
    count = arena.take<int>(1);
    results = take_rows(arena, data.backend().partial_dtype(), room, terms.hidden, 8);
  }
};

ParallelMoE ParallelData::make(comm::Communicator& comm, const ParallelOptions& options,
                               const std::function<ops::Share()>& load) {
  auto data = std::make_shared<ParallelData>(comm, options, load);
  data->prepare(options.dtype, {});
  return ParallelMoE(std::move(data));
}

ParallelData::ParallelData(comm::Communicator& comm, const ParallelOptions& options,
                           const std::function<ops::Share()>& load)
    : traffic_(
          comm, kLayerName, options, true,
          [&] {
            const Router& router = share_.emplace(load()).router();
            const Device device = router.device();
            if (device != comm.device())
              fail(ErrorCode::InvalidArgument, "the weights are on ", device,
                   ", but the communicator is on ", comm.device());
            share_->require_experts(std::ssize(
                experts_of(comm.rank(), comm.size(), router.num_experts(), options.placement)));
            clear(counts_.emplace(DType::UInt64, Dims{share_->experts().num_experts()}, device),
                  nullptr);
            return ops::TrafficTerms{router.num_experts(), router.hidden_size(), router.top_k(),
                                     device.is_cuda() ? 2 : 4, share_->fingerprint};
          }),
      sms_(comm.sm_budget()),
      on_host_(!comm.device().is_cuda()),
      fused_(!on_host_ && comm.nodes() == 1) {
  if (!on_host_) return;
  // A workspace this large would be mapped afresh in each call, however few rows arrive.
  const auto lock = traffic_.comm_state().enter(kLayerName);
  traffic_.comm_state().agree(kLayerName, [&] {
    traffic_.exchange().reserve_host_scratch(
        std::max(experts_bytes(DType::Float32, {}), experts_bytes(DType::Float32, {8})));
    return std::string();
  });
}

const backend::Backend& ParallelData::backend(const Numerics& numerics) const {
  return ops::Checks{kLayerName, traffic_.device()}.backend(numerics, sms_);
}

void ParallelData::prepare(DType dtype, const Numerics& numerics) {
  comm::detail::CommState& comm_state = traffic_.comm_state();
  const auto lock = comm_state.enter(kLayerName);
  const ops::Checks check{"ParallelMoE.prepare", traffic_.device()};
  const backend::Backend& own = backend(numerics);
  if (prepared_.contains({dtype, numerics}) || on_host_)
    return check.activation_dtype("dtype", dtype);
  const auto set_up = comm_state.enter_set_up(check.operation, comm::WaitPolicy::WhileAlive);
  // Loading a kernel waits for those that run, so all load before any starts to wait for another.
  comm_state.agree_after_loading(check.operation, [&] {
    check.activation_dtype("dtype", dtype);
    // Otherwise, thread ranks would each compile the same kernels.
    static auto* const compiling = new std::mutex;
    const std::scoped_lock alone(*compiling);
    const DType partial = backend().partial_dtype();
    own.prepare_experts(own_experts(), dtype, partial, traffic_.max_received());
    if (fused_)
      window_sort_.emplace(traffic_.device().index, own_experts().experts.grouped(), sms_);
    own.prepare_route(router(), dtype, traffic_.max_tokens());
    if (share().shared)
      own.prepare_experts(whole_layer(*share().shared), dtype, partial, traffic_.max_tokens());
    return std::string();
  });
  prepared_.emplace(dtype, numerics);
}

void ParallelData::unfuse() {
  fused_ = false;
  for (const auto& [dtype, numerics] : std::exchange(prepared_, {})) prepare(dtype, numerics);
}

backend::ExpertsOp ParallelData::own_experts() const {
  return {.experts = ExpertsData::of(share().experts()).packed,
          .top_k = router().top_k,
          .global_experts = router().experts,
          .source = fused_ ? backend::RowSource::Windows : backend::RowSource::Received};
}

std::size_t ParallelData::experts_bytes(DType dtype, const Numerics& numerics) const {
  Arena counter;
  const Copies copies(counter, *this, dtype);
  return counter.used() +
         backend(numerics).experts_scratch_bytes(own_experts(), traffic_.max_received());
}

std::size_t ParallelData::scratch_bytes(i64 tokens, DType dtype, const Numerics& numerics) const {
  Arena counter;
  const Scratch scratch(counter, *this, tokens, numerics);
  const i64 rows = std::max<i64>(tokens, 1);
  // The steps run one after the other, so they use the same memory.
  return counter.used() + std::max({backend().route_scratch_bytes(router(), rows),
                                    share().shared ? backend(numerics).experts_scratch_bytes(
                                                         whole_layer(*share().shared), rows)
                                                   : 0,
                                    on_host_ ? 0 : experts_bytes(dtype, numerics)});
}

void ParallelData::run(std::string_view operation, const Batch& batch, backend::Call call) {
  prepare(batch.x.dtype, batch.numerics);
  traffic_.enqueue(operation, call.stream,
                   [&](Stream stream) { steps(batch, {stream, call.scratch}); });
}

i64 ParallelData::quantized_bytes(const Batch& batch) const {
  // Every rank must decide alike, so its own tokens do not count.
  constexpr i64 kFewestRowsAnExpert = 128;
  const i64 tokens = batch.total_tokens > 0 ? batch.total_tokens : traffic_.max_received();
  if (tokens < ceil_div(kFewestRowsAnExpert * router().experts, router().top_k)) return 0;
  return backend(batch.numerics).quantized_bytes(own_experts().experts);
}

void ParallelData::steps(const Batch& batch, backend::Call call) const {
  const Rows& x = batch.x;
  const Scratch scratch(call.scratch, *this, x.count, batch.numerics);
  const bool in_bytes = quantized_bytes(batch) > 0;
  comm::TokenParams params = traffic_.params(x.dtype, x.count, fused_, in_bytes);
  if (in_bytes && x.count > 0) backend(batch.numerics).quantize(x, scratch.quantized, call);
  if (batch.whole && x.count > 0)
    backend(batch.numerics).route(x, router(), scratch.ids, scratch.weights, call);
  const bool with_shared = batch.whole && share().shared && x.count > 0;
  // A rank without tokens cannot guess the others' counts, so it plans for a middling one.
  const i64 guess =
      (x.count > 0 ? x.count : std::min<i64>(traffic_.max_tokens(), 256)) * params.layout.size;
  const i64 total =
      std::min(batch.total_tokens > 0 ? batch.total_tokens : guess, traffic_.max_received());
  traffic_.send(params, in_bytes ? scratch.quantized : x, batch.whole ? scratch.ids : batch.ids,
                batch.whole ? scratch.weights : batch.weights, call.stream);
  if (with_shared)
    backend(batch.numerics).experts(whole_layer(*share().shared), {x, scratch.shared_out}, call);

  const backend::Arrivals arrivals = {.expected_tokens = total,
                                      .totals = static_cast<u64*>(counts_->data())};
  if (fused_) {
    run_in_windows(params, batch, !with_shared, arrivals, call);
  } else {
    run_on_copies(params, batch, arrivals, call);
  }
  params.weighs = fused_ && !share().experts().weights_on_input();
  traffic_.sum(params, batch.out,
               with_shared ? scratch.shared_out : Rows{nullptr, scratch.shared_out.dtype},
               call.stream);
}

void ParallelData::run_in_windows(const comm::TokenParams& params, const Batch& batch,
                                  bool follows_send, backend::Arrivals arrivals,
                                  backend::Call call) const {
  const comm::TokenLayout& layout = params.layout;
  const comm::WindowHandle& window = params.window;
  const i64 hidden = traffic_.terms().hidden;
  arrivals.sort = [&](const kernels::SortParams& sort) {
    window_sort_->launch(params, sort, arrivals.expected_tokens, follows_send, call.stream);
  };
  backend(batch.numerics)
      .experts(
          own_experts(),
          {.x = as_sent({window.local(layout.received()), batch.x.dtype, traffic_.max_received(),
                         hidden, static_cast<i64>(layout.record_bytes / 2)},
                        quantized_bytes(batch)),
           .out = {window.peer(0, layout.returned()), backend().partial_dtype(), 0, hidden,
                   static_cast<i64>(layout.unit / 2)},
           .arrivals = arrivals},
          call);
}

void ParallelData::run_on_copies(const comm::TokenParams& params, const Batch& batch,
                                 backend::Arrivals arrivals, backend::Call call) const {
  if (on_host_) call.scratch = traffic_.exchange().host_scratch();
  const Copies scratch(call.scratch, *this, batch.x.dtype);
  const Rows received = as_sent(scratch.received, quantized_bytes(batch));
  traffic_.receive(params, received, static_cast<int*>(scratch.received_ids.data),
                   static_cast<float*>(scratch.received_weights.data), scratch.count, call.stream);
  arrivals.count = scratch.count;
  backend(batch.numerics)
      .experts(own_experts(),
               {received, scratch.results, scratch.received_ids, scratch.received_weights, nullptr,
                arrivals},
               call);
  traffic_.give_back(params, scratch.results, call.stream);
}

std::vector<std::int64_t> ParallelData::expert_counts(bool reset, Stream stream) const {
  const auto lock = traffic_.comm_state().enter("expert_counts");
  traffic_.comm_state().finish_launches();
  std::vector<std::int64_t> own(counts_->element_count());
  copy(*counts_, Tensor(own.data(), DType::UInt64, counts_->shape()), stream);
  if (reset) clear(*counts_, stream);
  std::vector<std::int64_t> all(router().experts);
  for (std::size_t local = 0; const int expert : traffic_.local_experts())
    all[expert] = own[local++];
  return all;
}

}  // namespace turnout::detail
