#include "backend/cuda/packing.hpp"

#include <algorithm>
#include <array>
#include <atomic>

#include "backend/cuda/kernel_store.hpp"
#include "backend/cuda/source.hpp"
#include "runtime/memory.hpp"

namespace turnout::gpu {
namespace {

using kernels::PackStage;
using quant::Layout;
using quant::RowRun;

template <class Enum>
std::string spelled(const char* type, Enum value) {
  return concat("quant::", type, '(', static_cast<int>(value), ')');
}

cuda::KernelSource packing_source(const std::string& name, const std::string& params,
                                  const std::string& function) {
  return kernel_source("turnout_" + name, "packing/packing.cuh", kernels::kPackThreads, params,
                       function, 0, 1);
}

PackKernel kernel_for(const RowRun& run, const Layout& layout) {
  const quant::RowSource& source = run.source;
  const bool plain_source = source.kind == quant::RowSource::Kind::Packed
                                ? source.packed.layout.encoding == layout.encoding &&
                                      source.first_column % quant::kChunkColumns == 0
                                : source.values.first.in_pieces;
  const bool regular = plain_source && !run.zeros && run.first % 2 == 0 && run.count % 2 == 0 &&
                       layout.rows % quant::kPanelRows == 0 &&
                       layout.columns % quant::kChunkColumns == 0;
  const quant::StridedRow& scales = source.scales.first;
  return {{layout.encoding, layout.group_size, source.values.first.type, scales.type,
           source.rounding, scales.in_pieces && scales.type == quant::NumberType::Float32,
           source.offsets.first.data != nullptr, source.offsets.first.type, regular},
          source.kind};
}

/// No PDL, so that the kernel after it cannot read weights that it has yet to write.
void launch_blocks(const cuda::Kernel& kernel, i64 blocks, const void* params, Stream stream) {
  cuda::launch(kernel,
               {.blocks = static_cast<unsigned>(std::min(blocks, kMaxBlocks)),
                .threads = kernels::kPackThreads},
               params, stream);
}

i64 blocks_for_warps(i64 warps) { return ceil_div(warps, kernels::kPackThreads / 32); }

void launch_stage(const KernelStore& store, const kernels::PackParams& params, Stream stream) {
  const auto& [stage, run, layout, packed, found] = params;
  const i64 rows = layout.padded_index(run.first + run.count) - layout.padded_index(run.first);
  const i64 spans = ceil_div(layout.chunks(), kernels::kPackSpanChunks);
  launch_blocks(store.kernel(kernel_for(run, layout)),
                stage == PackStage::Steps ? ceil_div(rows, quant::kPanelRows) * spans
                                          : blocks_for_warps(rows),
                &params, stream);
}

/// Pinned memory, so that a survey takes none of the device's. Calls take its places in turn.
quant::Findings& next_findings(int device) {
  constexpr unsigned kPlaces = 1024;
  static const auto* const memory =
      new std::shared_ptr(cuda::allocate_pinned(device, kPlaces * sizeof(quant::Findings)));
  static std::atomic<unsigned> turn = 0;
  return static_cast<quant::Findings*>(memory->get())[turn++ % kPlaces] = {};
}

class GpuPacking final : public backend::Packing {
 public:
  explicit GpuPacking(int device) : store_(device, share_of(device)) {}

  [[nodiscard]] quant::Findings survey(std::span<const RowRun> runs, const Layout& layout,
                                       Stream stream) const override {
    quant::Findings& found = next_findings(store_.device());
    for (const RowRun& run : runs) {
      launch_stage(store_, {PackStage::Survey, run, layout, nullptr, &found}, stream);
    }
    cuda::synchronize(store_.device(), stream);
    return found;
  }

  void pack(std::span<const RowRun> runs, const Layout& layout, u8* packed,
            Stream stream) const override {
    for (const RowRun& run : runs) {
      for (const PackStage stage : {PackStage::RowScales, PackStage::Steps}) {
        launch_stage(store_, {stage, run, layout, packed, nullptr}, stream);
      }
    }
  }

  void find_maxima(const quant::RowSource& dense, i64 tiles, Stream stream) const override {
    const kernels::MaximaParams params = {dense, tiles};
    launch_blocks(store_.kernel(MaximaKernel()), blocks_for_warps(tiles), &params, stream);
  }

  void dequantize(const quant::PackedWeight& weight, float* out, Stream stream) const override {
    const quant::Layout& layout = weight.layout;
    const kernels::DequantizeParams params = {weight, out};
    launch_blocks(store_.kernel(DequantizeKernel{layout.encoding.element}),
                  blocks_for_warps(layout.experts * layout.rows), &params, stream);
  }

 private:
  KernelStore store_;
};

}  // namespace

cuda::KernelSource PackKernel::source() const {
  constexpr std::array kRows = {"CodedRow", "DenseRow", "PackedRow"};
  const auto& [encoding, group_size, values, scales, rounding, scales_in_pieces, has_offsets,
               offsets, regular] = constants;
  return packing_source(
      "pack", "PackParams",
      concat("pack<kernels::PackConstants{", encoding_name(encoding), ", ", group_size, ", ",
             spelled("NumberType", values), ", ", spelled("NumberType", scales), ", ",
             spelled("ScaleType", rounding), ", ", +scales_in_pieces, ", ", +has_offsets, ", ",
             spelled("NumberType", offsets), ", ", +regular,
             "}, quant::", kRows.at(static_cast<std::size_t>(kind)), '>'));
}

cuda::KernelSource MaximaKernel::source() {
  return packing_source("find_maxima", "MaximaParams", "find_maxima");
}

cuda::KernelSource DequantizeKernel::source() const {
  return packing_source("dequantize", "DequantizeParams",
                        "dequantize<" + spelled("Element", element) + '>');
}

const backend::Packing& packing(int device) {
  static auto* const all = new Memo<int, const GpuPacking*>;
  return *all->get(device, [&] { return new GpuPacking(device); });
}

}  // namespace turnout::gpu
