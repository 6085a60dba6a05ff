#pragma once

#include <cstddef>
#include <cstdint>

#include "base/integers.hpp"

namespace turnout {

/// Hands out consecutive aligned pieces of a workspace. An arena without memory only counts, so one
/// function can both size a workspace and divide it.
class Arena {
 public:
  static constexpr std::size_t kAlignment = 256;

  Arena() = default;
  /// `base` is aligned to `kAlignment`, and the caller has checked that it is large enough.
  explicit Arena(void* base) : base_(static_cast<std::byte*>(base)) {}

  template <class T>
  T* take(i64 count) {
    std::byte* piece = base_ == nullptr ? nullptr : base_ + used_;
    used_ += round_up(static_cast<std::size_t>(count) * sizeof(T), kAlignment);
    return reinterpret_cast<T*>(piece);
  }

  [[nodiscard]] std::size_t used() const noexcept { return used_; }

 private:
  std::byte* base_ = nullptr;
  std::size_t used_ = 0;
};

}  // namespace turnout
