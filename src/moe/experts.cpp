#include <algorithm>
#include <array>
#include <cmath>

#include "base/fail.hpp"
#include "moe/activation.hpp"
#include "moe/calls.hpp"
#include "moe/moe_data.hpp"
#include "moe/parameters.hpp"
#include "moe/pieces.hpp"
#include "ops/invocation.hpp"
#include "weight/parts.hpp"
#include "weight/weight_data.hpp"

namespace turnout {
namespace {

using detail::check_activation;
using detail::clamp_of;
using detail::epilogue_of;
using detail::ExpertsData;

/// Checks a first weight against its down weight, and pads it if it is gated and not yet padded.
Weight first_weight(std::string_view operation, std::string_view name, const Weight& first,
                    const Weight& down, int inputs) {
  Dims right = down.shape();
  right[-1] = down.shape()[-2];
  Dims padded = right;
  right[-2] = inputs * down.shape()[-1];
  padded[-2] = inputs * round_up(down.shape()[-1], quant::kPanelRows);
  if (first.shape() != right && first.shape() != padded) {
    fail(ErrorCode::InvalidArgument, operation, ": ", name, " has shape ", first.shape(),
         ", but for down of shape ", down.shape(), inputs == 1 ? " and no gate" : "",
         " it must be ", right, right == padded ? "" : concat(", or padded to ", padded));
  }
  if (first.device() != down.device()) {
    fail(ErrorCode::InvalidArgument, operation, ": ", name, " is on ", first.device(),
         " and down is on ", down.device(), "; move one to the other's device");
  }
  if (inputs == 1 || first.shape() == padded) return first;
  if (detail::WeightData::of(first).is_view) {
    fail(ErrorCode::InvalidArgument, operation, ": ", name, " is a view of shape ", first.shape(),
         ", which would be copied to pad it; give it the shape ", padded,
         ", with the up rows from row ", padded[-2] / 2);
  }
  return detail::pad_halves(first);
}

ExpertsData::Shared read_shared(const detail::ParameterReader& reader, const SharedExpert& shared,
                                const Weight& down, int inputs) {
  const i64 hidden = down.shape()[1];
  const i64 width = shared.down.shape()[-1];
  if (width == 0 || shared.down.shape() != Dims{hidden, width}) {
    fail(ErrorCode::InvalidArgument, reader.operation, ": the shared expert's down has shape ",
         shared.down.shape(), ", but must be [", hidden, ", S]");
  }
  if (shared.down.device() != down.device()) {
    fail(ErrorCode::InvalidArgument, reader.operation, ": the shared expert is on ",
         shared.down.device(), " and down is on ", down.device(),
         "; move one to the other's device");
  }
  ExpertsData::Shared result = {first_weight(reader.operation, "the shared expert's gate_up",
                                             shared.gate_up, shared.down, inputs),
                                shared.down};
  if (shared.gate) {
    const Dims right = shared.gate->rank() == 2 ? Dims{1, hidden} : Dims{hidden};
    result.gate = {
        detail::split_rows(reader.floats("the shared expert's gate", *shared.gate, right), hidden),
        1};
  }
  return result;
}

/// Experts called on their own add their shared expert.
backend::ExpertsOp standalone(std::string_view operation, const Experts& experts, i64 top_k) {
  if (top_k < 1 || top_k > backend::kMaxTopK) {
    fail(ErrorCode::InvalidArgument, operation, ": top_k, the last axis of ids, is ", top_k,
         ", but must be from 1 to ", backend::kMaxTopK);
  }
  const backend::PackedExperts& packed = ExpertsData::of(experts).packed;
  return {packed, static_cast<int>(top_k), packed.shared.has_value()};
}

}  // namespace

ExpertsData::Contents ExpertsData::read(std::string_view operation, const Weight& first,
                                        const Weight& down, const ExpertsOptions& options,
                                        Stream stream) {
  const Dims shape = down.shape();
  if (shape.size() != 3 || std::ranges::count(shape, 0) != 0) {
    fail(ErrorCode::InvalidArgument, operation, ": down has shape ", shape,
         ", but must be [experts, hidden, intermediate], none of them 0");
  }
  const i64 experts = shape[0];
  const i64 hidden = shape[1];
  const i64 width = shape[2];
  if (experts > backend::kMaxExperts) {
    fail(ErrorCode::InvalidArgument, operation, ": there are ", experts, " experts; the limit is ",
         backend::kMaxExperts);
  }
  check_activation(operation, options.activation);
  const int inputs = traits_of(epilogue_of(options.activation)).inputs;
  const ParameterReader reader = {operation, "down", shape, stream};
  const auto bias = [&](std::string_view name, const std::optional<Tensor>& given, i64 runs,
                        i64 run) {
    return reader.bias(name, given, {experts, runs * run}, run,
                       (experts + 1) * runs * round_up(run, quant::kPanelRows));
  };
  Contents result = {
      options.activation,
      options.weights_on_input,
      first_weight(operation, operation == "MoE" ? "gate_up" : "first", first, down, inputs),
      down,
      bias("the gate_up bias", options.biases.gate_up, inputs, width),
      bias("the down bias", options.biases.down, 1, hidden)};
  if (options.shared) result.shared = read_shared(reader, *options.shared, down, inputs);
  return result;
}

ExpertsData::ExpertsData(Contents given, Device device) : contents(std::move(given)) {
  const auto settle = [&](Weight& weight) {
    weight = weight.to(device);
    return WeightData::of(weight).packed();
  };
  packed = {.first = settle(contents.first),
            .down = settle(contents.down),
            .activation = epilogue_of(contents.activation),
            .clamp = clamp_of(contents.activation),
            .weights_on_input = contents.weights_on_input,
            .first_bias = move_to(contents.first_bias, device),
            .down_bias = move_to(contents.down_bias, device)};
  if (!contents.shared) return;
  auto& [first, down, gate] = *contents.shared;
  packed.shared = {settle(first), settle(down)};
  if (gate) packed.shared->gate = {settle(gate->weight), gate->count};
}

Experts ExpertsData::make(Contents contents, Device device) {
  return Experts(std::make_shared<const ExpertsData>(std::move(contents), device));
}

std::size_t ops::run_experts(std::string_view operation, Device device, backend::ExpertsOp op,
                             const Tensor& x, const Choices* choices, const Tensor& out,
                             const Request& request, bool partial) {
  const Checks check{operation, device};
  const backend::Backend& backend = check.backend(request.context.numerics);
  const i64 tokens = check.activations(x, op.experts.hidden(), op.token_slots());
  Invocation invocation(check);
  const Rows& x_rows = invocation.read("x", x, {backend.input_alignment()});
  const Rows none;
  const Rows* ids = &none;
  const Rows* weights = &none;
  const Rows* map = &none;
  if (choices != nullptr) {
    check.routing(choices->ids, choices->weights, x, op.top_k);
    ids = &invocation.read("ids", choices->ids, kGapless);
    weights = &invocation.read("weights", choices->weights, kGapless);
  }
  if (choices != nullptr && choices->expert_map) {
    const Tensor& given = *choices->expert_map;
    check.dtype("expert_map", given.dtype(), {DType::Int32});
    op.global_experts = given.element_count();
    if (given.rank() != 1 || op.global_experts < 1 || op.global_experts > backend::kMaxExperts) {
      fail(ErrorCode::InvalidArgument, operation, ": expert_map has shape ", given.shape(),
           ", but must be [global experts], from 1 to ", backend::kMaxExperts);
    }
    map = &invocation.read("expert_map", given, kGapless);
  }
  check.dtype("out", out.dtype(), {partial ? backend.partial_dtype() : x.dtype()});
  check.row_per_token("out", out, x, op.experts.hidden());
  const Rows& out_rows = invocation.write("out", out);
  if (tokens == 0) return 0;
  if (const i64 most = piece_tokens(op.experts.count(), request.context.numerics); tokens > most) {
    return in_pieces(invocation, x, most, request, [&](const Cut& cut, const Request& own) {
      if (choices == nullptr)
        return run_experts(operation, device, op, cut(x), nullptr, cut(out), own, partial);
      const Choices part = {cut(choices->ids), cut(choices->weights), choices->expert_map};
      return run_experts(operation, device, op, cut(x), &part, cut(out), own, partial);
    });
  }
  return invocation.run(
      backend.experts_scratch_bytes(op, tokens), request.launch_context(), [&](backend::Call call) {
        backend.experts(op, {x_rows, out_rows, *ids, *weights, static_cast<const int*>(map->data)},
                        call);
      });
}

std::size_t ops::experts(const Experts& experts, const Tensor& x, const Choices& choices,
                         const Tensor& out, const Request& request, bool partial) {
  const i64 top_k = choices.ids.rank() == 0 ? 0 : choices.ids.shape()[-1];
  return run_experts("Experts", experts.device(), standalone("Experts", experts, top_k), x,
                     &choices, out, request, partial);
}

Experts::Experts(const Weight& first, const Weight& down, const ExpertsOptions& options,
                 Stream stream)
    : Experts(ExpertsData::make(ExpertsData::read("Experts", first, down, options, stream),
                                down.device())) {}

Experts::Experts(std::shared_ptr<const ExpertsData> data) : data_(std::move(data)) {}

void Experts::operator()(const Tensor& x, const Tensor& ids, const Tensor& weights,
                         const Tensor& out, const Context& context) const {
  (*this)(x, ids, weights, std::nullopt, out, context);
}

void Experts::operator()(const Tensor& x, const Tensor& ids, const Tensor& weights,
                         const std::optional<Tensor>& expert_map, const Tensor& out,
                         const Context& context) const {
  ops::experts(*this, x, {ids, weights, expert_map}, out, {context});
}

std::size_t Experts::workspace_bytes(std::int64_t max_tokens, int top_k,
                                     const Numerics& numerics) const {
  const ops::Checks check{"Experts.workspace_bytes", device()};
  backend::ExpertsOp op = standalone(check.operation, *this, top_k);
  check.token_count(max_tokens, op.token_slots());
  const backend::Backend& backend = check.backend(numerics);
  max_tokens = std::min(max_tokens, ops::piece_tokens(num_experts(), numerics));
  if (max_tokens == 0) return 0;
  // Fewer ids may take another path, with more scratch.
  std::size_t scratch = 0;
  for (; op.top_k > 0; --op.top_k)
    scratch = std::max(scratch, backend.experts_scratch_bytes(op, max_tokens));
  return ops::with_alignment_slack(
      ops::layer_staging_bytes(device(), max_tokens, hidden_size(), top_k) +
      ops::staging_bytes(1, backend::kMaxExperts, DType::Int32) + scratch);
}

void Experts::prepare(DType dtype, std::int64_t max_tokens, int top_k, std::int64_t global_experts,
                      const Numerics& numerics) const {
  const ops::Checks check{"Experts.prepare", device()};
  backend::ExpertsOp op = standalone(check.operation, *this, top_k);
  check.activation_dtype("dtype", dtype);
  check.token_count(max_tokens, op.token_slots());
  const backend::Backend& backend = check.backend(numerics);
  max_tokens = std::min(max_tokens, ops::piece_tokens(num_experts(), numerics));
  if (global_experts < 0 || global_experts > backend::kMaxExperts) {
    fail(ErrorCode::InvalidArgument, check.operation, ": global_experts is ", global_experts,
         ", but must be from 0 to ", backend::kMaxExperts);
  }
  op.global_experts = global_experts;
  if (max_tokens > 0) backend.prepare_experts(op, dtype, dtype, max_tokens);
}

Experts Experts::to(Device device) const { return ExpertsData::make(data_->contents, device); }

Device Experts::device() const noexcept { return data_->contents.down.device(); }
std::int64_t Experts::num_experts() const noexcept { return data_->packed.count(); }
std::int64_t Experts::hidden_size() const noexcept { return data_->packed.hidden(); }
std::int64_t Experts::intermediate_size() const noexcept { return data_->packed.intermediate(); }
const Activation& Experts::activation() const noexcept { return data_->contents.activation; }
bool Experts::weights_on_input() const noexcept { return data_->packed.weights_on_input; }

std::size_t Experts::nbytes() const noexcept {
  const ExpertsData::Contents& contents = data_->contents;
  std::size_t bytes = contents.first.nbytes() + contents.down.nbytes() +
                      detail::nbytes_of(contents.first_bias) +
                      detail::nbytes_of(contents.down_bias);
  if (contents.shared) bytes += contents.shared->first.nbytes() + contents.shared->down.nbytes();
  return bytes + (data_->gate() != nullptr ? data_->gate()->weight.nbytes() : 0);
}

}  // namespace turnout
