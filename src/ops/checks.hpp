#pragma once

#include <initializer_list>
#include <string_view>

#include "backend/common/backend.hpp"
#include "base/integers.hpp"
#include "quant/layout.hpp"
#include "turnout/tensor.hpp"
#include "turnout/weight.hpp"

namespace turnout::ops {

/// Checks of one operator's arguments. Each throws an Error that starts with the operator's name.
struct Checks {
  std::string_view operation;
  Device device;
  /// How an error message names the operand that fixed the device.
  std::string_view anchor = "the weights are";

  /// The device's back end for these.
  [[nodiscard]] const backend::Backend& backend(const Numerics& numerics, int sms = 0) const;

  /// A weight [N, K].
  [[nodiscard]] quant::PackedWeight matrix(const Weight& weight) const;
  /// Refuses a reordered weight.
  [[nodiscard]] quant::PackedWeight in_order(const quant::PackedWeight& weight) const;

  /// Activations [..., width]. Returns the number of tokens.
  [[nodiscard]] i64 activations(const Tensor& x, i64 width, i64 slots_per_token = 1) const;
  void activation_dtype(std::string_view name, DType dtype) const;
  /// The back ends number tokens, and the slots that route them to experts, with 32 bits.
  void token_count(i64 tokens, i64 slots_per_token = 1) const {
    count("tokens", tokens, slots_per_token);
  }
  /// The same 32-bit limit on a count of `things`.
  void count(std::string_view things, i64 number, i64 slots_each = 1) const;

  /// `tensor` has one row of `width` for each row of `x`.
  void row_per_token(std::string_view name, const Tensor& tensor, const Tensor& x, i64 width) const;
  /// The experts that a caller has chosen for each row of `x`, and their weights.
  void routing(const Tensor& ids, const Tensor& weights, const Tensor& x, int top_k) const;
  void dtype(std::string_view name, DType dtype, std::initializer_list<DType> allowed) const;
  void float_dtype(std::string_view name, DType dtype) const;
  void integer_dtype(std::string_view name, DType dtype) const;
  /// `tensor` has the shape `right`, which follows from `other`.
  void shape(std::string_view name, const Tensor& tensor, const Dims& right,
             std::string_view other_name, const Dims& other) const;
  /// `tensor` is on the operator's device, and has memory unless it is empty.
  void memory(std::string_view name, const Tensor& tensor) const;
};

}  // namespace turnout::ops
