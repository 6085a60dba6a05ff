#include "backend/cuda/backend.hpp"

#include <array>
#include <tuple>
#include <vector>

#include "backend/cuda/copy.hpp"
#include "backend/cuda/experts.hpp"
#include "backend/cuda/gather.hpp"
#include "backend/cuda/kernel_store.hpp"
#include "backend/cuda/lookup.hpp"
#include "backend/cuda/moe_kernels.hpp"
#include "backend/cuda/plan/candidates.hpp"
#include "backend/cuda/plan/planner.hpp"
#include "backend/cuda/projection.hpp"
#include "backend/cuda/reorder.hpp"
#include "backend/cuda/router.hpp"

namespace turnout::gpu {
namespace {

using backend::Call;
using backend::ExpertsOp;
using backend::PackedRouter;
using quant::Layout;

/// Compiles and loads what `sources(tokens)` lists for every bucket up to `max_tokens`.
template <class Sources>
void preload_buckets(int device, i64 max_tokens, const Sources& sources) {
  std::vector<cuda::KernelSource> all;
  for (const i64 tokens : plan::buckets(max_tokens)) {
    for (const cuda::KernelSource& source : sources(tokens)) all.push_back(source);
  }
  cuda::preload(device, all);
}

class GpuBackend final : public backend::Backend {
 public:
  GpuBackend(int device, const Numerics& numerics, int sms)
      : store_(device, share_of(device, sms, false), numerics),
        router_store_(device, share_of(device, sms), numerics) {}

  [[nodiscard]] std::size_t input_alignment() const override { return 16; }

  void linear(const Rows& x, const quant::PackedWeight& weight, const Rows& bias, const Rows& out,
              Call call) const override {
    const Layout& layout = weight.layout;
    if (layout.rows == 0) return;
    launch(store_.gemm(linear_kind(x.dtype), layout, x.count), {x, weight, out, bias},
           store_.hardware(), call);
  }

  void project(const Rows& x, const backend::Projection& projection, Call call) const override {
    gpu::project(store_, x, projection, call);
  }

  void run_post_op(backend::PostOp post_op, DType dtype, const backend::PostOpParams& params,
                   Call call) const override {
    gpu::run_post_op(store_, post_op, dtype, params, call.stream);
  }

  void gather_qmm(const Rows& x, const quant::PackedWeight& weight,
                  const backend::Gathering& gathering, const Rows& out, Call call) const override {
    gpu::gather_qmm(store_, x, weight, gathering, out, call);
  }

  void gather_mm(const backend::StridedProduct& product, const Rows& out,
                 Call call) const override {
    gpu::gather_mm(store_, product, out, call);
  }

  void look_up(const backend::Lookup& lookup, backend::Call call) const override {
    gpu::look_up(store_, lookup, call.stream);
  }

  void route(const Rows& x, const PackedRouter& router, const Rows& ids, const Rows& weights,
             Call call) const override {
    gpu::route(router_store_, x, router, ids, weights, call);
  }

  void experts(const ExpertsOp& op, const backend::ExpertsOperands& operands,
               Call call) const override {
    const i64 tokens = op.local() ? operands.x.count : operands.arrivals.expected_tokens;
    const BatchKind batch = {operands.x.dtype, operands.out.dtype, plan::bucket(tokens)};
    const auto load = [&] { return ExpertKernels::load(store_, op, batch); };
    experts_.get({op, batch}, load).run(op, operands, call);
  }

  [[nodiscard]] i64 quantized_bytes(const backend::PackedExperts& experts) const override {
    const i64 bytes = fp8_record_bytes(experts.hidden());
    const bool takes = plan::may_quantize(store_.numerics(), plan::kFewestQuantizedRows) &&
                       bytes < 2 * experts.hidden() && !experts.first.layout.encoding.reordered &&
                       plan::has_fp8_tilings({experts.first.layout}, store_.hardware());
    return takes ? bytes : 0;
  }

  void quantize(const Rows& x, const Rows& out, Call call) const override {
    launch_quantize(store_.kernel(QuantizeKernel(x.dtype, x.width)), x, x.width, {},
                    fp8_records(out), call.stream);
  }

  [[nodiscard]] DType partial_dtype() const override { return kIntermediateType; }

  [[nodiscard]] std::size_t linear_scratch_bytes(const Layout& weight, i64 tokens) const override {
    return reorder_scratch_bytes(weight, tokens) +
           predecode_scratch_bytes(store_.numerics(), weight, tokens) +
           gemm_scratch_bytes(store_.numerics(), tokens, weight.columns);
  }

  [[nodiscard]] std::size_t gather_scratch_bytes(i64 slots, i64 matrices,
                                                 i64 packed_columns) const override {
    return gpu::gather_scratch_bytes(slots, matrices) +
           gemm_scratch_bytes(store_.numerics(), slots, packed_columns);
  }

  [[nodiscard]] std::size_t route_scratch_bytes(const PackedRouter& router,
                                                i64 tokens) const override {
    Arena counter;
    static_cast<void>(take_logits(counter, router.logits, tokens));
    return counter.used();
  }

  [[nodiscard]] std::size_t experts_scratch_bytes(const ExpertsOp& op, i64 tokens) const override {
    return gpu::experts_scratch_bytes(op, tokens, store_.numerics());
  }

  void prepare_linear(const Layout& weight, DType dtype, i64 max_tokens) const override {
    if (weight.rows == 0) return;
    preload_buckets(store_.device(), max_tokens, [&](i64 tokens) {
      const GemmKind kind = linear_kind(dtype);
      std::vector<cuda::KernelSource> sources;
      make_gemm(kind, weight, store_.plan_for(kind, weight, tokens), listing(sources));
      return sources;
    });
  }

  void prepare_route(const PackedRouter& router, DType dtype, i64 max_tokens) const override {
    preload_buckets(store_.device(), max_tokens, [&](i64 tokens) {
      return router_sources(router_store_, router, dtype, tokens);
    });
  }

  void prepare_experts(const ExpertsOp& op, DType dtype, DType out_dtype,
                       i64 max_tokens) const override {
    preload_buckets(store_.device(), max_tokens, [&](i64 tokens) {
      return ExpertKernels::sources(store_, op, {dtype, out_dtype, tokens});
    });
    if (op.local()) return;
    // Loading waits for running kernels, so a rank must not load one to stage or quantize a tensor.
    cuda::preload(store_.device(), std::array{copy_source()});
    if (dtype == DType::UInt8 || quantized_bytes(op.experts) == 0) return;
    cuda::preload(store_.device(), std::array{QuantizeKernel(dtype, op.experts.hidden()).source()});
    prepare_experts(op, DType::UInt8, out_dtype, max_tokens);
  }

 private:
  static GemmKind linear_kind(DType dtype) { return {dtype, RowMap::Dense, Epilogue::Store}; }

  KernelStore store_;
  KernelStore router_store_;  ///< A router runs before its rank sends, and may use clusters.
  mutable Memo<ExpertsKey, ExpertKernels> experts_;
};

}  // namespace

const backend::Backend& backend(int device, const Numerics& numerics, int sms) {
  // Never destroyed: other threads may still be calling while the process exits.
  static auto* const backends = new Memo<std::tuple<int, Numerics, int>, const GpuBackend*>;
  return *backends->get({device, numerics, sms},
                        [&] { return new GpuBackend(device, numerics, sms); });
}

}  // namespace turnout::gpu
