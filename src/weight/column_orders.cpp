#include "weight/column_orders.hpp"

#include <algorithm>
#include <numeric>
#include <span>

#include "base/fail.hpp"
#include "base/parallel.hpp"
#include "base/rows.hpp"

namespace turnout::detail {
namespace {

Tensor stored_orders(const WeightData& data, i64 first, i64 count) {
  return {data.writable() + data.layout.order_offset(first),
          DType::Int32,
          {count, data.layout.columns},
          data.bytes.device()};
}

std::span<int> order_at(const Array& orders, i64 matrix) {
  const i64 columns = orders.shape()[1];
  return {static_cast<int*>(orders.data()) + matrix * columns, static_cast<std::size_t>(columns)};
}

/// The place of the first number that is out of range or comes again, or else `columns`.
i64 end_of_permutation(const AnyInts& numbers, i64 first, i64 columns) {
  std::vector<bool> seen(columns);
  for (i64 at = 0; at < columns; ++at) {
    const i64 column = numbers[first + at];
    if (column < 0 || column >= columns || seen[column]) return at;
    seen[column] = true;
  }
  return columns;
}

}  // namespace

std::optional<Array> orders_of(const WeightData& data, Stream stream) {
  if (!data.layout.encoding.reordered) return std::nullopt;
  const Tensor stored = stored_orders(data, 0, data.layout.experts);
  Array orders(DType::Int32, stored.shape());
  copy(stored, orders, stream);
  // Memory that was never written is a weight of zeros, in any order.
  for (i64 matrix = 0, columns = data.layout.columns; matrix < data.layout.experts; ++matrix) {
    const std::span<int> order = order_at(orders, matrix);
    if (end_of_permutation(any_ints(orders), matrix * columns, columns) < columns)
      std::iota(order.begin(), order.end(), 0);
  }
  return orders;
}

std::optional<Array> checked_orders(std::string_view name, const std::optional<Tensor>& given,
                                    const Dims& shape, Stream stream) {
  if (!given) return std::nullopt;
  if (given->dtype() != DType::Int32 && given->dtype() != DType::Int64) {
    fail(ErrorCode::InvalidType, name, ": the dtype of the column order is ", given->dtype(),
         "; expected int32 or int64");
  }
  const i64 columns = shape[-1];
  const i64 matrices = shape.size() == 3 ? shape[0] : 1;
  const Dims right = shape.size() == 3 ? Dims{matrices, columns} : Dims{columns};
  if (given->shape() != right) {
    fail(ErrorCode::InvalidArgument, name, ": the shape of the column order is ", given->shape(),
         "; a weight of shape ", shape, " needs ", right);
  }
  const Array host(given->dtype(), right);
  copy(*given, host, stream);
  const AnyInts numbers = any_ints(host);
  Array orders(DType::Int32, {matrices, columns});
  for (i64 matrix = 0; matrix < matrices; ++matrix) {
    const i64 first = matrix * columns;
    if (const i64 at = end_of_permutation(numbers, first, columns); at < columns) {
      fail(ErrorCode::InvalidArgument, name, ": the column order at ",
           shape.size() == 3 ? Dims{matrix, at} : Dims{at}, " is ", numbers[first + at],
           "; it must have each of 0 to ", columns - 1, " once");
    }
    for (i64 at = 0; at < columns; ++at)
      order_at(orders, matrix)[at] = static_cast<int>(numbers[first + at]);
  }
  return orders;
}

void restore_columns(const Array& orders, const Array& values) {
  const i64 rows = values.shape()[-2];
  const i64 columns = values.shape()[-1];
  for_each_block(orders.shape()[0] * rows, quant::kPanelRows, [&](i64 begin, i64 end) {
    std::vector<float> stored(columns);
    for (i64 row = begin; row < end; ++row) {
      float* const own = static_cast<float*>(values.data()) + row * columns;
      const std::span<const int> order = order_at(orders, row / rows);
      std::copy_n(own, columns, stored.begin());
      for (i64 at = 0; at < columns; ++at) own[order[at]] = stored[at];
    }
  });
}

void ColumnOrders::add(std::string_view name, const std::optional<Array>& orders, i64 first,
                       i64 count, i64 from) {
  if (!layout_.encoding.reordered) return;
  orders_.resize(layout_.experts);
  for (i64 index = 0; index < count; ++index) {
    std::vector<int> order(layout_.columns);
    if (orders) {
      std::ranges::copy(order_at(*orders, from + index), order.begin());
    } else {
      std::iota(order.begin(), order.end(), 0);
    }
    std::vector<int>& own = orders_.at(first + index);
    if (!own.empty() && own != order) {
      fail(ErrorCode::InvalidArgument, name,
           ": its column order (GPTQ's g_idx) differs from that of the rows that it joins; the "
           "rows of one matrix, such as an expert's gate and up, must share theirs");
    }
    own = std::move(order);
  }
}

void ColumnOrders::keep(const WeightData& data, i64 first, i64 count, Stream stream) {
  if (!layout_.encoding.reordered) return;
  const i64 columns = layout_.columns;
  const Array orders(DType::Int32, {count, columns});
  copy(stored_orders(data, first, count), orders, stream);
  for (i64 index = 0; index < count; ++index) {
    if (end_of_permutation(any_ints(orders), index * columns, columns) == columns)
      add({}, orders, first + index, 1, index);
  }
}

void ColumnOrders::write(const WeightData& data, Stream stream) const {
  if (orders_.empty()) return;
  for (i64 matrix = 0; matrix < std::ssize(orders_); ++matrix) {
    if (orders_[matrix].empty()) continue;
    copy(Tensor(orders_[matrix].data(), DType::Int32, {1, layout_.columns}),
         stored_orders(data, matrix, 1), stream);
  }
  synchronize(data.bytes.device(), stream);
}

}  // namespace turnout::detail
