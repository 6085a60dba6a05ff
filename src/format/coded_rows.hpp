#pragma once

#include <optional>
#include <string_view>

#include "format/assembly.hpp"
#include "format/tensor_rows.hpp"

namespace turnout::format {

/// E2M1 or Int8 codes with their scales, in CPU memory, whose shapes and types have been checked.
/// Reading a scale that is NaN or infinite throws an error that starts with `name`.
class CodedRows final : public RowSource {
 public:
  /// E2M1, with a global scale for every row, as a column [N,1] or [E,N,1].
  CodedRows(std::string_view name, const Tensor& codes, const Tensor& scales,
            const Tensor& global_scales)
      : name_(name), codes_(codes), scales_(scales), global_scales_(global_scales) {}
  /// Int8. Codes of type uint8 are stored plus 128.
  CodedRows(std::string_view name, const Tensor& codes, const Tensor& scales)
      : name_(name), codes_(codes), scales_(scales) {}

  void read(i64 row, PlainRow& plain) const override;
  void read_scales(i64 row, PlainRow& plain) const override;

 private:
  std::string_view name_;
  TensorRows codes_;
  TensorRows scales_;
  std::optional<TensorRows> global_scales_;
};

}  // namespace turnout::format
