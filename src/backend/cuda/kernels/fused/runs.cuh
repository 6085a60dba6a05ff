// How a product is dealt out, as in stream-K. The chunks of all groups' weights lie end to end, and
// each worker of the grid takes an equal run of them. So a panel's sum has a part from each worker
// whose run crosses it. Parts go through global memory, and whoever needs a sum adds them in order.
// It polls the parts themselves, which saves a fence's and a flag's trips to L2.
#pragma once

#include "backend/cuda/kernels/fused/params.cuh"
#include "backend/cuda/kernels/ptx/exchange.cuh"

namespace turnout::kernels {

/// Loads each of `pieces` that starts as `kUnwritten` from `array[index(i)]`, until it is written.
template <int kCount, class Index>
__device__ __forceinline__ void await(const float* array, uint4 (&pieces)[kCount],
                                      const Index& index) {
  const auto missing = [](const uint4& piece) { return max(piece.x, piece.z) == kUnwritten; };
  while (true) {
#pragma unroll
    for (int i = 0; i < kCount; ++i)
      ptx::load_relaxed(pieces[i], array, index(i), missing(pieces[i]));
    bool any = false;
#pragma unroll
    for (const uint4& piece : pieces) any |= missing(piece);
    if (!any) return;
    ptx::keep_polling();
  }
}

/// The chunks of one panel that are in one run.
struct Piece {
  Group group;
  u32 panel;
  u32 first_chunk;
  u32 chunks;
};

class Runs {
 public:
  __device__ Runs(const FusedParams& params, const FusedProduct& product, const GroupTable& table)
      : params_(params),
        product_(product),
        table_(table),
        total_(table.group_count * product.panels.value() * product.chunks.value()),
        run_(params.workers.divide(total_ + params.workers.value() - 1)) {}

  template <class Visit>
  __device__ void for_each_piece(u32 worker, const Visit& visit) const {
    const u32 chunks = product_.chunks.value();
    const u32 begin = worker * run_;
    u32 panel = product_.chunks.divide(begin);
    u32 first_chunk = begin - panel * chunks;
    u32 group = product_.panels.divide(panel);
    panel -= group * product_.panels.value();
#pragma unroll 1
    for (int left = min(static_cast<int>(run_), static_cast<int>(total_ - begin)); left > 0;) {
      const u32 count = min(static_cast<u32>(left), chunks - first_chunk);
      visit(Piece{table_.groups[group], panel, first_chunk, count});
      left -= count;
      first_chunk = 0;
      if (++panel == product_.panels.value()) {
        panel = 0;
        ++group;
      }
    }
  }

  struct Rows {
    u32 first;
    u32 count;
  };
  /// The sorted rows that a block's workers multiply.
  __device__ Rows rows_of(u32 block) const {
    const u32 begin = block * kWorkers * run_;
    if (begin >= total_) return {0, 0};
    const Group first = group_at(begin);
    const Group last = group_at(min(begin + kWorkers * run_, total_) - 1);
    return {first.first_row, u32{last.first_row} + last.tokens - first.first_row};
  }

  /// Writes a piece's part for a token, if it has that many, in the panel's `row` and the next.
  __device__ void put(u32 worker, const Piece& piece, u32 token, u32 row, float2 part) const {
    const u32 place = piece.first_chunk == 0 ? head(piece.group.first_row + token, piece.panel)
                                             : tail(worker, token);
    const auto bits = [](float value) { return min(__float_as_uint(value), kUnwritten - 1); };
    ptx::store_relaxed(params_.parts + (place + row), bits(part.x), bits(part.y),
                       token < piece.group.tokens);
  }

  /// Waits for a sorted row's sums in four rows of `panel`, from `row` on. Each further input is
  /// that many more equal runs of panels on.
  template <int kInputs>
  __device__ void sum(u32 group, u32 sorted_row, u32 panel, u32 row,
                      float (&sums)[4][kInputs]) const {
    constexpr int kTails = 3;  // In flight, beside the head.
    const u32 token = sorted_row - table_.groups[group].first_row;
    const u32 stride = params_.group_tokens * quant::kPanelRows;
    const u32 apart = product_.panels.value() / kInputs;
    const u32 heads = head(sorted_row, panel) + row;
    uint4 parts[(1 + kTails) * kInputs];  // Each input's first becomes its sum.
    u32 tails[kInputs];
    int left[kInputs];
#pragma unroll
    for (int input = 0; input < kInputs; ++input) {
      const u32 begin =
          (group * product_.panels.value() + panel + input * apart) * product_.chunks.value();
      const u32 worker = begin / run_;
      left[input] = (begin + product_.chunks.value() - 1) / run_ - worker;
      tails[input] = tail(worker, token) + row;
      parts[input] = {kUnwritten, 0, 0, 0};
    }
#pragma unroll 1
    do {
#pragma unroll
      for (int i = 0; i < kTails * kInputs; ++i)
        parts[kInputs + i] = {i / kInputs < left[i % kInputs] ? kUnwritten : 0, 0, 0, 0};
      await(params_.parts, parts, [&](int i) {
        return i < kInputs ? heads + i * apart * quant::kPanelRows
                           : tails[i % kInputs] + i / kInputs * stride;
      });
#pragma unroll
      for (int input = 0; input < kInputs; ++input) {
#pragma unroll
        for (int i = 1; i <= kTails; ++i) add(parts[input], parts[i * kInputs + input]);
        left[input] -= kTails;
        tails[input] += kTails * stride;
      }
    } while (max(left[0], left[kInputs - 1]) > 0);
#pragma unroll
    for (int input = 0; input < kInputs; ++input) {
      const uint4& total = parts[input];
      const u32 words[] = {total.x, total.y, total.z, total.w};
#pragma unroll
      for (int i = 0; i < 4; ++i) sums[i][input] = __uint_as_float(words[i]);
    }
  }

 private:
  __device__ static void add(uint4& sum, const uint4& part) {
    const auto plus = [](u32 a, u32 b) {
      return __float_as_uint(__uint_as_float(a) + __uint_as_float(b));
    };
    sum = {plus(sum.x, part.x), plus(sum.y, part.y), plus(sum.z, part.z), plus(sum.w, part.w)};
  }
  __device__ Group group_at(u32 chunk) const {
    return table_.groups[product_.panels.divide(product_.chunks.divide(chunk))];
  }
  __device__ u32 head(u32 sorted_row, u32 panel) const {
    return product_.heads + (sorted_row * product_.panels.value() + panel) * quant::kPanelRows;
  }
  __device__ u32 tail(u32 worker, u32 token) const {
    return product_.tails + (worker * params_.group_tokens + token) * quant::kPanelRows;
  }

  const FusedParams& params_;
  const FusedProduct& product_;
  const GroupTable& table_;
  u32 total_;
  u32 run_;
};

}  // namespace turnout::kernels
