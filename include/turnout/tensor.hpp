#pragma once

#include <array>
#include <compare>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <span>
#include <string>
#include <string_view>

namespace turnout {

enum class DType : std::uint8_t {
  Float32,
  Float16,
  BFloat16,
  Float64,
  Float8E4M3,
  Int8,
  Int16,
  Int32,
  Int64,
  UInt8,
  UInt16,
  UInt32,
  UInt64,
  Bool,
};

[[nodiscard]] std::size_t size_of(DType dtype) noexcept;
/// PyTorch's name for the type, such as "bfloat16".
[[nodiscard]] std::string_view to_string(DType dtype) noexcept;

struct Device {
  enum class Kind : std::uint8_t { Cpu, Cuda };

  Kind kind = Kind::Cpu;
  int index = 0;

  static constexpr Device cpu() noexcept { return {}; }
  static constexpr Device cuda(int index = 0) noexcept { return {Kind::Cuda, index}; }
  /// Takes "cpu", "cuda:N", or "cuda" for this thread's current GPU.
  static Device parse(std::string_view name);

  [[nodiscard]] constexpr bool is_cuda() const noexcept { return kind == Kind::Cuda; }
  friend constexpr bool operator==(Device, Device) = default;
};

[[nodiscard]] std::string to_string(Device device);

/// Extents or strides, held inline so that describing a tensor allocates nothing.
class Dims {
 public:
  static constexpr int kMaxRank = 16;

  Dims() = default;
  Dims(std::initializer_list<std::int64_t> values);
  explicit Dims(std::span<const std::int64_t> values);

  [[nodiscard]] int size() const noexcept { return size_; }
  [[nodiscard]] const std::int64_t* begin() const noexcept { return values_.data(); }
  [[nodiscard]] const std::int64_t* end() const noexcept { return values_.data() + size_; }
  /// A negative axis counts from the end.
  std::int64_t operator[](int axis) const noexcept { return values_[position(axis)]; }
  std::int64_t& operator[](int axis) noexcept { return values_[position(axis)]; }

  friend bool operator==(const Dims&, const Dims&) = default;

 private:
  [[nodiscard]] std::size_t position(int axis) const noexcept {
    return static_cast<std::size_t>(axis < 0 ? axis + size_ : axis);
  }

  std::array<std::int64_t, kMaxRank> values_{};
  int size_ = 0;
};

/// Formats as "[2, 3]".
[[nodiscard]] std::string to_string(const Dims& dims);

/// A view of memory that someone else owns. Strides count elements and may be zero or negative.
class Tensor {
 public:
  /// Row-major and without gaps.
  Tensor(const void* data, DType dtype, const Dims& shape, Device device = {});
  Tensor(const void* data, DType dtype, const Dims& shape, const Dims& strides, Device device = {});

  [[nodiscard]] void* data() const noexcept { return data_; }
  [[nodiscard]] DType dtype() const noexcept { return dtype_; }
  [[nodiscard]] Device device() const noexcept { return device_; }
  [[nodiscard]] int rank() const noexcept { return shape_.size(); }
  [[nodiscard]] const Dims& shape() const noexcept { return shape_; }
  [[nodiscard]] const Dims& strides() const noexcept { return strides_; }
  [[nodiscard]] std::int64_t element_count() const noexcept;
  [[nodiscard]] bool is_contiguous() const noexcept;

 private:
  void* data_;
  DType dtype_;
  Device device_;
  Dims shape_;
  Dims strides_;
};

/// A `cudaStream_t` or `CUstream`. Null is the legacy default stream; the CPU ignores it.
using Stream = void*;

/// How an operator on packed weights may compute. Workspace sizes and prepared kernels depend on
/// it.
struct Numerics {
  /// 16 or 8. With 8, it may round activations and weights to 8 bits where that is faster.
  int activation_bits = 16;
  /// Whether a token's bits must not depend on the rest of its batch. A GPU then keeps 16 bits.
  bool batch_invariant = false;

  friend auto operator<=>(const Numerics&, const Numerics&) = default;
};

/// The last argument of every operator.
struct Context {
  Stream stream = nullptr;
  /// Scratch memory on the operator's device, with any alignment and any contents. Calls that may
  /// run at the same time each need their own.
  void* workspace = nullptr;
  std::size_t workspace_bytes = 0;
  Numerics numerics = {};
};

}  // namespace turnout
