#pragma once

#include <cstddef>

#include "backend/common/gather.hpp"
#include "backend/common/layer.hpp"
#include "backend/common/projection.hpp"
#include "base/arena.hpp"
#include "base/rows.hpp"
#include "quant/layout.hpp"
#include "turnout/tensor.hpp"

namespace turnout::backend {

struct Lookup;

/// Where a call runs. `scratch` holds at least what the back end asked for.
struct Call {
  Stream stream = nullptr;
  Arena scratch;
};

/// What computes on packed weights, on one device. Arguments are already validated, and there is at
/// least one token. `ids` and `weights` have no gaps between rows. Scratch sizes never shrink as
/// the tokens grow.
class Backend {
 public:
  virtual ~Backend() = default;

  /// The alignment in bytes that the address and the row stride of `x` must have.
  [[nodiscard]] virtual std::size_t input_alignment() const = 0;

  /// `bias` is one row of float32, float16 or bfloat16, or has null data. K may be 0.
  virtual void linear(const Rows& x, const quant::PackedWeight& weight, const Rows& bias,
                      const Rows& out, Call call) const = 0;
  /// Its scratch is that of `linear`, after the input of its post-op.
  virtual void project(const Rows& x, const Projection& projection, Call call) const = 0;
  /// The input is aligned as `x` is.
  virtual void run_post_op(PostOp post_op, DType dtype, const PostOpParams& params,
                           Call call) const = 0;

  // On the CPU, every index of these two is in range. `out` has a row for each slot.
  virtual void gather_qmm(const Rows& x, const quant::PackedWeight& weight,
                          const Gathering& gathering, const Rows& out, Call call) const = 0;
  virtual void gather_mm(const StridedProduct& product, const Rows& out, Call call) const = 0;

  virtual void look_up(const Lookup& lookup, Call call) const = 0;

  /// `ids` is int32 and `weights` float32.
  virtual void route(const Rows& x, const PackedRouter& router, const Rows& ids,
                     const Rows& weights, Call call) const = 0;
  /// Sort, first GEMM, activation, down GEMM and combine. With a router and no shared expert, it
  /// gives the same bits as with the ids and weights that `route` writes.
  virtual void experts(const ExpertsOp& op, const ExpertsOperands& operands, Call call) const = 0;

  /// The bytes of a token that `quantize` has prepared for these experts on another rank, or 0 if
  /// they take none. It is the same for every share of a layer.
  [[nodiscard]] virtual i64 quantized_bytes(const PackedExperts& /*experts*/) const { return 0; }
  /// `out` is uint8 rows of that width, which `experts` then takes as rows that are not local.
  virtual void quantize(const Rows& /*x*/, const Rows& /*out*/, Call /*call*/) const {}

  /// The type of one rank's terms of a layer's sum, which can be far larger than the whole.
  [[nodiscard]] virtual DType partial_dtype() const = 0;

  /// For any activation type.
  [[nodiscard]] virtual std::size_t linear_scratch_bytes(const quant::Layout& weight,
                                                         i64 tokens) const = 0;
  /// For `gather_qmm` with weights of `packed_columns`, or with 0 of them for `gather_mm`.
  [[nodiscard]] virtual std::size_t gather_scratch_bytes(i64 slots, i64 matrices,
                                                         i64 packed_columns) const = 0;
  [[nodiscard]] virtual std::size_t route_scratch_bytes(const PackedRouter& router,
                                                        i64 tokens) const = 0;
  [[nodiscard]] virtual std::size_t experts_scratch_bytes(const ExpertsOp& op,
                                                          i64 tokens) const = 0;

  virtual void prepare_linear(const quant::Layout& weight, DType dtype, i64 max_tokens) const = 0;
  virtual void prepare_route(const PackedRouter& router, DType dtype, i64 max_tokens) const = 0;
  virtual void prepare_experts(const ExpertsOp& op, DType dtype, DType out_dtype,
                               i64 max_tokens) const = 0;
};

}  // namespace turnout::backend
