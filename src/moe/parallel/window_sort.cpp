#include "moe/parallel/window_sort.hpp"

#include "backend/cuda/moe_kernels.hpp"
#include "backend/cuda/source.hpp"
#include "moe/parallel/window_sort_params.hpp"

namespace turnout::ops {

cuda::KernelSource WindowSort::source(i64 experts) {
  // Half an SM, so that it starts beside a block that is still sending.
  return {"turnout_window_sort",
          concat("#include \"moe/parallel/window_sort.cuh\"\nusing namespace turnout::kernels;\n"
                 "extern \"C\" __global__ void __launch_bounds__(kSortThreads, 2)\n"
                 "turnout_window_sort(const __grid_constant__ WindowSortParams params) {\n"
                 "  WindowSort<",
                 gpu::expert_capacity(experts), ">{params}();\n}\n"),
          kernels::sources()};
}

WindowSort::WindowSort(int device, i64 experts, int sms)
    : kernel_(&cuda::load(device, source(experts))), sms_(sms) {}

void WindowSort::launch(const comm::TokenParams& sent, const kernels::SortParams& sort, i64 tokens,
                        bool follows_send, Stream stream) const {
  const comm::TokenLayout& layout = sent.layout;
  const kernels::WindowSortParams params = {
      sent, sort, static_cast<int>(sent.window.stride / layout.unit),
      static_cast<int>(layout.record_bytes / layout.unit), follows_send};
  gpu::launch_with_pdl(*kernel_, gpu::sort_blocks(tokens * layout.top_k, {.sms = sms_}),
                       kernels::kSortThreads, &params, stream);
}

}  // namespace turnout::ops
