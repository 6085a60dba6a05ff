#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>

#include "turnout/array.hpp"
#include "turnout/format.hpp"
#include "turnout/tensor.hpp"

namespace turnout {

/// The group size that stands for one scale per row.
inline constexpr int kPerRow = -1;

/// How a group's scale is chosen. Either way, each value takes the nearest code.
enum class Rounding : std::uint8_t {
  /// The least squared error among a few candidates. It applies to the groups of NVFP4, of W4 and
  /// of Affine below 8 bits. Elsewhere a search gains too little, and it is the same as `Plain`.
  Search,
  Plain,  ///< From the group's extremes, as compressed-tensors and ModelOpt do.
};

struct QuantizeOptions {
  /// Columns per scale; 0 takes the format's own. W4 and W8 take 32 (their own), 64, 128 or
  /// `kPerRow`. FP8 takes 128 (its own, and shared by 128 rows) or `kPerRow`. Affine takes 32
  /// (its own), 64 or 128.
  int group_size = 0;
  /// Whether W4's groups each get a zero point, or Affine's one in place of their bias.
  bool zero_points = false;
  /// The width of Affine's codes: 2, 3, 4, 5, 6 or 8. 0 takes the format's own, which is 4.
  int bits = 0;
  Rounding rounding = Rounding::Search;
};

/// A weight in its public form. A leading [E] on every tensor makes it a stack of experts.
///
/// | Format     | codes                            | scales                       |
/// |------------|----------------------------------|------------------------------|
/// | Nvfp4      | uint8 [N,K/2], low nibble first  | E4M3 or its bytes [N,K/16]   |
/// | Mxfp4      | uint8 [N,K/2], low nibble first  | uint8 exponents [N,K/32]     |
/// | Mxfp8      | E4M3 or its bytes [N,K]          | uint8 exponents [N,K/32]     |
/// | W8         | int8 [N,K]                       | float [N,K/group] or [N,1]   |
/// | W4         | int8 [N,K], from -8 to 7         | float [N,K/group] or [N,1]   |
/// | Affine     | uint8 [N,K], below 2^bits        | float [N,K/group]            |
/// | Fp8        | E4M3 or its bytes [N,K]          | float [N or N/128,K/128] (*) |
/// | the floats | the values [N,K]                 | none                         |
///
/// (*) Rounded up. It also takes [N,1], or one scale for each matrix.
///
/// W8 and W4 also take uint8: W8 plus 128, and W4 plus 8 as [N,K/2], low nibble first. Affine
/// also takes int32 or uint32 [N,K*bits/32], where a row is one stream of bits, lowest first.
template <class TensorType>
struct BasicCodes {
  TensorType codes;
  std::optional<TensorType> scales = std::nullopt;
  /// NVFP4 only; it multiplies. A float scalar, one per expert [E], or one per row [N] or [E,N].
  /// It may be on the CPU when the codes are not.
  std::optional<TensorType> global_scale = std::nullopt;
  /// They are taken from the codes, and have the shape of the scales. W4 may have int8 from -8 to
  /// 7. Affine may have uint8 below 2^bits, in place of biases.
  std::optional<TensorType> zero_points = std::nullopt;
  /// Affine only: a value is code x scale + bias. Floats, in the shape of the scales.
  std::optional<TensorType> biases = std::nullopt;
  /// Affine only: the width of a code.
  int bits = 0;
  /// For W4, W8 and Affine in groups, as GPTQ's desc_act needs: column k of the codes is column
  /// `column_order[k]` of the weight. A permutation, as int32 or int64 [K] or [E,K], on any device.
  std::optional<TensorType> column_order = std::nullopt;
};
using CodesView = BasicCodes<Tensor>;
using Codes = BasicCodes<Array>;

namespace detail {
struct WeightData;
}

class Weight;

struct LayoutOptions {
  int group_size = 0;  ///< As for `quantize`.
  bool zero_points = false;
  /// What float group scales and biases are stored as: by default bfloat16, or for W8 float16.
  std::optional<DType> scale_dtype = std::nullopt;
  /// Whether FP8's rows share their scales, as in blocks of 128 by 128.
  bool blocks = true;
  int bits = 0;  ///< As for `quantize`.
  /// Whether each matrix has a `column_order`, which all its rows share.
  bool reordered = false;

  friend bool operator==(const LayoutOptions&, const LayoutOptions&) = default;
};

/// Where in a weight some rows start.
struct RowPlace {
  std::int64_t expert = 0;
  std::int64_t row = 0;
};

/// How a weight of some format and shape is packed, for those who own its memory. That is `nbytes`
/// of uint8, aligned to 256 on a GPU and to 64 on the CPU. Zero bytes are a weight of zeros. What
/// the bytes mean may change with any release, so they are not for files.
class WeightLayout {
 public:
  WeightLayout(Format format, const Dims& shape, const LayoutOptions& options = {});

  [[nodiscard]] Format format() const noexcept { return format_; }
  [[nodiscard]] const Dims& shape() const noexcept { return shape_; }
  /// With the defaults filled in.
  [[nodiscard]] const LayoutOptions& options() const noexcept { return options_; }
  [[nodiscard]] std::size_t nbytes() const;

  /// Writes rows [n,K], or the same rows of several experts [e,n,K], and leaves the others alone.
  /// It runs on the memory's device and has finished on return. If it throws, it wrote nothing.
  void pack(const Tensor& memory, const CodesView& codes, RowPlace place = {},
            Stream stream = nullptr) const;
  void pack(const Tensor& memory, const Weight& rows, RowPlace place = {},
            Stream stream = nullptr) const;

  /// A call with the result sees whatever earlier work on its stream wrote to `memory`.
  [[nodiscard]] Weight view(const Array& memory) const;

  /// The layout of [start, stop) along an axis. It throws if that would split a scale's group,
  /// as any cut along the K of a reordered weight may.
  [[nodiscard]] WeightLayout slice(int axis, std::int64_t start, std::int64_t stop) const;

  friend bool operator==(const WeightLayout&, const WeightLayout&) = default;

 private:
  Format format_;
  Dims shape_;
  LayoutOptions options_;
};

/// A matrix [N,K], or a stack of them [E,N,K], packed for the kernels. It is immutable, unless it
/// views the caller's memory. Copies share its memory. Whatever makes a Weight has finished on
/// return; its `stream` is the one that produced the inputs.
class Weight {
 public:
  /// The result is on the device of the codes.
  static Weight from_codes(Format format, const CodesView& codes, Stream stream = nullptr);
  /// Joins along N. Each part keeps its global scale. Their column orders must agree.
  static Weight concat(std::span<const Weight> parts);
  /// Joins matrices [N,K] into [E,N,K]. Each keeps its global scale.
  static Weight stack(std::span<const Weight> experts);

  [[nodiscard]] Dims shape() const;
  [[nodiscard]] Format format() const noexcept;
  /// Columns per scale, or `kPerRow`; 0 for unquantized formats.
  [[nodiscard]] int group_size() const noexcept;
  [[nodiscard]] WeightLayout layout() const;
  [[nodiscard]] Device device() const noexcept;
  /// The memory that it holds.
  [[nodiscard]] std::size_t nbytes() const noexcept;

  [[nodiscard]] Weight to(Device device) const;
  /// A copy of [start, stop) along an axis, in new memory or in the caller's.
  [[nodiscard]] Weight slice(int axis, std::int64_t start, std::int64_t stop,
                             const std::optional<Array>& memory = std::nullopt,
                             Stream stream = nullptr) const;
  /// CPU arrays from which `from_codes` makes a weight of the same values.
  [[nodiscard]] Codes to_codes() const;
  /// The values as float32, on the weight's device, finished on return.
  [[nodiscard]] Array dequantize() const;

 private:
  friend struct detail::WeightData;
  explicit Weight(std::shared_ptr<const detail::WeightData> data);

  std::shared_ptr<const detail::WeightData> data_;
};

/// Encodes a float matrix [N,K] or stack [E,N,K] on its own device.
[[nodiscard]] Weight quantize(const Tensor& dense, Format format,
                              const QuantizeOptions& options = {}, Stream stream = nullptr);

}  // namespace turnout
