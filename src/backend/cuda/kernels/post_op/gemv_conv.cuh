// A GEMV with a convolution of its first target. A block has all the tokens of its columns, so no
// second launch is needed.
//
// Warps of their own load the coefficients and the state while the others multiply. A thread makes
// *cells* of one token and one column. Columns lie along the lanes, so that stores fill whole
// sectors. The arithmetic is that of the post-ops, bit for bit.
#pragma once

#include "backend/cuda/kernels/gemv/gemv.cuh"
#include "backend/cuda/kernels/post_op/post_op.cuh"

namespace turnout::kernels {

template <class Half>
class CausalCells {
  using Io = PostOpIo<Half, u16, 1>;
  static constexpr int kRows = backend::kStateRows;

 public:
  struct Cell {
    float taps[backend::kConvTaps];
    float state[kRows];
  };

  __device__ CausalCells(const backend::PostOpParams& params, int token)
      : conv_(params.causal), token_(token), sequence_(sequence_of(params, token)) {
    const i64 slot = sequence_.number < 0 ? -1 : conv_.slot(sequence_.number);
    if (slot >= 0) state_ = static_cast<u16*>(conv_.state) + slot * conv_.state_strides[0];
  }

  __device__ Cell fetch(int column, const u16* /*out*/) const {
    Cell cell;
#pragma unroll
    for (int tap = 0; tap < backend::kConvTaps; ++tap)
      cell.taps[tap] = Io::load(conv_.taps, i64{column} * backend::kConvTaps + tap);
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      const int kept = token_ - sequence_.begin + row;
      cell.state[row] =
          Half::unpack(state_ != nullptr && kept < kRows ? *state(kept, column) : 0).x;
    }
    return cell;
  }

  /// `product(back)` is that of the token so many before this one.
  template <class Product>
  __device__ float finish(const Cell& cell, const Product& product, int column) const {
    float rows[backend::kConvTaps] = {cell.state[0], cell.state[1], cell.state[2], 0};
#pragma unroll 1
    for (int back = min(token_ - sequence_.begin, kRows); back >= 0; --back) {
      const float value = product(back);
#pragma unroll
      for (int row = 0; row <= kRows; ++row) rows[row] = row + back == kRows ? value : rows[row];
    }
    float sum = cell.taps[kRows] * rows[kRows];
#pragma unroll
    for (int row = 0; row < kRows; ++row) sum = fmaf(cell.taps[row], rows[row], sum);
    if (state_ != nullptr && token_ + 1 == sequence_.end) {
#pragma unroll
      for (int row = 0; row < kRows; ++row) Io::store(state(row, column), 1, 1, {{rows[row + 1]}});
    }
    return sequence_.number < 0 ? 0 : silu(sum);
  }

 private:
  __device__ u16* state(int row, int column) const {
    return state_ + row * conv_.state_strides[1] + column * conv_.state_strides[2];
  }

  const backend::CausalConvInputs& conv_;
  int token_;
  backend::Sequence sequence_;
  u16* state_ = nullptr;
};

template <class Half>
class GroupedCells {
  using Io = PostOpIo<Half, u16, 1>;

 public:
  struct Cell {
    float taps[2];
    float residual;
  };

  __device__ GroupedCells(const backend::PostOpParams& params, int token)
      : params_(params), token_(token), is_first_(token % params.grouped.length == 0) {}

  __device__ Cell fetch(int column, const u16* out) const {
    const backend::GroupedConvInputs& conv = params_.grouped;
    const auto tap = [&](int index) {
      const i64 deltas = i64{2 * token_ + index} * ceil_div(params_.width, backend::kConvGroup);
      return Io::load(conv.base, i64{index} * params_.width + column) +
             Io::load(conv.delta, deltas + column / backend::kConvGroup);
    };
    return {{tap(0), tap(1)}, Half::unpack(conv.adds ? *out : 0).x};
  }

  template <class Product>
  __device__ float finish(const Cell& cell, const Product& product, int /*column*/) const {
    const float sum = fmaf(cell.taps[0], product(0), cell.residual);
    const float previous = product(is_first_ ? 0 : 1);
    return is_first_ ? sum : fmaf(cell.taps[1], previous, sum);
  }

 private:
  const backend::PostOpParams& params_;
  int token_;
  bool is_first_;
};

/// The convolving warps' part in `count` items. It meets the barrier that ends `Gemv::multiply`.
template <class Spec, class Cells, int kThreads>
__device__ __forceinline__ void convolve_items(const backend::PostOpParams& step, u32 first,
                                               u32 count) {
  using Kernel = Gemv<Spec>;
  using Half = typename Spec::Half;
  constexpr int kTokens = Spec::kTiling.tokens;
  constexpr int kStride = kThreads / kTokens;
  constexpr int kAhead = 2;  // More cells would spill.
  const int thread = threadIdx.x - Kernel::kThreads;
  const int row = thread % quant::kTileRows;
  const int own_token = thread / quant::kTileRows % kTokens;
  const int own_column = thread / (quant::kTileRows * kTokens) * quant::kTileRows + row;
  const int begin = first * quant::kTileRows;
  const int end = min(begin + static_cast<int>(count) * quant::kTileRows, step.width);
  // A thread without a cell fetches another's, since a branch around each load would serialize
  // them.
  const int token = min(own_token, step.tokens - 1);
  u16* const out = static_cast<u16*>(step.out) + token * step.out_stride;
  ptx::wait_for_predecessor();
  const Cells cells(step, token);
  if (begin >= end) __syncthreads();
#pragma unroll 1
  for (int start = begin; start < end; start += kAhead * kStride) {
    typename Cells::Cell fetched[kAhead];
#pragma unroll
    for (int turn = 0; turn < kAhead; ++turn) {
      const int column = min(start + turn * kStride + own_column, end - 1);
      fetched[turn] = cells.fetch(column, out + column);
    }
    // After either barrier, every token has read the old state. The second counts only this role.
    if (start == begin) {
      __syncthreads();
    } else {
      ptx::sync_first_threads<kThreads>();
    }
#pragma unroll
    for (int turn = 0; turn < kAhead; ++turn) {
      const int column = start + turn * kStride + own_column;
      if (column >= end || own_token != token) break;
      const u32 index = static_cast<u32>(column - begin) / quant::kTileRows;
      const Item item = Kernel::shared().items[index];
      // As the product would be after a pass through memory.
      const auto product = [&](int back) {
        const float value = Kernel::result(index, item, token - back, 0, row, 0);
        const bool rounds = Half::kIsBFloat16 || fabsf(value) < backend::kMaxFloat16;
        return rounds ? PostOpIo<Half, u16, 1>::round(value) : value;
      };
      out[column] = static_cast<u16>(Half::pack(cells.finish(fetched[turn], product, column), 0));
    }
  }
}

template <class Spec, template <class> class Cells, int kConvThreads>
__device__ __forceinline__ void gemv_conv(const GemvConvParams& params) {
  using Kernel = Gemv<Spec>;
  const GemmParams& gemm = params.gemm;
  if (gemm.borrowed_weights) ptx::wait_for_predecessor();
  if (__shfl_sync(~0U, threadIdx.x, 0) >= Kernel::kThreads) {
    return for_own_share(gemm.items, Kernel::kMostItems, [&](u32 first, u32 count) {
      convolve_items<Spec, Cells<typename Spec::Half>, kConvThreads>(params.step, first, count);
    });
  }
  for_own_share(gemm.items, Kernel::kMostItems, [&](u32 first, u32 count) {
    const Items items = {first, static_cast<u32>(gemm.tokens)};
    Kernel::multiply(gemm, items, count);
    Kernel::write(gemm, items, count);
  });
}

}  // namespace turnout::kernels
