#include <algorithm>
#include <cmath>

#include "base/fail.hpp"
#include "moe/calls.hpp"
#include "moe/moe_data.hpp"
#include "moe/parameters.hpp"
#include "moe/pieces.hpp"
#include "ops/invocation.hpp"
#include "weight/weight_data.hpp"

namespace turnout {
namespace {

using detail::RouterData;

/// Returns the experts that a token can choose among.
i64 check_routing(std::string_view operation, const Routing& routing, bool has_selection_bias,
                  i64 experts) {
  const auto [kind, renormalize, groups, top_groups, scale] = routing;
  if (!renormalize && (kind == Routing::Kind::TopKSoftmax || kind == Routing::Kind::SigmoidInput)) {
    fail(ErrorCode::InvalidArgument, operation,
         ": renormalize is false, but this kind of routing has no such choice; leave it out");
  }
  if (kind != Routing::Kind::SigmoidGroups) {
    if (groups == 1 && top_groups == 1 && scale == 1 && !has_selection_bias) return experts;
    fail(ErrorCode::InvalidArgument, operation,
         ": groups, a scale and a selection bias belong to routing by sigmoid in groups, which "
         "this router does not have");
  }
  if (groups < 1 || groups > backend::kMaxGroups || experts % groups != 0 || top_groups < 1 ||
      top_groups > groups || (top_groups < groups && experts < i64{2} * groups)) {
    fail(ErrorCode::InvalidArgument, operation, ": cannot keep ", top_groups, " of ", groups,
         " groups of ", experts, " experts; there must be 1 to ", backend::kMaxGroups,
         " equal groups of at least two");
  }
  if (!std::isfinite(scale)) {
    fail(ErrorCode::InvalidArgument, operation, ": the routing's scale is ", scale,
         ", but must be finite");
  }
  return experts / groups * top_groups;
}

backend::Gating gating_of(const Routing& routing) {
  if (routing.kind == Routing::Kind::SigmoidInput) return {backend::Scoring::SigmoidInput};
  if (routing.kind == Routing::Kind::SigmoidGroups) {
    return {backend::Scoring::SigmoidGroups, routing.renormalize, routing.groups,
            routing.top_groups, routing.scale};
  }
  // A softmax over the best k equals one over all experts, renormalized.
  return {backend::Scoring::Softmax,
          routing.kind == Routing::Kind::TopKSoftmax || routing.renormalize};
}

}  // namespace

RouterData::Contents RouterData::read(std::string_view operation, const Tensor& router, int top_k,
                                      const Routing& routing, const std::optional<Tensor>& bias,
                                      const std::optional<Tensor>& selection_bias, Stream stream) {
  const Dims& shape = router.shape();
  if (shape.size() != 2 || router.element_count() == 0 || shape[0] > backend::kMaxExperts) {
    fail(ErrorCode::InvalidArgument, operation, ": router has shape ", shape,
         ", but must be [experts, hidden], neither of them 0, with at most ", backend::kMaxExperts,
         " experts");
  }
  const i64 experts = shape[0];
  const i64 candidates = check_routing(operation, routing, selection_bias.has_value(), experts);
  const i64 limit = std::min<i64>(candidates, backend::kMaxTopK);
  if (top_k < 1 || top_k > limit) {
    fail(ErrorCode::InvalidArgument, operation, ": top_k is ", top_k, ", but with ", candidates,
         " experts to choose from it must be from 1 to ", limit);
  }
  const ParameterReader reader = {operation, "router", shape, stream};
  const Weight weight = split_rows(reader.floats("router", router, shape), shape[1]);
  // The GEMM reads a bias for each padded row, and a layer may add a gate to each of three parts.
  const i64 most_rows = round_up(3 * (experts + 1), quant::kPanelRows);
  Contents result = {top_k,
                     routing,
                     experts,
                     {weight, experts},
                     reader.bias("the router bias", bias, {experts}, experts, most_rows)};
  if (routing.kind == Routing::Kind::SigmoidGroups) {
    static constexpr float kZero = 0;
    result.selection_bias =
        reader.bias("the selection bias",
                    selection_bias.value_or(Tensor(&kZero, DType::Float32, {experts}, Dims{0})),
                    {experts}, experts, experts);
  }
  return result;
}

RouterData::RouterData(Contents given, Device device) : contents(std::move(given)) {
  Logits& logits = contents.logits;
  logits.weight = logits.weight.to(device);
  packed = {{WeightData::of(logits.weight).packed(), logits.count, move_to(contents.bias, device)},
            contents.experts,
            contents.top_k,
            gating_of(contents.routing)};
  packed.gating.selection_bias = move_to(contents.selection_bias, device);
  packed.gating.expert_scales = move_to(contents.expert_scales, device);
}

Router RouterData::make(Contents contents, Device device) {
  return Router(std::make_shared<const RouterData>(std::move(contents), device));
}

std::size_t ops::route(std::string_view operation, const Router& router, const Tensor& x,
                       const Tensor& ids, const Tensor& weights, const Request& request) {
  const backend::PackedRouter& packed = RouterData::of(router).packed;
  const Checks check{operation, router.device()};
  const backend::Backend& backend = check.backend(request.context.numerics);
  const i64 tokens = check.activations(x, router.hidden_size(), packed.top_k);
  Invocation invocation(check);
  const Rows& x_rows = invocation.read("x", x, {backend.input_alignment()});
  check.dtype("ids", ids.dtype(), {DType::Int32});
  check.dtype("weights", weights.dtype(), {DType::Float32});
  check.routing(ids, weights, x, packed.top_k);
  const Rows& id_rows = invocation.write("ids", ids, kGapless);
  const Rows& weight_rows = invocation.write("weights", weights, kGapless);
  if (tokens == 0) return 0;
  if (const i64 most = piece_tokens(packed.experts, request.context.numerics); tokens > most) {
    return in_pieces(invocation, x, most, request, [&](const Cut& cut, const Request& own) {
      return route(operation, router, cut(x), cut(ids), cut(weights), own);
    });
  }
  return invocation.run(
      backend.route_scratch_bytes(packed, tokens), request.launch_context(),
      [&](backend::Call call) { backend.route(x_rows, packed, id_rows, weight_rows, call); });
}

Router::Router(const Tensor& router, int top_k, const Routing& routing,
               const std::optional<Tensor>& bias, const std::optional<Tensor>& selection_bias,
               Stream stream)
    : Router(RouterData::make(
          RouterData::read("Router", router, top_k, routing, bias, selection_bias, stream),
          router.device())) {}

Router::Router(std::shared_ptr<const RouterData> data) : data_(std::move(data)) {}

void Router::operator()(const Tensor& x, const Tensor& ids, const Tensor& weights,
                        const Context& context) const {
  ops::route("Router", *this, x, ids, weights, {context});
}

std::size_t Router::workspace_bytes(std::int64_t max_tokens) const {
  ops::Checks{"Router.workspace_bytes", device()}.token_count(max_tokens, top_k());
  max_tokens = std::min(max_tokens, ops::piece_tokens(num_experts(), {}));
  if (max_tokens == 0) return 0;
  return ops::with_alignment_slack(
      ops::layer_staging_bytes(device(), max_tokens, hidden_size(), top_k()) +
      backend_of(device()).route_scratch_bytes(data_->packed, max_tokens));
}

void Router::prepare(DType dtype, std::int64_t max_tokens, const Numerics& numerics) const {
  const ops::Checks check{"Router.prepare", device()};
  check.activation_dtype("dtype", dtype);
  check.token_count(max_tokens, top_k());
  const backend::Backend& backend = check.backend(numerics);
  max_tokens = std::min(max_tokens, ops::piece_tokens(num_experts(), numerics));
  if (max_tokens > 0) backend.prepare_route(data_->packed, dtype, max_tokens);
}

Router Router::to(Device device) const { return RouterData::make(data_->contents, device); }

Device Router::device() const noexcept { return data_->contents.logits.weight.device(); }
std::int64_t Router::num_experts() const noexcept { return data_->packed.experts; }
std::int64_t Router::hidden_size() const noexcept {
  return data_->packed.logits.weight.layout.columns;
}
int Router::top_k() const noexcept { return data_->packed.top_k; }
const Routing& Router::routing() const noexcept { return data_->contents.routing; }

std::size_t Router::nbytes() const noexcept {
  const RouterData::Contents& contents = data_->contents;
  return contents.logits.weight.nbytes() + detail::nbytes_of(contents.bias) +
         detail::nbytes_of(contents.selection_bias) + detail::nbytes_of(contents.expert_scales);
}

}  // namespace turnout
