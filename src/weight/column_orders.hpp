// The column orders of a reordered weight, on their way into and out of its packed bytes.
#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "weight/weight_data.hpp"

namespace turnout::detail {

/// int32 [E,K] on the CPU, or nothing if the weight is not reordered.
[[nodiscard]] std::optional<Array> orders_of(const WeightData& data, Stream stream = nullptr);

/// The same of a `column_order` for a weight of `shape`, after checks whose messages start with
/// `name`.
[[nodiscard]] std::optional<Array> checked_orders(std::string_view name,
                                                  const std::optional<Tensor>& given,
                                                  const Dims& shape, Stream stream);

/// Moves the stored columns of float32 values [E,N,K] on the CPU to their places.
void restore_columns(const Array& orders, const Array& values);

/// Collects the orders of the parts that make a weight. Parts of one matrix must agree.
class ColumnOrders {
 public:
  explicit ColumnOrders(const quant::Layout& layout) : layout_(layout) {}

  /// For `count` matrices from `first` on, from row `from` of `orders`. Without orders, the columns
  /// are in their places.
  void add(std::string_view name, const std::optional<Array>& orders, i64 first, i64 count,
           i64 from = 0);
  /// Adds those that `data` has for these matrices. One that was never written has none.
  void keep(const WeightData& data, i64 first, i64 count, Stream stream);
  /// Those that were added. It has finished on return.
  void write(const WeightData& data, Stream stream) const;

 private:
  quant::Layout layout_;
  std::vector<std::vector<int>> orders_;  ///< By matrix. Empty for one that has none yet.
};

}  // namespace turnout::detail
