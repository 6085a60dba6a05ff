#include "weight/assemble.hpp"

#include "backend/dispatch.hpp"
#include "quant/formats.hpp"

namespace turnout::detail {
namespace {

/// Returns whether the run is whole panels that are packed alike, which need only be copied.
bool copy_panels(const quant::RowRun& run, const WeightData& data, Stream stream) {
  const auto& [bytes, from, borrowed] = run.source.packed;
  const quant::Layout& to = data.layout;
  if (run.source.kind != quant::RowSource::Kind::Packed || run.zeros ||
      from.encoding != to.encoding || from.columns != to.columns) {
    return false;
  }
  const i64 source = from.padded_index(run.source_first);
  const i64 destination = to.padded_index(run.first);
  const i64 rows = to.padded_index(run.first + run.count) - destination;
  const bool in_step =
      (from.rows == to.rows && run.source_first % from.rows == run.first % to.rows) ||
      (run.source_first % from.rows + run.count <= from.rows &&
       run.first % to.rows + run.count <= to.rows);
  if (!in_step || from.padded_index(run.source_first + run.count) - source != rows ||
      (source | destination | rows) % quant::kPanelRows != 0) {
    return false;
  }
  const auto move = [&](i64 source_offset, i64 offset, i64 count) {
    const Device device = data.bytes.device();
    copy(Tensor(run.source.packed.data + source_offset, DType::UInt8, {count}, device),
         Tensor(data.writable() + offset, DType::UInt8, {count}, device), stream);
  };
  const i64 panel_bytes = to.chunk_offset(0, 1, 0);
  move(source / quant::kPanelRows * panel_bytes, destination / quant::kPanelRows * panel_bytes,
       rows / quant::kPanelRows * panel_bytes);
  move(from.row_scale_offset(0, source), to.row_scale_offset(0, destination), rows * 4);
  if (to.has_row_shifts())
    move(from.row_shift_offset(0, source), to.row_shift_offset(0, destination), rows);
  return true;
}

}  // namespace

void Runs::add(const quant::RowSource& source, i64 source_first, i64 count, bool zeros) {
  if (count > 0) runs_.push_back({source, source_first, next_, count, zeros});
  next_ += count;
}

quant::Findings Runs::survey(const quant::Layout& layout, Device device, Stream stream) const {
  return packing_of(device).survey(runs_, layout, stream);
}

void Runs::pack_into(const WeightData& data, Stream stream) const {
  std::vector<quant::RowRun> left = runs_;
  std::erase_if(left, [&](const quant::RowRun& run) { return copy_panels(run, data, stream); });
  packing_of(data.bytes.device()).pack(left, data.layout, data.writable(), stream);
  synchronize(data.bytes.device(), stream);
}

quant::ScaleType narrowest_scale_type(const quant::Layout& layout, const quant::Findings& found) {
  using quant::ScaleType;
  if (!layout.encoding.has_float_scales() || layout.group_size == 0) return layout.encoding.scale;
  if (quant::info_of(layout.encoding).has_blocks()) {
    return found.differs_within_panel != 0 ? ScaleType::Float32 : ScaleType::BlockFloat32;
  }
  if (found.wider_than_bfloat16 == 0) return ScaleType::BFloat16;
  return found.wider_than_float16 == 0 ? ScaleType::Float16 : ScaleType::Float32;
}

}  // namespace turnout::detail
