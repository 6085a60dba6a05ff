// Weights made of other weights' rows.
#include <algorithm>
#include <utility>
#include <vector>

#include "base/fail.hpp"
#include "base/parallel.hpp"
#include "quant/formats.hpp"
#include "turnout/weight.hpp"
#include "weight/assemble.hpp"
#include "weight/column_orders.hpp"
#include "weight/parts.hpp"
#include "weight/weight_data.hpp"

namespace turnout {
namespace {

using detail::Runs;
using detail::WeightData;

const quant::Layout& packed_layout(const Weight& weight) { return WeightData::of(weight).layout; }

template <class Value>
void check_same(std::string_view name, std::size_t index, std::string_view property,
                const Value& value, const Value& first) {
  if (value != first) {
    fail(ErrorCode::InvalidArgument, name, ": part ", index, " has ", property, " ", value,
         " and part 0 has ", first, "; the parts must agree");
  }
}

void check_alike(std::string_view name, std::span<const Weight> parts, bool rows_may_differ) {
  if (parts.empty())
    fail(ErrorCode::InvalidArgument, name, ": there are no parts; expected at least one");
  const Weight& first = parts[0];
  const auto offsets = [](const Weight& part) -> std::string_view {
    return packed_layout(part).encoding.offset == quant::Offset::Bias ? "biases" : "zero points";
  };
  for (std::size_t index = 1; index < parts.size(); ++index) {
    const Weight& part = parts[index];
    check_same(name, index, "format", part.format(), first.format());
    check_same(name, index, "device", part.device(), first.device());
    Dims shape = part.shape();
    if (rows_may_differ) shape[-2] = first.shape()[-2];
    if (shape != first.shape()) check_same(name, index, "shape", part.shape(), first.shape());
    const quant::Encoding& encoding = packed_layout(part).encoding;
    check_same(name, index, "bits", encoding.code_bits(),
               packed_layout(first).encoding.code_bits());
    if (encoding.has_float_offsets())
      check_same(name, index, "its offsets as", offsets(part), offsets(first));
    // A group as long as the row is the same as one scale per row.
    if (packed_layout(part).row_groups() != packed_layout(first).row_groups()) {
      check_same(name, index, "group size", part.group_size(), first.group_size());
    }
  }
}

/// The parts' own layout, or for float scales that are stored in different ways one that holds all.
quant::Layout common_layout(std::span<const Weight> parts, const Runs& runs, const Dims& shape) {
  quant::Layout layout = packed_layout(parts[0]);
  layout.experts = shape.size() == 3 ? shape[0] : 1;
  layout.rows = shape[-2];
  quant::Encoding& encoding = layout.encoding;
  const bool alike = std::ranges::all_of(
      parts, [&](const Weight& part) { return packed_layout(part).encoding == encoding; });
  // Rows that move may no longer share their panel's scales.
  if (alike && encoding.scale != quant::ScaleType::BlockFloat32) return layout;
  for (const Weight& part : parts) {
    encoding.offset = std::max(encoding.offset, packed_layout(part).encoding.offset);
    if (!packed_layout(part).encoding.reordered) continue;
    encoding.reordered = true;
    encoding.chunk_scales = packed_layout(part).encoding.chunk_scales;
    layout.group_size = packed_layout(part).group_size;
  }
  if (layout.row_groups() == 1 && !alike && !encoding.reordered &&
      quant::info_of(encoding).takes_whole_rows()) {
    encoding = {.element = encoding.element, .offset = encoding.offset};
    layout.group_size = 0;
  } else {
    encoding.scale =
        detail::narrowest_scale_type(layout, runs.survey(layout, parts[0].device(), nullptr));
  }
  return layout;
}

Weight join(std::span<const Weight> parts, const Runs& runs, const Dims& shape) {
  const quant::Layout layout = common_layout(parts, runs, shape);
  const bool stacks = shape.size() > parts[0].shape().size();
  detail::ColumnOrders orders(layout);
  for (i64 index = 0; layout.encoding.reordered && index < std::ssize(parts); ++index) {
    orders.add(concat("Weight.concat: part ", index),
               detail::orders_of(WeightData::of(parts[index])), stacks ? index : 0,
               stacks ? 1 : layout.experts);
  }
  WeightData data = WeightData::allocate(layout, shape.size() == 3, parts[0].device());
  runs.pack_into(data, nullptr);
  orders.write(data, nullptr);
  return WeightData::wrap(std::move(data));
}

/// Cuts each half of each matrix to `rows`, or fills it up with zeros.
Weight resize_halves(const Weight& gate_up, i64 rows) {
  const i64 half = packed_layout(gate_up).rows / 2;
  if (rows == half) return gate_up;
  const i64 kept = std::min(half, rows);
  const quant::RowSource source = detail::rows_of(gate_up);
  Runs runs;
  for (i64 index = 0; index < 2 * packed_layout(gate_up).experts; ++index) {
    runs.add(source, index * half, kept);
    runs.add(source, 0, rows - kept, true);
  }
  Dims shape = gate_up.shape();
  shape[-2] = 2 * rows;
  return join({&gate_up, 1}, runs, shape);
}

/// Makes experts in order. Small ones are made a thread each, several at a time, since much of
/// one's work, such as reading it, is serial.
class ExpertsAhead {
 public:
  ExpertsAhead(i64 count, const std::function<Weight(i64)>& make) : count_(count), make_(make) {}

  Weight next() {
    if (taken_ == ready_.size()) {
      ready_.assign(std::min(batch_, count_ - made_), std::nullopt);
      parallel_for(std::ssize(ready_),
                   [&](i64 at, int /*thread*/) { ready_[at] = make_(made_ + at); });
      made_ += std::ssize(ready_);
      taken_ = 0;
    }
    const Weight matrix = std::exchange(ready_[taken_++], std::nullopt).value();
    const i64 values = matrix.shape()[0] * matrix.shape()[1];
    if (!matrix.device().is_cuda() && values * thread_count() <= kMostValues)
      batch_ = thread_count();
    return matrix;
  }

 private:
  static constexpr i64 kMostValues = i64{1} << 27;

  i64 count_;
  const std::function<Weight(i64)>& make_;
  i64 batch_ = 1;
  i64 made_ = 0;
  std::size_t taken_ = 0;
  std::vector<std::optional<Weight>> ready_;
};

}  // namespace

// A packed expert is one run each of chunks, row scales, any shifts and any order, so its bytes
// need only be copied.
std::optional<Weight> detail::stack_alike(i64 count, Device device,
                                          const std::function<Weight(i64)>& expert) {
  std::optional<WeightData> data;
  ExpertsAhead experts(count, expert);
  for (i64 index = 0; index < count; ++index) {
    const Weight matrix = experts.next();
    const auto [source, one, borrowed] = WeightData::of(matrix).packed();
    if (!data)
      data = WeightData::allocate({one.encoding, one.group_size, count, one.rows, one.columns},
                                  true, device);
    if (one.encoding != data->layout.encoding) return std::nullopt;
    const auto copy_bytes = [&](const u8* from, i64 offset, i64 bytes) {
      copy(Tensor(from, DType::UInt8, {bytes}, matrix.device()),
           Tensor(data->writable() + offset, DType::UInt8, {bytes}, device));
    };
    const i64 chunk_bytes = one.row_scale_offset(0, 0);
    copy_bytes(source, data->layout.chunk_offset(index, 0, 0), chunk_bytes);
    copy_bytes(source + chunk_bytes, data->layout.row_scale_offset(index, 0),
               4 * one.padded_rows());
    if (one.has_row_shifts()) {
      copy_bytes(source + one.row_shift_offset(0, 0), data->layout.row_shift_offset(index, 0),
                 one.padded_rows());
    }
    if (one.encoding.reordered)
      copy_bytes(source + one.order_offset(0), data->layout.order_offset(index), 4 * one.columns);
    synchronize(device);
  }
  return WeightData::wrap(*std::move(data));
}

Weight Weight::concat(std::span<const Weight> parts) {
  check_alike("Weight.concat", parts, true);
  if (parts.size() == 1 && !WeightData::of(parts[0]).borrowed) return parts[0];
  Dims shape = parts[0].shape();
  for (const Weight& part : parts.subspan(1)) shape[-2] += packed_layout(part).rows;
  Runs runs;
  for (i64 expert = 0; expert < packed_layout(parts[0]).experts; ++expert) {
    for (const Weight& part : parts) {
      const i64 rows = packed_layout(part).rows;
      runs.add(detail::rows_of(part), expert * rows, rows);
    }
  }
  return join(parts, runs, shape);
}

Weight Weight::stack(std::span<const Weight> experts) {
  check_alike("Weight.stack", experts, false);
  const Dims shape = experts[0].shape();
  if (shape.size() != 2) {
    fail(ErrorCode::InvalidArgument, "Weight.stack: the parts have shape ", shape,
         "; expected matrices [N, K]");
  }
  Runs runs;
  for (const Weight& expert : experts) runs.add(detail::rows_of(expert), 0, shape[0]);
  return join(experts, runs, {std::ssize(experts), shape[0], shape[1]});
}

Weight detail::as_stack(const Weight& matrix) {
  WeightData data = WeightData::of(matrix);
  data.stacked = true;
  return WeightData::wrap(std::move(data));
}

Weight detail::pad_halves(const Weight& gate_up) {
  return resize_halves(gate_up, round_up(packed_layout(gate_up).rows / 2, quant::kPanelRows));
}

Weight detail::unpad_halves(const Weight& padded, i64 intermediate) {
  return resize_halves(padded, intermediate);
}

}  // namespace turnout
