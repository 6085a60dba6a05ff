#include "ops/checks.hpp"

#include <algorithm>
#include <limits>
#include <string>

#include "base/fail.hpp"

namespace turnout::ops {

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

void Checks::token_count(i64 tokens, i64 slots_per_token) const {
  const i64 limit = std::numeric_limits<std::int32_t>::max() / slots_per_token;
  if (tokens < 0 || tokens > limit) {
    fail(ErrorCode::InvalidArgument, operation, ": cannot take ", tokens,
         " tokens; a call takes from 0 to ", limit);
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
  fail(ErrorCode::InvalidArgument, operation, ": ", name, " has shape ", shape,
       ", but for x of shape ", x.shape(), " it must be ", right);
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
    fail(ErrorCode::InvalidArgument, operation, ": ", name, " is on ", tensor.device(),
         ", but the weights are on ", device, "; move one to the other's device");
  }
  if (tensor.data() == nullptr && tensor.element_count() != 0) {
    fail(ErrorCode::InvalidArgument, operation, ": ", name, " has shape ", tensor.shape(),
         " but null data");
  }
}

}  // namespace turnout::ops
