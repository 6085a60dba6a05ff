// Seeded inputs, the same on every machine.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <string>
#include <vector>

#include "support/reference.hpp"
#include "turnout/array.hpp"
#include "turnout/weight.hpp"

namespace turnout::test {

/// A weight format with everything that changes how it is decoded.
struct WeightKind {
  Format format = Format::Nvfp4;
  // For W4, W8, FP8 and Affine.
  int group_size = 0;
  DType scale_dtype = DType::Float16;
  bool zero_points = false;
  bool blocks = false;     ///< Whether 128 rows share their FP8 scales.
  int bits = 0;            ///< For Affine.
  bool reordered = false;  ///< Whether each matrix has a column order of its own.

  /// What K must be a multiple of.
  [[nodiscard]] int column_multiple() const;
  /// Such as "w8_g32_float16".
  [[nodiscard]] std::string name() const;
};

inline constexpr WeightKind kNvfp4{Format::Nvfp4};
inline constexpr WeightKind kW8{Format::W8, 32};
inline constexpr WeightKind kMxfp4{Format::Mxfp4};
inline constexpr WeightKind kMxfp8{Format::Mxfp8};
inline constexpr WeightKind kW4{Format::W4, 32, DType::BFloat16, true};
inline constexpr WeightKind kFp8{Format::Fp8, 128, DType::Float32, false, true};
inline constexpr WeightKind kAffine3{Format::Affine, 32, DType::BFloat16, false, false, 3};
inline constexpr WeightKind kReordered{Format::W4, 32, DType::Float16, true, false, 0, true};
inline constexpr WeightKind kBf16{Format::BFloat16};
inline constexpr WeightKind kFp16{Format::Float16};
inline constexpr WeightKind kFp32{Format::Float32};

inline std::vector<WeightKind> one_kind_of_each_format() {
  return {kNvfp4, kMxfp4, kMxfp8, kW4, kW8, kFp8, kBf16, kFp16, kFp32, kAffine3};
}

/// Each width of Affine. Between them, they have each type of scale with each kind of offset.
std::vector<WeightKind> affine_kinds();

/// Every format, group size and scale type.
std::vector<WeightKind> all_weight_kinds();

class Random {
 public:
  explicit Random(std::uint64_t seed) : state_(seed) {}

  std::uint64_t bits();
  /// Both ends are included.
  std::int64_t integer(std::int64_t low, std::int64_t high);
  double uniform(double low, double high);
  /// Bell-shaped, with mean 0 and deviation 1.
  double normal();

  template <class T>
  T choice(const std::vector<T>& options) {
    return options[bits() % options.size()];
  }
  template <class T>
  T choice(std::initializer_list<T> options) {
    return options.begin()[bits() % options.size()];
  }

  /// Bell-shaped floats.
  Array array(DType dtype, const Dims& shape, Device device = {}, double deviation = 1);

  /// Codes for [N,K] or [E,N,K] that take every value, under scales that differ from group to group
  /// and from expert to expert. Inputs of deviation 1 give outputs of about that size.
  PlainWeight weight(const WeightKind& kind, const Dims& shape);

 private:
  Array bytes(DType dtype, const Dims& shape);
  Codes nvfp4_codes(const Dims& shape, double deviation);
  Array finite_e4m3(const Dims& shape);
  Array column_orders(const Dims& shape);
  Array exponents(const Dims& shape, double deviation);
  Codes float_scaled_codes(const WeightKind& kind, const Dims& shape, double deviation);

  std::uint64_t state_;
};

}  // namespace turnout::test
