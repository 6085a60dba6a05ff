#include "ops/weight_shape.hpp"

#include <algorithm>

#include "base/fail.hpp"
#include "format/scaling.hpp"

namespace turnout::detail {
namespace {

using format::CodeType;
using format::ScaleType;

format::Layout w8_layout(std::string_view name, int group_size) {
  if (group_size == kPerRow) return {.encoding = {CodeType::Int8}};
  if (group_size == 0) group_size = 32;
  if (group_size != 32 && group_size != 64 && group_size != 128) {
    fail(ErrorCode::InvalidArgument, name, ": group size ", group_size,
         " is not one of w8's; expected 32, 64, 128, or ", kPerRow, " for one scale per row");
  }
  const int chunk_scales = std::max(1, format::kChunkColumns / group_size);
  return {.encoding = {CodeType::Int8, ScaleType::Float16, chunk_scales}, .group_size = group_size};
}

format::Layout format_layout(std::string_view name, Format format, int group_size) {
  if (format == Format::W8) return w8_layout(name, group_size);
  if (format == Format::Nvfp4) {
    if (group_size != 0 && group_size != format::kNvfp4Group) {
      fail(ErrorCode::InvalidArgument, name, ": group size ", group_size,
           " is not nvfp4's; expected ", format::kNvfp4Group);
    }
    return {.encoding = {CodeType::E2M1, ScaleType::E5M3, format::kChunkSteps},
            .group_size = format::kNvfp4Group};
  }
  if (group_size != 0) {
    fail(ErrorCode::InvalidArgument, name, ": group size ", group_size, " was given, but ", format,
         " has no groups; leave it out");
  }
  return {.encoding = {format == Format::BFloat16 ? CodeType::BFloat16 : CodeType::Float16}};
}

}  // namespace

void check_matrices(std::string_view name, std::string_view role, const Tensor& tensor) {
  if (tensor.rank() != 2 && tensor.rank() != 3) {
    fail(ErrorCode::InvalidArgument, name, ": the shape of the ", role, " is ", tensor.shape(),
         "; expected a matrix [N, K] or a stack [E, N, K]");
  }
  if (tensor.data() == nullptr && tensor.element_count() > 0) {
    fail(ErrorCode::InvalidArgument, name, ": the pointer to the ", role, " of shape ",
         tensor.shape(), " is null");
  }
}

format::Layout layout_for(std::string_view name, Format format, int group_size, const Dims& shape) {
  format::Layout layout = format_layout(name, format, group_size);
  layout.experts = shape.size() == 3 ? shape[0] : 1;
  layout.rows = shape[-2];
  layout.columns = shape[-1];
  if (layout.group_size > 0 && layout.columns % layout.group_size != 0) {
    fail(ErrorCode::InvalidArgument, name, ": the weight is ", shape, ", but K = ", layout.columns,
         " must be a multiple of the ", format, " group size, ", layout.group_size);
  }
  return layout;
}

void check_part(std::string_view name, const Dims& part, Device device, const Dims& shape) {
  if (device.is_cuda()) {
    fail(ErrorCode::InvalidArgument, name, ": it is on ", device, "; a part must be on cpu");
  }
  if (part[-1] != shape[-1]) {
    fail(ErrorCode::InvalidArgument, name, ": it holds a weight of shape ", part,
         "; expected K = ", shape[-1]);
  }
}

void check_part_rows(std::span<const format::RowRun> runs, const format::Layout& layout) {
  i64 rows = 0;
  for (const format::RowRun& run : runs) rows += run.count;
  if (rows != layout.experts * layout.rows) {
    fail(ErrorCode::InvalidArgument, "Weight: the parts have ", rows, " rows in all; expected ",
         layout.experts * layout.rows);
  }
}

Array on_host(const Tensor& tensor, Stream stream) {
  if (!tensor.device().is_cuda()) return {tensor, nullptr};
  Array host(tensor.dtype(), tensor.shape());
  copy(tensor, host, stream);
  return host;
}

}  // namespace turnout::detail
