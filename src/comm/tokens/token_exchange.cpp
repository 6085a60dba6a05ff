#include "comm/tokens/token_exchange.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <type_traits>

#include "base/fail.hpp"
#include "comm/capabilities.hpp"
#include "comm/kernels/sources.hpp"
#include "comm/kernels/token_steps.hpp"
#include "comm/windows.hpp"

namespace turnout::comm {
namespace {

using Step = TokenExchange::Step;

struct Variant {
  Step step;
  const char* name;
  void (*on_cpu)(const TokenParams&);
  int threads = kTokenThreads;  ///< 0 if no GPU runs it.
  DType dtype = DType::Float32;
  DType partial = DType::Float32;
};

template <DType kType>
using ElementOf = std::conditional_t<kType == DType::Float32, Float32Element,
                                     HalfElement<kType == DType::BFloat16>>;

const char* element_name(DType dtype) {
  if (dtype == DType::Float32) return "Float32Element";
  return dtype == DType::Float16 ? "Float16Element" : "BFloat16Element";
}

using AnySteps = TokenSteps<Thread>;

template <auto kStep>
void step_on_cpu(const TokenParams& params) {
  (AnySteps{{}, params, 0, 1}.*kStep)();
}

template <DType kType, DType kPartial>
constexpr Variant sum_variant(int threads = kSumThreads) {
  const auto on_cpu = [](const TokenParams& params) {
    TokenSteps<Thread, ElementOf<kType>, ElementOf<kPartial>>{{}, params, 0, 1}.sum();
  };
  return {Step::Sum, "sum", on_cpu, threads, kType, kPartial};
}

/// Slots are for GPUs only, since only their GEMMs work in windows. The CPU-only variants come
/// last.
constexpr std::array kVariants = {
    Variant{Step::Send, "send", step_on_cpu<&AnySteps::send>},
    Variant{Step::SendSlots, "send_slots", nullptr},
    Variant{Step::AwaitTokens, "await_tokens", step_on_cpu<&AnySteps::await_tokens>},
    Variant{Step::Deliver, "deliver", step_on_cpu<&AnySteps::deliver>},
    Variant{Step::ReturnRows, "return_rows", step_on_cpu<&AnySteps::return_rows>},
    Variant{Step::AwaitReturns, "await_returns", step_on_cpu<&AnySteps::await_returns>},
    Variant{Step::SumSlots, "sum_slots", nullptr, kSlotSumThreads, DType::Float16, DType::BFloat16},
    Variant{Step::SumSlots, "sum_slots", nullptr, kSlotSumThreads, DType::BFloat16,
            DType::BFloat16},
    sum_variant<DType::Float32, DType::Float32>(),
    sum_variant<DType::Float16, DType::Float16>(),
    sum_variant<DType::BFloat16, DType::BFloat16>(),
    sum_variant<DType::Float16, DType::BFloat16>(),
    sum_variant<DType::Float16, DType::Float32>(0),
    sum_variant<DType::BFloat16, DType::Float32>(0)};

TokenLayout token_layout(const detail::CommState& state, i64 row_bytes, int top_k, i64 max_tokens) {
  const Topology& topology = state.topology;
  // Between nodes, each channel is a message of its own.
  const i64 channels = std::min<i64>({topology.nodes() > 1 ? 8 : 32, topology.least_sm_budget(),
                                      max_tokens, kMaxSegments / topology.size()});
  const u64 reach = state.heap->backing().stride() * topology.largest_node();
  const u64 unit = std::max<u64>(128, std::bit_ceil(reach) >> 31);
  const u64 row_room = round_up(row_bytes, kVectorBytes);
  return {topology.size(),
          topology.nodes(),
          topology.largest_node(),
          static_cast<int>(channels),
          static_cast<int>(ceil_div(max_tokens, channels)),
          top_k,
          row_room,
          round_up(row_room + top_k * (sizeof(int) + sizeof(float)), unit),
          unit};
}

}  // namespace

std::vector<cuda::KernelSource> token_sources() {
  std::vector<cuda::KernelSource> all;
  all.reserve(kVariants.size());
  for (const Variant& each : kVariants) {
    if (each.threads == 0) break;
    const std::string name = concat("turnout_", each.name);
    // The sort starts beside the blocks that send slots, so they take half an SM.
    all.push_back(
        {name,
         concat("#include \"comm/kernels/token_steps.hpp\"\nusing namespace turnout::comm;\n"
                "extern \"C\" __global__ void __launch_bounds__(",
                each.threads, each.step == Step::SendSlots ? ", 2)\n" : ", 1)\n", name,
                "(const __grid_constant__ TokenParams params) {\n  TokenSteps<Block, ",
                element_name(each.dtype), ", ", element_name(each.partial),
                ">{{}, params, int(blockIdx.x), int(gridDim.x)}.", each.name, "();\n}\n"),
         sources()});
  }
  return all;
}

TokenExchange::TokenExchange(detail::CommState& state, i64 row_bytes, int top_k, i64 max_tokens,
                             std::string_view operation) {
  state.agree_after_loading(operation, [&] {
    require_peer_atomics(state.topology, state.options.device);
    if (const Device device = state.options.device; device.is_cuda()) {
      cuda::preload(device.index, token_sources());
      for (const cuda::KernelSource& source : token_sources())
        kernels_.push_back(&cuda::load(device.index, source));
    }
    return std::string();
  });
  const TokenLayout& layout = params_.layout = token_layout(state, row_bytes, top_k, max_tokens);
  window_ = allocate_window(state, layout.window_bytes(), operation);
  params_.window = window_->handle;
  if (layout.nodes > 1) {
    net_buffer_ = allocate_net_buffer(state, layout.net_buffer_bytes(), operation);
    params_.net_buffer = net_buffer_->handle;
  }
  const Needs needs = {.barriers = state.topology.least_sm_budget(),
                       .signals = 2 * layout.channels};
  device_comm_ = detail::DeviceCommState::create(state, needs, operation, false);
  params_.comm = device_comm_->handle();
}

std::shared_ptr<TokenExchange> TokenExchange::shared(detail::CommState& state, i64 row_bytes,
                                                     int top_k, i64 max_tokens,
                                                     std::string_view operation) {
  std::erase_if(state.token_exchanges, [](const auto& entry) { return entry.second.expired(); });
  std::weak_ptr<TokenExchange>& known = state.token_exchanges[{row_bytes, top_k, max_tokens}];
  std::shared_ptr<TokenExchange> exchange = known.lock();
  // Some ranks may have dropped the layers that had it.
  const std::string own = (Writer() << (exchange ? exchange->params_.window.id : -1)).bytes();
  const bool all_have_it =
      std::ranges::all_of(state.control.all_gather(operation, own),
                          [&](const auto& message) { return message.bytes == own; });
  if (!exchange || !all_have_it)
    known = exchange =
        std::make_shared<TokenExchange>(state, row_bytes, top_k, max_tokens, operation);
  return exchange;
}

void TokenExchange::reserve_host_scratch(std::size_t bytes) {
  if (bytes <= host_scratch_bytes_) return;
  host_scratch_ = allocate_shared_with_host(Device::cpu(), bytes);
  host_scratch_bytes_ = bytes;
}

void TokenExchange::run(Step step, const TokenParams& params, Stream stream, DType dtype,
                        DType partial) const {
  const auto is_wanted = [&](const Variant& each) {
    return each.step == step && each.dtype == dtype && each.partial == partial;
  };
  const std::size_t index = std::ranges::find_if(kVariants, is_wanted) - kVariants.begin();
  if (kernels_.empty()) return kVariants.at(index).on_cpu(params);
  cuda::LaunchShape shape = {
      .blocks = 1, .threads = static_cast<unsigned>(kVariants.at(index).threads), .pdl = true};
  if (step == Step::Send || step == Step::SendSlots || step == Step::ReturnRows) {
    device_comm_->wake_proxy();
    shape.blocks = static_cast<unsigned>(params.layout.channels);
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
