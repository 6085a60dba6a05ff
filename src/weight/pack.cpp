// Packing into the caller's memory.
#include "base/fail.hpp"
#include "quant/formats.hpp"
#include "weight/assemble.hpp"
#include "weight/column_orders.hpp"
#include "weight/layout.hpp"
#include "weight/sources.hpp"

namespace turnout {
namespace {

using detail::WeightData;

constexpr const char* kPackName = "WeightLayout.pack";

/// One call's destination. Nothing is written until every check has passed.
class Destination {
 public:
  Destination(const WeightLayout& layout, const Tensor& memory, Stream stream)
      : layout_(layout),
        data_(WeightData::borrow(concat(kPackName, ": memory"), detail::layout_of(layout),
                                 layout.shape().size() == 3, Array(memory, nullptr))),
        stream_(stream),
        orders_(data_.layout) {
    synchronize(memory.device(), stream);  // It refuses a capture before anything is queued.
  }

  [[nodiscard]] const quant::Layout& layout() const { return data_.layout; }

  void check_place(const Dims& shape, Device device, RowPlace place) const {
    const quant::Layout& to = layout();
    if (device != data_.bytes.device()) {
      fail(ErrorCode::InvalidArgument, kPackName, ": the rows are on ", device,
           " and the memory on ", data_.bytes.device(), "; they must be on one device");
    }
    if (shape[-1] != to.columns || place.expert < 0 || place.row < 0 ||
        matrices(shape) > to.experts - place.expert || shape[-2] > to.rows - place.row) {
      fail(ErrorCode::InvalidArgument, kPackName, ": a weight of shape ", shape, " at expert ",
           place.expert, " and row ", place.row, " does not fit one of shape ", layout_.shape());
    }
    static_cast<void>(layout_.slice(-2, place.row, place.row + shape[-2]));
  }

  void check_groups(int group_size, bool one_group, bool zero_points, int bits) const {
    const LayoutOptions& own = layout_.options();
    if (bits != own.bits) {
      fail(ErrorCode::InvalidArgument, kPackName, ": the rows have ", bits,
           " bits, but the layout has ", own.bits);
    }
    if (own.bits != 0 && own.zero_points && !zero_points) {
      fail(ErrorCode::InvalidArgument, kPackName,
           ": the rows have biases, but the layout has zero points");
    }
    if (group_size != own.group_size && layout().columns > 0 &&
        (!one_group || layout().row_groups() != 1)) {
      fail(ErrorCode::InvalidArgument, kPackName, ": the rows have group size ", group_size,
           ", but the layout has ", own.group_size);
    }
    if (zero_points && !own.zero_points) {
      fail(ErrorCode::InvalidArgument, kPackName,
           ": the rows have zero points, but the layout has none");
    }
  }

  void add(const quant::RowSource& source, const Dims& shape, RowPlace place) {
    const bool whole = shape[-2] == layout().rows;
    for (i64 matrix = 0; matrix < (whole ? 1 : matrices(shape)); ++matrix) {
      runs_.skip_to((place.expert + matrix) * layout().rows + place.row);
      runs_.add(source, matrix * shape[-2], shape[-2] * (whole ? matrices(shape) : 1));
    }
  }

  /// Rows that join others in a matrix must have the order of those.
  void add_orders(const std::optional<Array>& orders, const Dims& shape, RowPlace place) {
    if (orders && !layout_.options().reordered) {
      fail(ErrorCode::InvalidArgument, kPackName,
           ": the rows have a column order, but the layout is not reordered");
    }
    if (shape[-2] == 0) return;
    if (shape[-2] < layout().rows) orders_.keep(data_, place.expert, matrices(shape), stream_);
    orders_.add(kPackName, orders, place.expert, matrices(shape));
  }

  /// Checks that the layout holds the scales exactly. `coded` is the source, unless that is packed.
  void check_values(const detail::CodedSource* coded = nullptr) const {
    using quant::ScaleType;
    const quant::Findings found = runs_.survey(layout(), data_.bytes.device(), stream_);
    if (found.bad_value != 0 && coded != nullptr) coded->refuse_bad_value(stream_);
    const ScaleType type = layout().encoding.scale;
    if ((type == ScaleType::BFloat16 && found.wider_than_bfloat16 != 0) ||
        (type == ScaleType::Float16 && found.wider_than_float16 != 0)) {
      fail(ErrorCode::InvalidArgument, kPackName, ": the layout's scale_dtype, ",
           *layout_.options().scale_dtype, ", cannot hold these scales",
           layout().encoding.offset == quant::Offset::Bias ? " and biases" : "",
           " exactly; give it theirs");
    }
    if (type == ScaleType::BlockFloat32 && found.differs_within_panel != 0) {
      fail(ErrorCode::InvalidArgument, kPackName,
           ": the scales differ from row to row, so the layout needs blocks to be false");
    }
  }

  void write() const {
    runs_.pack_into(data_, stream_);
    orders_.write(data_, stream_);
  }

 private:
  static i64 matrices(const Dims& shape) { return shape.size() == 3 ? shape[0] : 1; }

  const WeightLayout& layout_;
  WeightData data_;
  Stream stream_;
  detail::Runs runs_;
  detail::ColumnOrders orders_;
};

}  // namespace

void WeightLayout::pack(const Tensor& memory, const CodesView& codes, RowPlace place,
                        Stream stream) const {
  Destination destination(*this, memory, stream);
  for (const std::optional<Tensor>& part : {std::optional(codes.codes), codes.scales,
                                            codes.global_scale, codes.zero_points, codes.biases}) {
    if (part) detail::check_apart(kPackName, *part, memory);
  }
  if (!quant::info_of(format_).is_quantized()) {
    detail::check_unquantized(kPackName, format_, codes);
    destination.check_place(codes.codes.shape(), codes.codes.device(), place);
    const detail::DenseSource source(kPackName, codes.codes, destination.layout(), {}, stream);
    destination.add(source.rows(), codes.codes.shape(), place);
    return destination.write();
  }
  CodesView view = codes;
  if (view.bits == 0) view.bits = options_.bits;
  const detail::CodedSource source(kPackName, kPackName, format_, view, stream);
  destination.check_place(source.shape(), source.device(), place);
  destination.check_groups(source.group_size(), source.has_one_group(), source.has_zero_points(),
                           view.bits);
  destination.add(source.rows(), source.shape(), place);
  destination.add_orders(
      detail::checked_orders(kPackName, codes.column_order, source.shape(), stream), source.shape(),
      place);
  destination.check_values(&source);
  destination.write();
}

void WeightLayout::pack(const Tensor& memory, const Weight& rows, RowPlace place,
                        Stream stream) const {
  Destination destination(*this, memory, stream);
  if (rows.format() != format_) {
    fail(ErrorCode::InvalidArgument, kPackName, ": the rows are ", rows.format(),
         ", but the layout is ", format_);
  }
  const WeightData& from = WeightData::of(rows);
  detail::check_apart(kPackName, from.bytes, memory);
  destination.check_place(rows.shape(), rows.device(), place);
  destination.check_groups(rows.group_size(), from.layout.row_groups() == 1,
                           from.layout.encoding.offset == quant::Offset::ZeroPoint,
                           quant::chosen_bits(from.layout.encoding));
  destination.add(detail::rows_of(rows), rows.shape(), place);
  destination.add_orders(detail::orders_of(from, stream), rows.shape(), place);
  if (from.layout.encoding != destination.layout().encoding) destination.check_values();
  destination.write();
}

Weight Weight::slice(int axis, std::int64_t start, std::int64_t stop,
                     const std::optional<Array>& memory, Stream stream) const {
  const quant::Layout to = detail::layout_of(layout().slice(axis, start, stop));
  const WeightData data = memory ? WeightData::borrow("slice: out", to, data_->stacked, *memory)
                                 : WeightData::allocate(to, data_->stacked, device());
  if (data.bytes.device() != device()) {
    fail(ErrorCode::InvalidArgument, "slice: out is on ", data.bytes.device(),
         ", but the weight is on ", device());
  }
  detail::check_apart("slice", data_->bytes, data.bytes);
  synchronize(device(), stream);
  const int from_end = axis < 0 ? -axis : shape().size() - axis;
  const quant::RowSource source = detail::rows_of(*this, from_end == 1 ? start : 0);
  const i64 rows = data_->layout.rows;
  detail::Runs runs;
  if (from_end == 2) {
    for (i64 expert = 0; expert < to.experts; ++expert)
      runs.add(source, expert * rows + start, to.rows);
  } else {
    runs.add(source, from_end == 3 ? start * rows : 0, to.experts * rows);
  }
  detail::ColumnOrders orders(to);
  orders.add("slice", detail::orders_of(*data_, stream), 0, to.experts, from_end == 3 ? start : 0);
  runs.pack_into(data, stream);
  orders.write(data, stream);
  return WeightData::wrap(data);
}

}  // namespace turnout
