#include "ops/embedding.hpp"

#include "backend/common/lookup.hpp"
#include "base/fail.hpp"
#include "ops/checks.hpp"
#include "ops/invocation.hpp"
#include "weight/weight_data.hpp"

namespace turnout::ops {
namespace {

backend::Lookup::Out lookup_type(DType dtype) {
  using enum backend::Lookup::Out;
  if (dtype == DType::Float32) return Float32;
  return dtype == DType::Float16 ? Float16 : BFloat16;
}

void check_rows_exist(const backend::Lookup& lookup) {
  for (i64 token = 0; token < lookup.tokens; ++token) {
    if (lookup.has_row(lookup.id(token))) continue;
    fail(ErrorCode::InvalidArgument, Embedding::kName, ": ids holds ", lookup.id(token),
         " at element ", token, ", but the weight has ", lookup.table.layout.rows, " rows");
  }
}

}  // namespace

std::size_t Embedding::run(const Tensor& out, const Request& request) const {
  const Checks check{kName, w.device()};
  const quant::PackedWeight table = check.in_order(check.matrix(w));
  check.memory("ids", ids);
  check.dtype("ids", ids.dtype(), {DType::Int32, DType::Int64});
  check.memory("out", out);
  check.float_dtype("out", out.dtype());
  check.shape("out", out, shape(), "ids", ids.shape());
  const i64 tokens = product_of(ids.shape());
  check.token_count(tokens);
  if (tokens == 0 || table.layout.columns == 0) return 0;
  if (table.layout.rows == 0) fail(ErrorCode::InvalidArgument, kName, ": the weight has no rows");

  const Tensor listed =
      ids.rank() > 0 ? ids : Tensor(ids.data(), ids.dtype(), {1}, {1}, ids.device());
  Invocation invocation(check);
  const Rows& id_rows = invocation.read("ids", listed, kGapless);
  const Rows& out_rows = invocation.write("out", out, {backend::kLookupAlignment});
  return invocation.run(0, request.launch_context(), [&](backend::Call call) {
    const backend::Lookup lookup = {table,
                                    id_rows.data,
                                    ids.dtype() == DType::Int64,
                                    tokens,
                                    out_rows.data,
                                    out_rows.stride,
                                    lookup_type(out.dtype()),
                                    0,
                                    table.layout.columns};
    if (!check.device.is_cuda()) check_rows_exist(lookup);
    backend_of(check.device).look_up(lookup, call);
  });
}

Dims DecodeColumns::shape() const {
  Dims result = w.shape();
  if (start < 0 || start % quant::kStepColumns != 0 || stop < start || stop > result[-1]) {
    fail(ErrorCode::InvalidArgument, kName, ": the columns are ", start, " to ", stop,
         ", but must start at a multiple of ", quant::kStepColumns, " and lie within ", result);
  }
  result[-1] = stop - start;
  return result;
}

std::size_t DecodeColumns::run(const Tensor& out, const Request& request) const {
  const Checks check{kName, w.device()};
  const quant::PackedWeight table = check.in_order(detail::WeightData::of(w).packed());
  check.memory("out", out);
  check.float_dtype("out", out.dtype());
  check.shape("out", out, shape(), "w", w.shape());
  if (product_of(out.shape()) == 0) return 0;

  Invocation invocation(check);
  const Rows& rows = invocation.write("out", out, {backend::kLookupAlignment});
  return invocation.run(0, request.launch_context(), [&](backend::Call call) {
    backend_of(check.device)
        .look_up({.table = table,
                  .tokens = table.layout.experts * table.layout.rows,
                  .out = rows.data,
                  .out_stride = rows.stride,
                  .out_type = lookup_type(out.dtype()),
                  .first_column = start,
                  .columns = stop - start},
                 call);
  });
}

}  // namespace turnout::ops
