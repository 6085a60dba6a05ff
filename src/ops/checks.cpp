#include "ops/checks.hpp"

#include <algorithm>
#include <limits>
#include <string>

#include "backend/dispatch.hpp"
#include "base/fail.hpp"
#include "weight/weight_data.hpp"

namespace turnout::ops {

const backend::Backend& Checks::backend(const Numerics& numerics, int sms) const {
  if (numerics.activation_bits != 16 && numerics.activation_bits != 8) {
    fail(ErrorCode::InvalidArgument, operation, ": activation_bits is ", numerics.activation_bits,
         ", but must be 16 or 8");
  }
  return backend_of(device, numerics, sms);
}

quant::PackedWeight Checks::matrix(const Weight& weight) const {
  const detail::WeightData& data = detail::WeightData::of(weight);
  if (data.stacked) {
    fail(ErrorCode::InvalidArgument, operation, ": the weight is a stack of shape ", weight.shape(),
         ", but must be a matrix [N, K]");
  }
  return data.packed();
}

quant::PackedWeight Checks::in_order(const quant::PackedWeight& weight) const {
  if (!weight.layout.encoding.reordered) return weight;
  fail(ErrorCode::InvalidArgument, operation,
       ": the weight has a column order (GPTQ's desc_act), which only linear layers, projections "
       "and experts apply");
}

i64 Checks::activations(const Tensor& x, i64 width, i64 slots_per_token) const {
  memory("x", x);
  activation_dtype("x", x.dtype());
  if (x.rank() == 0 || x.shape()[-1] != width) {
    fail(ErrorCode::InvalidArgument, operation, ": x has shape ", x.shape(),
         ", but the weights take [..., ", width, "]");
  }
  i64 tokens = 1;
  for (int axis = 0; axis + 1 < x.rank(); ++axis) tokens *= x.shape()[axis];
  token_count(tokens, slots_per_token);
  return tokens;
}

void Checks::activation_dtype(std::string_view name, DType dtype) const {
  if (!device.is_cuda()) return float_dtype(name, dtype);
  if (dtype == DType::Float32) {
    fail(ErrorCode::InvalidType, operation, ": ", name,
         " is float32, which only the CPU takes; on ", device, " it must be bfloat16 or float16");
  }
  this->dtype(name, dtype, {DType::BFloat16, DType::Float16});
}

void Checks::count(std::string_view things, i64 number, i64 slots_each) const {
  const i64 limit = std::numeric_limits<std::int32_t>::max() / slots_each;
  if (number < 0 || number > limit) {
    fail(ErrorCode::InvalidArgument, operation, ": cannot take ", number, ' ', things,
         "; a call takes from 0 to ", limit);
  }
}

void Checks::row_per_token(std::string_view name, const Tensor& tensor, const Tensor& x,
                           i64 width) const {
  const Dims& shape = tensor.shape();
  if (shape.size() == x.rank() && shape[-1] == width &&
      std::equal(shape.begin(), shape.end() - 1, x.shape().begin())) {
    return;
  }
  Dims right = x.shape();
  right[-1] = width;
  this->shape(name, tensor, right, "x", x.shape());
}

void Checks::shape(std::string_view name, const Tensor& tensor, const Dims& right,
                   std::string_view other_name, const Dims& other) const {
  if (tensor.shape() == right) return;
  fail(ErrorCode::InvalidArgument, operation, ": ", name, " has shape ", tensor.shape(),
       ", but for ", other_name, " of shape ", other, " it must be ", right);
}

void Checks::integer_dtype(std::string_view name, DType dtype) const {
  this->dtype(name, dtype,
              {DType::Int8, DType::Int16, DType::Int32, DType::Int64, DType::UInt8, DType::UInt16,
               DType::UInt32, DType::UInt64});
}

void Checks::routing(const Tensor& ids, const Tensor& weights, const Tensor& x, int top_k) const {
  dtype("ids", ids.dtype(), {DType::Int32, DType::Int64});
  float_dtype("weights", weights.dtype());
  row_per_token("ids", ids, x, top_k);
  row_per_token("weights", weights, x, top_k);
}

void Checks::dtype(std::string_view name, DType dtype, std::initializer_list<DType> allowed) const {
  if (std::ranges::find(allowed, dtype) != allowed.end()) return;
  std::string choices;
  for (const DType& choice : allowed) {
    if (!choices.empty()) choices += &choice + 1 == allowed.end() ? " or " : ", ";
    choices += to_string(choice);
  }
  fail(ErrorCode::InvalidType, operation, ": ", name, " is ", dtype, ", but must be ", choices);
}

void Checks::float_dtype(std::string_view name, DType dtype) const {
  this->dtype(name, dtype, {DType::BFloat16, DType::Float16, DType::Float32});
}

void Checks::memory(std::string_view name, const Tensor& tensor) const {
  if (tensor.device() != device) {
    fail(ErrorCode::InvalidArgument, operation, ": ", name, " is on ", tensor.device(), ", but ",
         anchor, " on ", device, "; move one to the other's device");
  }
  if (tensor.data() == nullptr && tensor.element_count() != 0) {
    fail(ErrorCode::InvalidArgument, operation, ": ", name, " has shape ", tensor.shape(),
         " but null data");
  }
}

}  // namespace turnout::ops
