#include "ops/gpu/backend.hpp"

#include <array>
#include <map>
#include <mutex>
#include <shared_mutex>
#include <vector>

#include "ops/gpu/gemm.hpp"
#include "ops/gpu/moe.hpp"
#include "plan/planner.hpp"

namespace turnout::gpu {
namespace {

using format::Call;
using format::Layout;
using format::PackedLayer;

/// Values made once for each key, and kept. Making one blocks no other thread.
template <class Key, class Value>
class Memo {
 public:
  template <class Make>
  const Value& get(const Key& key, const Make& make) {
    {
      const std::shared_lock lock(mutex_);
      if (const auto found = values_.find(key); found != values_.end()) return found->second;
    }
    Value value = make();
    const std::scoped_lock lock(mutex_);
    return values_.try_emplace(key, std::move(value)).first->second;
  }

 private:
  std::shared_mutex mutex_;
  std::map<Key, Value> values_;
};

i64 key_of(const format::Encoding& encoding) {
  return static_cast<i64>(encoding.code) << 16 | static_cast<i64>(encoding.scale) << 8 |
         encoding.chunk_scales;
}

/// Compiles and loads what `sources(tokens)` lists for every bucket up to `max_tokens`.
template <class Sources>
void preload_buckets(int device, i64 max_tokens, const Sources& sources) {
  std::vector<cuda::KernelSource> all;
  for (i64 tokens = 0; tokens < max_tokens;) {
    tokens = plan::bucket(tokens + 1);
    for (const cuda::KernelSource& source : sources(tokens)) all.push_back(source);
  }
  cuda::preload(device, all);
}

class GpuBackend final : public format::Backend {
 public:
  explicit GpuBackend(int device)
      : device_(device), hardware_(hardware_of(cuda::capabilities(device))) {}

  [[nodiscard]] std::size_t input_alignment() const override { return 16; }

  void linear(const Rows& x, const format::PackedWeight& weight, const Rows& bias, const Rows& out,
              Call call) const override {
    const Layout& layout = weight.layout;
    if (layout.rows == 0) return;
    const i64 tokens = plan::bucket(x.count);
    const Gemm& gemm = linears_.get(
        {tokens, layout.rows, layout.columns, key_of(layout.encoding), static_cast<i64>(x.dtype)},
        [&] {
          const plan::GemmPlan plan = plan_linear(layout, tokens);
          return Gemm{plan, &cuda::load(device_, linear_source(layout, x.dtype, plan))};
        });
    launch(gemm, {x, weight, out, bias}, hardware_, call.stream);
  }

  void route(const Rows& x, const PackedLayer& layer, const Rows& ids, const Rows& weights,
             Call call) const override {
    kernels_for(x, layer).route(x, layer, ids, weights, call);
  }

  void experts(const Rows& x, const PackedLayer& layer, const Rows& ids, const Rows& weights,
               const Rows& out, Call call) const override {
    kernels_for(x, layer).experts(x, layer, ids, weights, out, call);
  }

  void moe(const Rows& x, const PackedLayer& layer, const Rows& out, Call call) const override {
    kernels_for(x, layer).moe(x, layer, out, call);
  }

  [[nodiscard]] std::size_t linear_scratch_bytes(const Layout& /*weight*/,
                                                 i64 /*tokens*/) const override {
    return 0;
  }

  [[nodiscard]] std::size_t moe_scratch_bytes(const PackedLayer& layer, i64 tokens) const override {
    return gpu::moe_scratch_bytes(layer, tokens);
  }

  void prepare_linear(const Layout& weight, DType dtype, i64 max_tokens) const override {
    if (weight.rows == 0) return;
    preload_buckets(device_, max_tokens, [&](i64 tokens) {
      return std::array{linear_source(weight, dtype, plan_linear(weight, tokens))};
    });
  }

  void prepare_moe(const PackedLayer& layer, DType dtype, i64 max_tokens) const override {
    preload_buckets(device_, max_tokens, [&](i64 tokens) {
      return MoeKernels::sources(hardware_, layer, dtype, tokens);
    });
  }

 private:
  [[nodiscard]] plan::GemmPlan plan_linear(const Layout& weight, i64 tokens) const {
    return plan::plan_gemm({.weight = weight, .rows = tokens}, hardware_);
  }

  static cuda::KernelSource linear_source(const Layout& weight, DType dtype,
                                          const plan::GemmPlan& plan) {
    return gemm_source({dtype, RowMap::Dense, Epilogue::Store}, weight.encoding, plan.tiling);
  }

  const MoeKernels& kernels_for(const Rows& x, const PackedLayer& layer) const {
    const i64 tokens = plan::bucket(x.count);
    return layers_.get({tokens, layer.experts(), layer.hidden(), layer.intermediate(), layer.top_k,
                        layer.router_parts, key_of(layer.gate_up.layout.encoding),
                        key_of(layer.down.layout.encoding), static_cast<i64>(x.dtype)},
                       [&] { return MoeKernels(device_, hardware_, layer, x.dtype, tokens); });
  }

  int device_;
  plan::Hardware hardware_;
  mutable Memo<std::array<i64, 5>, Gemm> linears_;
  mutable Memo<std::array<i64, 9>, MoeKernels> layers_;
};

}  // namespace

const format::Backend& backend(int device) {
  // Never destroyed: other threads may still be calling while the process exits.
  static auto* const backends = new Memo<int, const GpuBackend*>;
  return *backends->get(device, [&] { return new GpuBackend(device); });
}

}  // namespace turnout::gpu
