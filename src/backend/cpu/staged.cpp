#include "backend/cpu/staged.hpp"

#include <cstring>

#include "backend/cpu/convert.hpp"
#include "backend/cpu/tasks.hpp"

namespace turnout::cpu {
namespace {

/// The extra line keeps rows whose size is a power of two from sharing cache sets.
i64 row_bytes(i64 columns, i64 chunk_bytes) {
  return ceil_div(columns, quant::kChunkColumns) * chunk_bytes + kCacheLineBytes;
}

}  // namespace

std::byte* Staged::take(Arena& arena, i64 rows, i64 columns) {
  return arena.take<std::byte>(rows * row_bytes(columns, kMaxStagedChunkBytes));
}

Staged::Staged(std::byte* memory, const Kernel& kernel, i64 columns)
    : memory_(memory), kernel_(kernel), stride_(row_bytes(columns, kernel.staged_chunk_bytes)) {}

Staged Staged::in_place(const Kernel& kernel, const Rows& x) {
  Staged rows(static_cast<std::byte*>(x.data), kernel, x.width);
  rows.stride_ = x.stride * i64{sizeof(u16)};
  rows.in_place_ = true;
  return rows;
}

Staged Staged::in_floats(std::byte* memory, i64 columns) {
  static constexpr int kChunkBytes = quant::kChunkColumns * sizeof(float);
  Kernel copier = {};
  copier.stage = [](const float* values, i64 chunks, std::byte* out) {
    std::memcpy(out, values, chunks * kChunkBytes);
  };
  copier.staged_chunk_bytes = kChunkBytes;
  return {memory, copier, columns};
}

Rows Staged::floats(i64 count, i64 columns) const {
  return {memory_, DType::Float32, count, columns, stride_ / static_cast<i64>(sizeof(float))};
}

void Staged::fill(const Rows& x, const u32* order) const {
  for_each_row(x.count, x.width, [&](i64 row) { fill_row(row, x, row, order); });
}

void Staged::fill_row(i64 row, const Rows& x, i64 x_row, const u32* order) const {
  i64 chunk = 0;
  if (kernel_.stage_bfloat16 != nullptr && x.dtype == DType::BFloat16 && order == nullptr) {
    chunk = x.width / quant::kChunkColumns;
    kernel_.stage_bfloat16(static_cast<const u16*>(x.data) + x_row * x.stride, chunk,
                           memory_ + row * stride_);
  }
  for (const i64 end = ceil_div(x.width, quant::kChunkColumns); chunk < end;
       chunk += kStageChunks) {
    const i64 chunks = std::min<i64>(kStageChunks, end - chunk);
    alignas(kCacheLineBytes) float room[kStageChunks * quant::kChunkColumns];
    const std::span values(room, chunks * quant::kChunkColumns);
    if (order == nullptr) {
      read_floats(x, x_row, chunk * quant::kChunkColumns, values);
    } else {
      read_floats_in_order(x, x_row, order, chunk * quant::kChunkColumns, values);
    }
    store(row, chunk, room, chunks);
  }
}

}  // namespace turnout::cpu
