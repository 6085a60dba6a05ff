#pragma once

#include <cstddef>

#include "backend/cpu/kernel.hpp"
#include "base/arena.hpp"
#include "base/rows.hpp"

namespace turnout::cpu {

/// Rows of activations in the form that one kernel reads, in scratch memory.
class Staged {
 public:
  /// Takes room for `rows` rows of `columns` values, enough for any kernel.
  [[nodiscard]] static std::byte* take(Arena& arena, i64 rows, i64 columns);

  Staged(std::byte* memory, const Kernel& kernel, i64 columns);

  /// The rows of `x` themselves, which a kernel that `reads_in_place` takes.
  [[nodiscard]] static Staged in_place(const Kernel& kernel, const Rows& x);
  [[nodiscard]] bool is_in_place() const { return in_place_; }

  /// Rows that stay float32, so that they can be staged again in another order.
  [[nodiscard]] static Staged in_floats(std::byte* memory, i64 columns);
  /// The first `count` rows of those.
  [[nodiscard]] Rows floats(i64 count, i64 columns) const;

  /// Stages every row of `x`, on all threads, with its columns in `order` if that is not null.
  void fill(const Rows& x, const u32* order = nullptr) const;
  void fill_row(i64 row, const Rows& x, i64 x_row, const u32* order = nullptr) const;
  void store(i64 row, i64 chunk, const float* values, i64 chunks = 1) const {
    kernel_.stage(values, chunks, memory_ + row * stride_ + chunk * kernel_.staged_chunk_bytes);
  }

  [[nodiscard]] const std::byte* row(i64 index) const { return memory_ + index * stride_; }
  [[nodiscard]] const Kernel& kernel() const { return kernel_; }

 private:
  std::byte* memory_;
  Kernel kernel_;
  i64 stride_;
  bool in_place_ = false;
};

}  // namespace turnout::cpu
