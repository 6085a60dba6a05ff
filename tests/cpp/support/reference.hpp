// The operators in naive float64, on public codes. It shares no code with the back ends.
#pragma once

#include <cstdint>
#include <optional>
#include <span>

#include "support/values.hpp"
#include "turnout/moe.hpp"
#include "turnout/weight.hpp"

namespace turnout::test {

/// A weight as its public codes: CPU arrays with any strides.
struct PlainWeight {
  Format format;
  Codes codes;

  [[nodiscard]] std::int64_t rows() const { return codes.codes.shape()[-2]; }
  [[nodiscard]] std::int64_t columns() const;
  /// One row's exact values. `expert` is 0 for a matrix.
  [[nodiscard]] Values decode_row(std::int64_t expert, std::int64_t row) const;

  [[nodiscard]] CodesView view() const {
    return {codes.codes,  codes.scales, codes.global_scale, codes.zero_points,
            codes.biases, codes.bits,   codes.column_order};
  }
  /// The library's weight of the same values.
  [[nodiscard]] Weight pack(Device device = {}) const {
    return Weight::from_codes(format, view()).to(device);
  }
};

/// Right answers in row-major order.
struct Expected {
  Values values;
  /// For each value, the sum of its terms' magnitudes.
  Values magnitudes;
};

/// The sum of consecutive rows of `width` values, each times its factor.
[[nodiscard]] Expected weighted_sum(std::span<const double> factors, const double* rows,
                                    std::int64_t width);

struct ExpectedRouting {
  std::int64_t top_k = 0;
  Values ids;       ///< [T, top_k], the best first.
  Values weights;   ///< [T, top_k].
  Expected logits;  ///< [T, E].
};

// Tensors may have any strides and be on any device.

Expected reference_linear(const Tensor& x, const PlainWeight& weight,
                          const std::optional<Tensor>& bias = std::nullopt);

ExpectedRouting reference_route(const Tensor& x, const Tensor& router, const MoEOptions& options);

Expected reference_experts(const Tensor& x, const PlainWeight& gate_up, const PlainWeight& down,
                           const Tensor& ids, const Tensor& weights);

}  // namespace turnout::test
