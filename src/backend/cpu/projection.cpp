#include "backend/cpu/projection.hpp"

#include <algorithm>

#include "backend/cpu/epilogues.hpp"
#include "backend/cpu/gemm.hpp"
#include "backend/cpu/huge_pages.hpp"
#include "backend/cpu/post_op.hpp"
#include "backend/cpu/tasks.hpp"

namespace turnout::cpu {
namespace {

using backend::Epilogue;
using backend::Projection;
using backend::Target;

/// Staging is a large share of a narrow product. A wide one reads its input often, and staged rows
/// spread better over the caches.
bool reads_in_place(const Kernel& kernel, i64 block_rows, const Target& target) {
  constexpr i64 kMostPanels = 16;
  return kernel.reads_in_place && kernel.expands(block_rows) && target.panels() <= kMostPanels &&
         target.weight.order() == nullptr &&
         target.weight.layout.columns % quant::kChunkColumns == 0;
}

/// Rounding many tokens costs a very narrow product more than bytes save it.
Kernel kernel_for(KernelSource kernels, const Rows& x, const Target& target) {
  constexpr i64 kMostPanels = 2;
  const quant::Encoding& encoding = target.weight.layout.encoding;
  const Kernel kernel = kernels(encoding, x.dtype);
  if (kernel.exact == nullptr || target.panels() > kMostPanels) return kernel;
  const Kernel exact = kernel.exact(encoding, x.dtype);
  return reads_in_place(exact, x.count, target) ? exact : kernel;
}

class DenseProduct {
 public:
  DenseProduct(Arena& arena, i64 columns, i64 tokens)
      : staged_x_(Staged::take(arena, std::min(tokens, kBatchTokens), columns)) {}

  /// `epilogue_for(out)` gives the epilogue for one batch of the target's output.
  template <class EpilogueFor>
  void operator()(KernelSource kernels, const Rows& x, const Target& target,
                  const EpilogueFor& epilogue_for) const {
    const Staged input(staged_x_, kernel_for(kernels, x, target), x.width);
    prefer_huge_pages(input.row(0), input.row(std::min(x.count, kBatchTokens)));
    for (i64 first = 0; first < x.count; first += kBatchTokens) {
      const Rows batch = batch_of(x, first);
      const DenseRows rows = dense_rows(input.kernel(), batch.count, target.panels());
      const bool in_place = reads_in_place(input.kernel(), rows.rows / rows.blocks(), target);
      if (!in_place) input.fill(batch, target.weight.order());
      gemm(in_place ? Staged::in_place(input.kernel(), batch) : input, target.weight, rows,
           epilogue_for(batch_of(target.out, first)), {target.first_panel(), target.panels()});
    }
  }

 private:
  std::byte* staged_x_;
};

}  // namespace

std::size_t linear_scratch_bytes(const quant::Layout& weight, i64 tokens) {
  Arena counter;
  const DenseProduct product(counter, weight.columns, tokens);
  return counter.used();
}

void linear(KernelSource kernels, const Rows& x, const quant::PackedWeight& weight,
            const Rows& bias, const Rows& out, Arena scratch) {
  const DenseProduct product(scratch, x.width, x.count);
  product(kernels, x, {weight, 0, out}, [&](const Rows& batch) { return Store{batch, bias}; });
}

void project(KernelSource kernels, const Rows& x, const Projection& projection, Arena scratch) {
  const backend::ProjectionSteps steps(projection, scratch);
  const DenseProduct product(scratch, x.width, x.count);
  for (const Target& target : steps.targets()) {
    with_constant(steps.epilogue, [&]<Epilogue kEpilogue>() {
      product(kernels, x, target,
              [&](const Rows& batch) { return Finish<kEpilogue>{batch, target.first_row}; });
    });
  }
  if (steps.post_op != backend::PostOp::None) run_post_op(steps.post_op, x.dtype, steps.step);
}

}  // namespace turnout::cpu
