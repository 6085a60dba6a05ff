// Element types by name. The names are PyTorch's, which NumPy and ml_dtypes share.
#pragma once

#include <dlpack/dlpack.h>

#include <cstddef>
#include <optional>
#include <string>
#include <string_view>

#include "turnout/tensor.hpp"

namespace turnout::python {

inline constexpr DLDataType kBytes{kDLUInt, 8, 1};
inline constexpr DLDataType kFloat4Pairs{kDLFloat4_e2m1fn, 4, 2};

[[nodiscard]] constexpr bool same_dtype(DLDataType a, DLDataType b) {
  return a.code == b.code && a.bits == b.bits && a.lanes == b.lanes;
}

[[nodiscard]] constexpr std::size_t item_bytes(DLDataType dtype) {
  return (std::size_t{dtype.bits} * dtype.lanes + 7) / 8;
}

[[nodiscard]] std::string dtype_name(DLDataType dtype);
[[nodiscard]] std::optional<DLDataType> dtype_named(std::string_view name);

[[nodiscard]] DLDataType to_dlpack(DType dtype);
/// Empty for a type that a Tensor cannot have.
[[nodiscard]] std::optional<DType> to_dtype(DLDataType dtype);

/// PyTorch's FP4 pairs are 4-bit codes, byte for byte, and its E8M0 is MXFP4's scales.
[[nodiscard]] inline DLDataType codes_as_bytes(DLDataType dtype) {
  const bool is_code =
      same_dtype(dtype, kFloat4Pairs) || same_dtype(dtype, {kDLFloat8_e8m0fnu, 8, 1});
  return is_code ? kBytes : dtype;
}

}  // namespace turnout::python
