#include "turnout/gather.hpp"

#include <cstdint>

#include "base/fail.hpp"
#include "ops/gather.hpp"
#include "ops/gather_indices.hpp"
#include "ops/shapes.hpp"
#include "weight/weight_data.hpp"

namespace turnout {
namespace {

using ops::followed_by;
using ops::product_of;
using ops::without_last;

/// An operand as a batch of matrices. A vector is one row, or one column.
struct Operand {
  Dims batch;
  Dims kept;  ///< The axis that reaches the output, unless it is a vector.
  i64 depth = 0;

  static Operand first(const Dims& shape) {
    return {without_last(shape, 2), shape.size() > 1 ? Dims{shape[-2]} : Dims{}, shape[-1]};
  }
  static Operand second(const Dims& shape) {
    return {without_last(shape, 2), shape.size() > 1 ? Dims{shape[-1]} : Dims{},
            shape[shape.size() > 1 ? -2 : -1]};
  }
};

/// The output of one call.
struct Output {
  Output(const ops::Checks& check, const Dims& entries, const Operand& a, const Operand& b)
      : shape(followed_by(entries, followed_by(a.kept, b.kept))),
        entry_rows(product_of(a.kept)),
        columns(product_of(b.kept)),
        has_column_axis(b.kept.size() > 0) {
    // The tensor refuses a shape whose size overflows.
    slots = Tensor(nullptr, DType::UInt8, followed_by(entries, a.kept)).element_count();
    check.count("output rows", slots);
    check.count("output columns", columns);
    check.count("input rows", product_of(a.batch) * entry_rows);
    check.count("input columns", a.depth + 1);
  }

  [[nodiscard]] bool empty() const { return slots == 0 || columns == 0; }

  /// `out` with a row for each slot.
  [[nodiscard]] Tensor rows_of(const ops::Checks& check, const Tensor& out, DType dtype) const {
    check.dtype("out", out.dtype(), {dtype});
    if (out.shape() != shape) {
      fail(ErrorCode::InvalidArgument, check.operation, ": out has shape ", out.shape(),
           ", but the result has ", shape);
    }
    if (has_column_axis) return out;
    return {out.data(), dtype, followed_by(shape, {1}), followed_by(out.strides(), {1}),
            out.device()};
  }

  Dims shape;
  i64 entry_rows;
  i64 columns;
  bool has_column_axis;
  i64 slots = 0;
};

/// The workspace for a strided tensor, which is staged only if its elements are misaligned.
std::size_t realignment_bytes(const std::optional<Tensor>& tensor) {
  if (!tensor || reinterpret_cast<std::uintptr_t>(tensor->data()) % size_of(tensor->dtype()) == 0)
    return 0;
  return ops::staging_bytes(1, tensor->element_count(), tensor->dtype());
}

ops::Checks check_operands(std::string_view operation, const Tensor& a, const Tensor& b) {
  const ops::Checks check{operation, a.device(), "a is"};
  check.float_dtype("a", a.dtype());
  check.dtype("b", b.dtype(), {a.dtype()});
  if (a.rank() == 0 || b.rank() == 0 || a.shape()[-1] != Operand::second(b.shape()).depth) {
    fail(ErrorCode::InvalidArgument, operation, ": a has shape ", a.shape(), " and b has shape ",
         b.shape(), ", but they must be [..., M, K] and [..., K, N]");
  }
  return check;
}

/// What `gather_mm` and `segmented_mm` share.
class StridedCall {
 public:
  StridedCall(const ops::Checks& check, const Tensor& a, const Tensor& b, const Dims& entries)
      : check_(check),
        a_(a),
        b_(b),
        output_(check, entries, Operand::first(a.shape()), Operand::second(b.shape())) {}

  [[nodiscard]] const Output& output() const { return output_; }

  [[nodiscard]] GatherSizes sizes(std::size_t index_bytes) const {
    if (output_.empty()) return {output_.shape};
    return {output_.shape,
            ops::with_alignment_slack(
                realignment_bytes(a_) + realignment_bytes(b_) + index_bytes +
                ops::staging_bytes(output_.slots, output_.columns, a_.dtype()) + scratch_bytes())};
  }

  /// `choose(product)` sets the indices, once the tensors are staged.
  template <class Choose>
  std::size_t run(ops::Invocation& invocation, const Tensor& out, const ops::Request& request,
                  const Choose& choose) const {
    const Tensor out_view = output_.rows_of(check_, out, a_.dtype());
    const Rows& a_rows = invocation.read("a", a_, ops::kStrided);
    const Rows& b_rows = invocation.read("b", b_, ops::kStrided);
    const Rows& out_rows = invocation.write("out", out_view);
    if (output_.empty()) return 0;
    return invocation.run(scratch_bytes(), request.launch_context(), [&](backend::Call call) {
      backend::StridedProduct product =
          product_of_views(invocation.view(a_rows), invocation.view(b_rows));
      choose(product);
      backend_of(check_.device).gather_mm(product, out_rows, call);
    });
  }

 private:
  [[nodiscard]] std::size_t scratch_bytes() const {
    return backend_of(check_.device)
        .gather_scratch_bytes(output_.slots, product_of(without_last(b_.shape(), 2)), 0);
  }

  /// The stride of an axis with one element may be anything, so it is replaced.
  static i64 stride_of(const Tensor& tensor, int axis, i64 if_single) {
    return -axis <= tensor.rank() && tensor.shape()[axis] > 1 ? tensor.strides()[axis] : if_single;
  }

  [[nodiscard]] backend::StridedProduct product_of_views(const Tensor& a, const Tensor& b) const {
    const Dims rows = without_last(a.shape(), 1);
    const Dims matrices = without_last(b.shape(), 2);
    const bool vector = b.rank() == 1;
    return {.gathering = {},
            .depth = static_cast<int>(a.shape()[-1]),
            .columns = static_cast<int>(output_.columns),
            .a = a.data(),
            .a_rows = ops::axes_of(rows, without_last(a.strides(), 1), rows),
            .a_row_stride = stride_of(a, -2, 0),
            .a_depth_stride = stride_of(a, -1, 1),
            .b = b.data(),
            .b_matrices = ops::axes_of(matrices, without_last(b.strides(), 2), matrices),
            .b_depth_stride = stride_of(b, vector ? -1 : -2, 0),
            .b_column_stride = vector ? 0 : stride_of(b, -1, 0),
            .begins = {},
            .ends = {}};
  }

  const ops::Checks& check_;
  const Tensor& a_;
  const Tensor& b_;
  Output output_;
};

// Each of the next three checks an operator's operands, for its shape, its sizes and its run.

struct CheckedGatherMm {
  explicit CheckedGatherMm(const ops::GatherMm& op)
      : check(check_operands(ops::GatherMm::kName, op.a, op.b)),
        indices(check, op.lhs, op.rhs, without_last(op.a.shape(), 2),
                without_last(op.b.shape(), 2)),
        call(check, op.a, op.b, indices.entries()) {}

  ops::Checks check;
  ops::IndexArguments indices;
  StridedCall call;
};

struct CheckedSegmentedMm {
  explicit CheckedSegmentedMm(const ops::SegmentedMm& op)
      : check(check_operands(ops::SegmentedMm::kName, op.a, op.b)),
        call(check, op.a, op.b, without_last(op.segments.shape(), 1)) {
    const auto& [a, b, segments] = op;
    check.integer_dtype("segments", segments.dtype());
    if (a.rank() != 2 || b.rank() != 2 || segments.rank() == 0 || segments.shape()[-1] != 2) {
      fail(ErrorCode::InvalidArgument, "segmented_mm: a, b and segments have shapes ", a.shape(),
           ", ", b.shape(), " and ", segments.shape(), ", but must be [M, K], [K, N] and [..., 2]");
    }
  }

  ops::Checks check;
  StridedCall call;
};

struct CheckedGatherQmm {
  CheckedGatherQmm(const ops::GatherQmm& op, const Numerics& numerics)
      : check{ops::GatherQmm::kName, op.w.device()},
        packed(check.in_order(detail::WeightData::of(op.w).packed())),
        indices(check, op.lhs, op.rhs, without_last(op.x.shape(), 2),
                without_last(op.w.shape(), 2)),
        output(check, indices.entries(), checked(op.x), {{}, {packed.layout.rows}}),
        backend(check.backend(numerics)) {}

  [[nodiscard]] Operand checked(const Tensor& x) const {
    check.activation_dtype("x", x.dtype());
    if (x.rank() == 0 || x.shape()[-1] != packed.layout.columns) {
      fail(ErrorCode::InvalidArgument, "gather_qmm: x has shape ", x.shape(),
           ", but the weights take [..., M, ", packed.layout.columns, "]");
    }
    return Operand::first(x.shape());
  }

  [[nodiscard]] std::size_t scratch_bytes() const {
    return backend.gather_scratch_bytes(output.slots, packed.layout.experts, packed.layout.columns);
  }

  ops::Checks check;
  quant::PackedWeight packed;
  ops::IndexArguments indices;
  Output output;
  const backend::Backend& backend;
};

std::size_t realignment_bytes(const GatherIndices& indices) {
  return realignment_bytes(indices.lhs) + realignment_bytes(indices.rhs);
}

}  // namespace

Dims ops::GatherMm::shape() const { return CheckedGatherMm(*this).call.output().shape; }

std::size_t ops::GatherMm::run(const Tensor& out, const Request& request) const {
  CheckedGatherMm op(*this);
  Invocation invocation(op.check);
  op.indices.read_in(invocation);
  return op.call.run(invocation, out, request, [&](backend::StridedProduct& product) {
    product.gathering = op.indices.gathering(invocation, op.call.output().entry_rows);
  });
}

Dims ops::SegmentedMm::shape() const { return CheckedSegmentedMm(*this).call.output().shape; }

std::size_t ops::SegmentedMm::run(const Tensor& out, const Request& request) const {
  const CheckedSegmentedMm op(*this);
  Invocation invocation(op.check);
  const Rows& segment_rows = invocation.read("segments", segments, kStrided);
  return op.call.run(invocation, out, request, [&](backend::StridedProduct& product) {
    const Tensor bounds = invocation.view(segment_rows);
    const Dims entries = without_last(bounds.shape(), 1);
    Indices all = {any_ints(bounds), axes_of(bounds.shape(), bounds.strides(), bounds.shape()),
                   product.depth + 1};
    check_range(op.check, "segments", all, bounds.shape());
    all.axes = axes_of(entries, without_last(bounds.strides(), 1), entries);
    product.begins = product.ends = all;
    product.ends.values.data =
        static_cast<const u8*>(all.values.data) + bounds.strides()[-1] * all.values.bytes;
    const Indices only = {{}, {}, 1};
    product.gathering = {only, only, static_cast<int>(product_of(entries)),
                         static_cast<int>(op.call.output().entry_rows)};
  });
}

Dims ops::GatherQmm::shape() const { return CheckedGatherQmm(*this, {}).output.shape; }

std::size_t ops::GatherQmm::run(const Tensor& out, const Request& request) const {
  CheckedGatherQmm op(*this, request.context.numerics);
  const Tensor out_view = op.output.rows_of(op.check, out, x.dtype());
  Invocation invocation(op.check);
  op.indices.read_in(invocation);
  const Rows& x_rows = invocation.read("x", x, {op.backend.input_alignment()});
  const Rows& out_rows = invocation.write("out", out_view);
  if (op.output.empty()) return 0;
  return invocation.run(op.scratch_bytes(), request.launch_context(), [&](backend::Call call) {
    op.backend.gather_qmm(x_rows, op.packed, op.indices.gathering(invocation, op.output.entry_rows),
                          out_rows, call);
  });
}

void gather_mm(const Tensor& a, const Tensor& b, const GatherIndices& indices, const Tensor& out,
               const Context& context) {
  ops::launch(ops::GatherMm{a, b, indices.lhs, indices.rhs}, out, context);
}

void gather_qmm(const Tensor& x, const Weight& weight, const GatherIndices& indices,
                const Tensor& out, const Context& context) {
  ops::launch(ops::GatherQmm{x, weight, indices.lhs, indices.rhs}, out, context);
}

void segmented_mm(const Tensor& a, const Tensor& b, const Tensor& segments, const Tensor& out,
                  const Context& context) {
  ops::launch(ops::SegmentedMm{a, b, segments}, out, context);
}

GatherSizes gather_mm_sizes(const Tensor& a, const Tensor& b, const GatherIndices& indices) {
  return CheckedGatherMm({a, b, indices.lhs, indices.rhs}).call.sizes(realignment_bytes(indices));
}

GatherSizes segmented_mm_sizes(const Tensor& a, const Tensor& b, const Tensor& segments) {
  return CheckedSegmentedMm({a, b, segments}).call.sizes(realignment_bytes(segments));
}

GatherSizes gather_qmm_sizes(const Tensor& x, const Weight& weight, const GatherIndices& indices,
                             const Numerics& numerics) {
  const CheckedGatherQmm op({x, weight, indices.lhs, indices.rhs}, numerics);
  if (op.output.empty()) return {op.output.shape};
  return {op.output.shape,
          ops::with_alignment_slack(
              ops::staging_bytes(product_of(without_last(x.shape(), 1)), x.shape()[-1], x.dtype(),
                                 {op.backend.input_alignment()}) +
              ops::staging_bytes(op.output.slots, op.output.columns, x.dtype()) +
              realignment_bytes(indices) + op.scratch_bytes())};
}

}  // namespace turnout
