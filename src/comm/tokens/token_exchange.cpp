#include "comm/tokens/token_exchange.hpp"

#include <algorithm>
#include <array>
#include <bit>

#include "base/fail.hpp"
#include "comm/capabilities.hpp"
#include "comm/kernels/sources.hpp"
#include "comm/kernels/token_steps.hpp"
#include "comm/windows.hpp"

namespace turnout::comm {
namespace {

using Step = TokenExchange::Step;

struct Variant {
  const char* step;
  const char* element;
  void (*on_cpu)(const TokenParams&);
  int threads = kTokenThreads;
};

template <class Element, auto kStep>
constexpr Variant variant(const char* step, const char* element = "Float32Element",
                          int threads = kTokenThreads) {
  return {
      step, element,
      [](const TokenParams& params) { (TokenSteps<Thread, Element>{{}, params, 0, 1}.*kStep)(); },
      threads};
}

using AnySteps = TokenSteps<Thread>;

/// In the order of Step, with a sum for each of DType's first three. Only GEMMs on a GPU fill
/// slots.
constexpr std::array kVariants = {
    variant<Float32Element, &AnySteps::send>("send"),
    variant<Float32Element, &AnySteps::await_tokens>("await_tokens"),
    variant<Float32Element, &AnySteps::deliver>("deliver"),
    variant<Float32Element, &AnySteps::return_rows>("return_rows"),
    variant<Float32Element, &AnySteps::await_returns>("await_returns"),
    variant<Float32Element, &AnySteps::sum>("sum", "Float32Element", kSumThreads),
    variant<Float16Element, &TokenSteps<Thread, Float16Element>::sum>("sum", "Float16Element",
                                                                      kSumThreads),
    variant<BFloat16Element, &TokenSteps<Thread, BFloat16Element>::sum>("sum", "BFloat16Element",
                                                                        kSumThreads),
    Variant{"sum_slots", "Float16Element", nullptr, kSlotSumThreads},
    Variant{"sum_slots", "BFloat16Element", nullptr, kSlotSumThreads}};

TokenLayout token_layout(const detail::Membership& member, i64 row_bytes, int top_k,
                         i64 max_tokens) {
  const Topology& topology = member.topology;
  // Between nodes, each lane is a message of its own.
  const i64 lanes = std::min<i64>({topology.nodes() > 1 ? 8 : 32, topology.least_sm_budget(),
                                   max_tokens, kMaxSegments / topology.size()});
  const u64 reach = member.heap->backing().stride() * topology.largest_node();
  const u64 unit = std::max<u64>(128, std::bit_ceil(reach) >> 31);
  const u64 row_room = round_up(row_bytes, kVectorBytes);
  return {topology.size(),
          topology.nodes(),
          topology.largest_node(),
          static_cast<int>(lanes),
          static_cast<int>(ceil_div(max_tokens, lanes)),
          top_k,
          row_room,
          round_up(row_room + (2 * top_k + 1) * sizeof(int), unit),
          unit};
}

}  // namespace

std::vector<cuda::KernelSource> token_sources() {
  std::vector<cuda::KernelSource> all;
  all.reserve(kVariants.size());
  for (const Variant& each : kVariants) {
    const std::string name = concat("turnout_", each.step);
    all.push_back(
        {name,
         concat("#include \"comm/kernels/token_steps.hpp\"\nusing namespace turnout::comm;\n"
                "extern \"C\" __global__ void __launch_bounds__(",
                each.threads, ", 1)\n", name,
                "(const __grid_constant__ TokenParams params) {\n  TokenSteps<Block, ",
                each.element, ">{{}, params, int(blockIdx.x), int(gridDim.x)}.", each.step,
                "();\n}\n"),
         sources()});
  }
  return all;
}

TokenExchange::TokenExchange(detail::Membership& member, i64 row_bytes, int top_k, i64 max_tokens,
                             std::string_view operation) {
  member.agree(operation, [&] {
    require_peer_atomics(member.topology, member.options.device);
    if (const Device device = member.options.device; device.is_cuda()) {
      cuda::preload(device.index, token_sources());
      for (const cuda::KernelSource& source : token_sources())
        kernels_.push_back(&cuda::load(device.index, source));
    }
    return std::string();
  });
  const TokenLayout& layout = params_.layout = token_layout(member, row_bytes, top_k, max_tokens);
  window_ = allocate_window(member, layout.window_bytes(), operation);
  params_.window = window_->handle;
  if (layout.nodes > 1) {
    mailbox_ = allocate_mailbox(member, layout.mailbox_bytes(), operation);
    params_.mailbox = mailbox_->handle;
  }
  const Needs needs = {.barriers = member.topology.least_sm_budget(), .signals = 2 * layout.lanes};
  endpoints_ = detail::Endpoints::create(member, needs, operation, false);
  params_.comm = endpoints_->handle();
}

std::shared_ptr<TokenExchange> TokenExchange::shared(detail::Membership& member, i64 row_bytes,
                                                     int top_k, i64 max_tokens,
                                                     std::string_view operation) {
  std::shared_ptr<TokenExchange>& known = member.token_exchanges[{row_bytes, top_k, max_tokens}];
  if (!known)
    known = std::make_shared<TokenExchange>(member, row_bytes, top_k, max_tokens, operation);
  return known;
}

void TokenExchange::run(Step step, const TokenParams& params, DType dtype, Stream stream) const {
  const std::size_t index = static_cast<std::size_t>(step) +
                            (step >= Step::Sum ? static_cast<std::size_t>(dtype) : 0) +
                            (step == Step::SumSlots ? 1 : 0);
  if (kernels_.empty()) return kVariants.at(index).on_cpu(params);
  cuda::LaunchShape shape = {.blocks = 1,
                             .threads = static_cast<unsigned>(kVariants.at(index).threads),
                             .dependent = true};
  if (step == Step::Send || step == Step::ReturnRows) {
    endpoints_->wake_proxy();
    shape.blocks = static_cast<unsigned>(params.layout.lanes);
  } else if (step == Step::Deliver) {
    shape.blocks = static_cast<unsigned>(params.layout.segments());
  } else if (step == Step::Sum) {
    const u64 pieces = params.tokens * ceil_div(params.row_bytes, kVectorBytes);
    shape.blocks = static_cast<unsigned>(std::min<u64>(ceil_div(pieces, kSumThreads), 1U << 20));
  } else if (step == Step::SumSlots) {
    shape.blocks = static_cast<unsigned>(params.comm.barriers);
  }
  cuda::launch(*kernels_.at(index), shape, &params, stream);
}

}  // namespace turnout::comm
