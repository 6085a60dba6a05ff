// How a call is cut into batches, and light work into tasks.
#pragma once

#include <algorithm>
#include <cstddef>

#include "base/parallel.hpp"
#include "base/rows.hpp"

namespace turnout::cpu {

/// A call takes its tokens this many at a time, which bounds its scratch.
inline constexpr i64 kBatchTokens = 1024;

/// The batch of `rows` that starts at row `first`.
inline Rows batch_of(const Rows& rows, i64 first) {
  const i64 offset = first * rows.stride * static_cast<i64>(size_of(rows.dtype));
  return {static_cast<std::byte*>(rows.data) + offset, rows.dtype,
          std::min(kBatchTokens, rows.count - first), rows.width, rows.stride};
}

/// Calls `task(index)` for each index, on this thread alone unless the tasks read enough `bytes` to
/// pay for waking the others.
template <class Task>
void share_out(i64 count, i64 bytes, const Task& task) {
  constexpr i64 kFewestBytes = 64 * 1024;
  if (bytes >= kFewestBytes) return parallel_for_in_runs(count, task);
  // As one task, so that it has the same floating-point modes.
  parallel_for_in_runs(1, [&](i64 /*only*/) {
    for (i64 index = 0; index < count; ++index) task(index);
  });
}

/// Calls `visit(row)` for every row, in tasks that are large enough to be worth a thread.
template <class Visit>
void for_each_row(i64 rows, i64 values_per_row, const Visit& visit) {
  constexpr i64 kTaskValues = 4096;
  const i64 task_rows = ceil_div(kTaskValues, std::max<i64>(values_per_row, 1));
  share_out(ceil_div(rows, task_rows), rows * values_per_row * i64{sizeof(float)}, [&](i64 task) {
    const i64 end = std::min(rows, (task + 1) * task_rows);
    for (i64 row = task * task_rows; row < end; ++row) visit(row);
  });
}

}  // namespace turnout::cpu
