// Sums and the other reductions, in a fixed order. Freestanding: NVRTC compiles this header too.
#pragma once

#include "base/float_bits.hpp"
#include "comm/kernels/params.hpp"

namespace turnout::comm {

/// `Wide` holds a partial sum without rounding it. `Value` is how a sum compares and divides.
template <class T, class Signed = T>
struct Plain {
  using Stored = T;
  using Sum = T;
  using Value = Signed;
  using Wide = Plain;
  static T widen(T value) { return value; }
  static T narrow(T value) { return value; }
};

using Float32Element = Plain<float>;
using Float64Element = Plain<double>;
// Integers are held unsigned, so that they wrap.
using UInt8Element = Plain<u8>;
using Int8Element = Plain<u8, signed char>;
using Int32Element = Plain<u32, int>;
using Int64Element = Plain<u64, i64>;

template <bool kBFloat16>
struct HalfElement {
  using Stored = u16;
  using Sum = float;
  using Value = float;
  using Wide = Float32Element;

#ifdef __CUDA_ARCH__
  static float widen(u16 bits) {
    float value = bf16_to_float(bits);
    if constexpr (!kBFloat16) asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
  }
  static u16 narrow(float value) {
    u16 bits;
    if constexpr (kBFloat16) asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    if constexpr (!kBFloat16) asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
  }
#else
  static float widen(u16 bits) { return kBFloat16 ? bf16_to_float(bits) : fp16_to_float(bits); }
  static u16 narrow(float value) { return kBFloat16 ? float_to_bf16(value) : float_to_fp16(value); }
#endif
};

using BFloat16Element = HalfElement<true>;
using Float16Element = HalfElement<false>;

/// Arrays at equal distances, as a window's parts are.
struct Arrays {
  char* first;
  i64 stride;
  int count;

  template <class T>
  [[nodiscard]] T* at(int index) const {
    return reinterpret_cast<T*>(first + index * stride);
  }
};

/// `addends` divides an average. It is 1 for a partial result.
struct Reducer {
  Reduction reduction;
  int addends;
};

namespace summing {

template <class Element>
struct Add {
  using Sum = typename Element::Sum;
  [[nodiscard]] static Sum combine(Sum sum, Sum next, bool /*is_first*/) { return sum + next; }
  [[nodiscard]] static Sum finish(Sum sum) { return sum; }
};

/// The rarer reductions share one loop, which chooses at run time.
template <class Element>
struct AnyReduction : Reducer {
  using Sum = typename Element::Sum;
  using Value = typename Element::Value;

  [[nodiscard]] Sum combine(Sum sum, Sum next, bool is_first) const {
    if (is_first) return next;
    if (reduction == Reduction::Average) return sum + next;
    if (reduction == Reduction::Product) return sum * next;
    const auto held = static_cast<Value>(sum);
    const auto value = static_cast<Value>(next);
    const bool is_nan = value != value;  // NOLINT(misc-redundant-expression)
    return is_nan || (reduction == Reduction::Min ? value < held : value > held) ? next : sum;
  }
  [[nodiscard]] Sum finish(Sum sum) const {
    if (reduction != Reduction::Average) return sum;
    return static_cast<Sum>(static_cast<Value>(sum) / addends);
  }
};

template <class T, int kCount>
struct alignas(kCount == 1 ? sizeof(T) : kVectorBytes) Pack {
  T values[kCount];
};

/// Sums whole packs, and returns the index after the last element summed. A thread has `kPacks` x
/// `kBatch` loads in flight.
template <class In, class Out, int kCount, int kPacks, int kBatch, class Group, class Op>
u64 sum_packs(const Group& group, const Op& op, const Arrays& targets, const Arrays& sources,
              u64 begin, u64 end) {
  using Source = Pack<typename In::Stored, kCount>;
  using Target = Pack<typename Out::Stored, kCount>;
  const u64 step = group.size();
  TURNOUT_ROLLED
  for (u64 at = begin / kCount + group.rank(); at < end / kCount; at += kPacks * step) {
    const auto exists = [&](int pack) { return pack == 0 || at + pack * step < end / kCount; };
    typename In::Sum sums[kPacks][kCount];
    for (auto& pack : sums) {
      // -0 + x is x for every x.
      for (auto& sum : pack) sum = static_cast<typename In::Sum>(-0.0F);
    }
    TURNOUT_ROLLED
    for (int first = 0; first < sources.count; first += kBatch) {
      Source loaded[kBatch][kPacks];
      for (int i = 0; i < kBatch; ++i) {
        for (int pack = 0; pack < kPacks; ++pack) {
          loaded[i][pack] = first + i < sources.count && exists(pack)
                                ? sources.at<const Source>(first + i)[at + pack * step]
                                : Source{};
        }
      }
      for (int i = 0; i < kBatch; ++i) {
        if (first + i >= sources.count) continue;
        for (int pack = 0; pack < kPacks; ++pack) {
          for (int k = 0; k < kCount; ++k) {
            sums[pack][k] =
                op.combine(sums[pack][k], In::widen(loaded[i][pack].values[k]), first + i == 0);
          }
        }
      }
    }
    for (int pack = 0; pack < kPacks; ++pack) {
      Target result;
      for (int k = 0; k < kCount; ++k) result.values[k] = Out::narrow(op.finish(sums[pack][k]));
      TURNOUT_ROLLED
      for (int i = 0; exists(pack) && i < targets.count; ++i)
        targets.at<Target>(i)[at + pack * step] = result;
    }
  }
  return end / kCount * kCount;
}

/// `kInFlight` loads of each thread hide a GPU's latency.
template <class In, class Out, int kInFlight, class Group, class Op>
void reduce(const Group& group, const Op& op, const Arrays& targets, const Arrays& sources,
            u64 count) {
  u64 done = 0;
  if ((reinterpret_cast<u64>(targets.first) | reinterpret_cast<u64>(sources.first)) %
          kVectorBytes ==
      0) {
#ifdef __CUDA_ARCH__
    constexpr int kInBytes = sizeof(typename In::Stored);
    constexpr int kOutBytes = sizeof(typename Out::Stored);
    constexpr int kCount = kVectorBytes / (kInBytes < kOutBytes ? kInBytes : kOutBytes);
    constexpr int kPacks = kInBytes > kOutBytes || kCount > 8 || kInFlight == 1 ? 1 : 2;
    constexpr int kBatch = kCount > 8 ? 1 : kInFlight;  // Each byte takes a register.
    done = sum_packs<In, Out, kCount, kPacks, kBatch>(group, op, targets, sources, 0, count);
#else
    done = sum_packs<In, Out, 16, 1, 1>(group, op, targets, sources, 0, count);
#endif
  }
  sum_packs<In, Out, 1, 1, 1>(group, op, targets, sources, done, count);
}

template <class In, class Out, class Group>
TURNOUT_OUT_OF_LINE void reduce_any(Group group, Reducer reducer, Arrays targets, Arrays sources,
                                    u64 count) {
  reduce<In, Out, 1>(group, AnyReduction<In>{reducer}, targets, sources, count);
}

}  // namespace summing

/// Gives every target the reduction of the sources, from the first to the last. One thread reads
/// and writes each place, so a target may be a source.
template <class In, class Out, class Group>
void reduce_arrays(const Group& group, Reducer reducer, const Arrays& targets,
                   const Arrays& sources, u64 count) {
  if (reducer.reduction != Reduction::Sum)
    return summing::reduce_any<In, Out>(group, reducer, targets, sources, count);
  summing::reduce<In, Out, 4>(group, summing::Add<In>(), targets, sources, count);
}

}  // namespace turnout::comm
