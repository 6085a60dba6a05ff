// Post-ops: the steps after a product that need other tokens' results, or far columns'. Both back
// ends run this code. Freestanding: NVRTC compiles this header too.
//
// A post-op's `apply(params, begin, end, column)` makes `Io::kWidth` columns of the tokens
// [begin, end). Calls may run in any order. `Io` gives:
//
//   Element, kWidth                     the activations' type, and the columns of a `Values`
//   Input                               `Element`, or float
//   kBatch                              the rows to load before storing, which holds back loads
//   await_input()                       precedes each read of the input, and of nothing else
//   load(place, step, room)             `Values` that are `step` apart, zero from `room` on
//   load(floats, first, room)           the same from consecutive `AnyFloats`
//   load(floats, index)                 one of those
//   round(value)                        to `Element`'s precision
//   store(place, step, room, values)
//   silu(value), multiply_add(a, b, c)
#pragma once

#include "base/any_type.hpp"
#include "base/axes.hpp"
#include "base/integers.hpp"
#include "base/unroll.hpp"

namespace turnout::backend {

inline constexpr float kMaxFloat16 = 65504;
inline constexpr int kConvTaps = 4;
inline constexpr int kStateRows = kConvTaps - 1;
/// The columns that share one dynamic coefficient.
inline constexpr int kConvGroup = 16;

/// Integers along one axis.
struct IntVector {
  AnyInts values;
  i64 stride = 0;

  i64 operator[](i64 index) const { return values[index * stride]; }
};

struct CausalConvInputs {
  AnyFloats taps;         ///< [C, 4], without gaps.
  void* state = nullptr;  ///< [slots, 3, C], the oldest row first.
  i64 state_strides[3] = {};
  i64 slots = 0;
  int sequences = 0;
  IntVector offsets;  ///< Without data, the sequences are equally long.
  IntVector slot_of;  ///< Without data, each sequence has the slot of its own number.

  /// Negative if the sequence has no state.
  [[nodiscard]] i64 slot(int sequence) const {
    const i64 given = slot_of.values.data == nullptr ? sequence : slot_of[sequence];
    return given < slots ? given : -1;
  }
};

struct GroupedConvInputs {
  AnyFloats base;   ///< [2, H], without gaps.
  AnyFloats delta;  ///< [tokens, 2, H / 16], without gaps.
  int length = 0;   ///< The tokens of one sequence.
  bool adds = false;
};

struct PostOpParams {
  const void* in = nullptr;
  i64 in_stride = 0;
  bool float32_input = false;
  void* out = nullptr;
  i64 out_stride = 0;
  int tokens = 0;
  int width = 0;
  CausalConvInputs causal;
  GroupedConvInputs grouped;
};

struct Sequence {
  int number;  ///< Negative for tokens that belong to none.
  int begin;
  int end;
};

/// Whatever the offsets hold, the result lies within the batch and holds `token`.
[[nodiscard]] inline Sequence sequence_of(const PostOpParams& params, int token) {
  const CausalConvInputs& conv = params.causal;
  const int tokens = params.tokens;
  if (conv.offsets.values.data == nullptr) {
    const int length = tokens / conv.sequences;
    return {token / length, token / length * length, (token / length + 1) * length};
  }
  Sequence found = {-1, 0, tokens};
  for (int above = conv.sequences + 1; found.number + 1 < above;) {
    const int middle = found.number + (above - found.number) / 2;
    if (const i64 offset = conv.offsets[middle]; offset <= token) {
      found.number = middle;
      found.begin = offset < 0 ? 0 : static_cast<int>(offset);
    } else {
      above = middle;
      found.end = offset < tokens ? static_cast<int>(offset) : tokens;
    }
  }
  if (found.number == conv.sequences) found.number = -1;
  return found;
}

template <int kWidth>
struct Values {
  float at[kWidth];
};

/// One call's columns of the input and the output.
template <class Io>
struct Strip {
  using Element = typename Io::Element;
  using Row = Values<Io::kWidth>;
  static constexpr int kBatch = Io::kBatch;

  const PostOpParams& params;
  int column;

  [[nodiscard]] int room() const { return params.width - column; }
  [[nodiscard]] Element* out(i64 token) const {
    return static_cast<Element*>(params.out) + token * params.out_stride + column;
  }
  /// A float32 input gains only range, so a row is the same whether or not it was kept as state.
  [[nodiscard]] Row in(i64 token) const {
    using Input = typename Io::Input;
    Io::await_input();
    Row row = Io::load(static_cast<const Input*>(params.in) + token * params.in_stride + column, 1,
                       room());
    if constexpr (sizeof(Input) > sizeof(Element)) {
      TURNOUT_UNROLL_ON_GPU
      for (float& value : row.at) {
        if (value > -kMaxFloat16 && value < kMaxFloat16) value = Io::round(value);
      }
    }
    return row;
  }
  void store(i64 token, const Row& values) const { Io::store(out(token), 1, room(), values); }

  /// Calls `use(token, fetch(token))` for each token in turn. A short batch fetches its last token
  /// again, since a branch around each load would serialize them.
  template <class Fetch, class Use>
  static void for_each_token(int begin, int end, const Fetch& fetch, const Use& use) {
    for (i64 first = begin; first < end; first += kBatch) {
      decltype(fetch(first)) fetched[kBatch];
      TURNOUT_UNROLL_ON_GPU
      for (int i = 0; i < kBatch; ++i) fetched[i] = fetch(first + i < end ? first + i : end - 1);
      TURNOUT_UNROLL_ON_GPU
      for (int i = 0; i < kBatch; ++i) {
        if (first + i < end) use(first + i, fetched[i]);
      }
    }
  }
};

/// silu of a depthwise convolution over each sequence, which follows its state. The call that has a
/// sequence's first token makes every output that reads the state, and then replaces the state.
template <class Io>
class CausalConvOp {
 public:
  static void apply(const PostOpParams& params, int begin, int end, int column) {
    const CausalConvOp post_op(params, column);
    for (int token = begin; token < end;) {
      const Sequence sequence = sequence_of(params, token);
      const int stop = smaller(end, sequence.end);
      const int past_state = sequence.begin + smaller(kStateRows, sequence.end - sequence.begin);
      if (sequence.number < 0) {
        for (; token < stop; ++token) post_op.strip_.store(token, {});
      } else if (token == sequence.begin) {
        post_op.convolve(post_op.exchange_state(sequence), token, larger(stop, past_state));
      } else if (const int first = larger(token, past_state); first < stop) {
        post_op.convolve(post_op.window_before({}, sequence.begin, first), first, stop);
      }
      token = stop;
    }
  }

 private:
  using Row = typename Strip<Io>::Row;

  struct Window {
    Row rows[kStateRows];

    void push(const Row& newest) { *this = {{rows[1], rows[2], newest}}; }
  };

  static constexpr int smaller(int a, int b) { return a < b ? a : b; }
  static constexpr int larger(int a, int b) { return a < b ? b : a; }

  CausalConvOp(const PostOpParams& params, int column)
      : strip_{params, column}, conv_(params.causal) {
    TURNOUT_UNROLL_ON_GPU
    for (int first = 0; first < kConvTaps * Io::kWidth; first += Io::kWidth) {
      const int room = kConvTaps * smaller(strip_.room(), Io::kWidth) - first;
      const Row stored = Io::load(conv_.taps, i64{column} * kConvTaps + first, room);
      TURNOUT_UNROLL_ON_GPU
      for (int i = 0; i < Io::kWidth; ++i) {
        taps_[(first + i) % kConvTaps].at[(first + i) / kConvTaps] = stored.at[i];
      }
    }
  }

  /// The three rows before token `end` of a sequence that `state` precedes.
  [[nodiscard]] Window window_before(Window state, int begin, int end) const {
    const auto row = [&](int back) { return strip_.in(larger(end - back, begin)); };
    const Window last = {{row(3), row(2), row(1)}};
    TURNOUT_UNROLL_ON_GPU
    for (int back = kStateRows; back > 0; --back) {
      if (end - back >= begin) state.push(last.rows[kStateRows - back]);
    }
    return state;
  }

  /// Returns the old state.
  [[nodiscard]] Window exchange_state(const Sequence& sequence) const {
    const i64 slot = conv_.slot(sequence.number);
    Window old = {};
    if (slot < 0) return old;
    const i64* strides = conv_.state_strides;
    auto* state = static_cast<typename Io::Element*>(conv_.state) + slot * strides[0] +
                  strip_.column * strides[2];
    TURNOUT_UNROLL_ON_GPU
    for (int row = 0; row < kStateRows; ++row) {
      old.rows[row] = Io::load(state + row * strides[1], strides[2], strip_.room());
    }
    const Window next = window_before(old, sequence.begin, sequence.end);
    TURNOUT_UNROLL_ON_GPU
    for (int row = 0; row < kStateRows; ++row) {
      Io::store(state + row * strides[1], strides[2], strip_.room(), next.rows[row]);
    }
    return old;
  }

  void convolve(Window window, int begin, int end) const {
    const auto fetch = [&](i64 token) { return strip_.in(token); };
    strip_.for_each_token(begin, end, fetch, [&](i64 token, const Row& newest) {
      Row result;
      TURNOUT_UNROLL_ON_GPU
      for (int i = 0; i < Io::kWidth; ++i) {
        float sum = taps_[kStateRows].at[i] * newest.at[i];
        TURNOUT_UNROLL_ON_GPU
        for (int tap = 0; tap < kStateRows; ++tap) {
          sum = Io::multiply_add(taps_[tap].at[i], window.rows[tap].at[i], sum);
        }
        result.at[i] = Io::silu(sum);
      }
      strip_.store(token, result);
      window.push(newest);
    });
  }

  Strip<Io> strip_;
  const CausalConvInputs& conv_;
  Row taps_[kConvTaps];
};

/// Two taps, whose coefficients change with the token.
template <class Io>
struct GroupedConvOp {
  static_assert(kConvGroup % Io::kWidth == 0);

  static void apply(const PostOpParams& params, int begin, int end, int column) {
    using Row = typename Strip<Io>::Row;
    struct Fetched {
      Row residual;
      float deltas[2];
      Row previous;
      Row in;
    };
    const GroupedConvInputs& conv = params.grouped;
    const Strip<Io> strip = {params, column};
    const Row bases[] = {Io::load(conv.base, column, strip.room()),
                         Io::load(conv.base, i64{params.width} + column, strip.room())};
    const int groups = ceil_div(params.width, kConvGroup);
    const auto fetch = [&](i64 token) {
      const i64 first = token * 2 * groups + column / kConvGroup;
      return Fetched{conv.adds ? Io::load(strip.out(token), 1, strip.room()) : Row{},
                     {Io::load(conv.delta, first), Io::load(conv.delta, first + groups)},
                     strip.in(token == 0 ? 0 : token - 1),
                     strip.in(token)};
    };
    int position = begin % conv.length;
    strip.for_each_token(begin, end, fetch, [&](i64 token, const Fetched& own) {
      Row result;
      TURNOUT_UNROLL_ON_GPU
      for (int i = 0; i < Io::kWidth; ++i) {
        result.at[i] =
            Io::multiply_add(bases[0].at[i] + own.deltas[0], own.in.at[i], own.residual.at[i]);
        if (position == 0) continue;
        result.at[i] =
            Io::multiply_add(bases[1].at[i] + own.deltas[1], own.previous.at[i], result.at[i]);
      }
      strip.store(token, result);
      if (++position == conv.length) position = 0;
    });
  }
};

/// SwiGLU of float32 rows, for a weight whose halves do not start on a panel.
template <class Io>
struct SwiGluOp {
  static void apply(const PostOpParams& params, int begin, int end, int column) {
    using Row = typename Strip<Io>::Row;
    const Strip<Io> strip = {params, column};
    Io::await_input();
    const auto fetch = [&](i64 token) {
      const float* gate = static_cast<const float*>(params.in) + token * params.in_stride + column;
      Row result = {};
      TURNOUT_UNROLL_ON_GPU
      for (int i = 0; i < Io::kWidth; ++i) {
        if (i < strip.room()) result.at[i] = Io::silu(gate[i]) * gate[params.width + i];
      }
      return result;
    };
    strip.for_each_token(begin, end, fetch,
                         [&](i64 token, const Row& row) { strip.store(token, row); });
  }
};

}  // namespace turnout::backend
